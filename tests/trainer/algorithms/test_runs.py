"""Each algorithm learns on the tiny model, in a whole run."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from rollbook import open_buffer
from tests import tiny
from tests.conftest import as_slow
from tests.records import column, group
from tests.trainer.algorithms.test_formulas import gradient, groups, learner_of
from tests.trainer.test_learner import backward

QUICKLY = ["trainer.steps=16", "trainer.learning_rate=0.004", "trainer.save_every=99", "evaluation.samples=16"]


def train(project, *settings, expect=0):
    project.finish(project.start("train", *settings), expect=expect)


def same_after_a_redo(project, run, step):
    """Lose all but one checkpoint, and rebuild the model from it and the log."""
    before = project.weights()
    for path in [project.run_dir / "model", *project.run_dir.glob("checkpoints/*")]:
        if path.name != f"step-{step:06d}":
            shutil.rmtree(path)
    run()
    assert f"redoing step {step + 1}" in project.output()
    torch.testing.assert_close(project.weights(), before, atol=1e-6, rtol=0)


DR_GRPO = "{name: grpo, normalize_std: false, aggregate: episode_sum}"
WITHOUT_A_CRITIC = [DR_GRPO, "rloo", "dapo", "gspo", "cispo", "opmd", "pairwise_opmd"]


@pytest.mark.parametrize("algorithm", ["ppo", *as_slow(*WITHOUT_A_CRITIC)])
def test_the_reward_rises(project, algorithm):
    project.run(f"trainer.algorithm={algorithm}", *QUICKLY)
    before, after = project.metric("eval/reward").values()
    assert after > before + 0.5


@pytest.mark.slow
def test_a_student_takes_after_its_teacher_with_no_reward(project, tmp_path):
    teacher = tiny.model()
    teacher.model.norm.weight.data *= 3  # sharper than the student
    for part in (teacher, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "teacher")
    settings = ["explorer.reward=[]", "model.max_response_tokens=40"]  # with a truncated_reward
    project.run(f"trainer.algorithm={{name: opd, teacher: {tmp_path}/teacher}}", *QUICKLY, *settings)
    advantages = list(project.metric("train/advantage").values())
    assert sum(advantages[-4:]) > 0.6 * sum(advantages[:4]) and advantages[0] < 0
    assert set(column(project, "SELECT status FROM experiences WHERE truncate_status > '' AND split = 'train'")) == {
        "dropped"
    }


def test_distillation_trains_truncated_responses_when_asked(project, tiny_model):
    algorithm = f"trainer.algorithm={{name: opd, teacher: {tiny_model}, train_truncated: true}}"
    project.run(algorithm, "explorer.truncated_reward=null", "trainer.steps=1", "tasks.eval_path=null")
    truncated = "SELECT DISTINCT trainable_tokens FROM experiences WHERE truncate_status > '' AND status = 'trained'"
    assert column(project, truncated) == [12]


def test_sft_needs_no_explorer_counts_long_rows_and_resumes(project):
    project.write_tasks([{"answer": "1" * 300 if n == 3 else "go"} for n in range(10)])
    project.write_tasks([{"answer": "go"}] * 4, "eval.jsonl", first=100)
    settings = [
        "trainer.algorithm=sft",
        "trainer.steps=99",
        "tasks.epochs=3",
        "tasks.shuffle=true",
        "trainer.groups_per_step=4",
    ]
    train(project, *settings, "trainer.learning_rate=0.01")
    before, after = project.metric("eval/loss").values()
    assert after < before / 2 and "Held-out loss after step 7" in project.output()
    assert [len(batch) for batch in project.batches()] == [4] * 6 + [3]
    assert sum(project.metric("dropped/response_truncated").values()) == 3
    assert column(project, "SELECT DISTINCT trainable_tokens FROM experiences WHERE status = 'trained'") == [2]
    same_after_a_redo(project, lambda: train(project, *settings, "trainer.learning_rate=0.01"), 6)
    project.finish(project.start("explore", *settings), expect=2)


def test_a_dataset_of_which_nothing_fits_is_an_error(project):
    train(project, "trainer.algorithm=sft", "model.max_model_len=6", "tasks.eval_path=null", expect=2)
    assert "40 examples in a row were dropped: 40 by response_truncated" in project.output()


def test_dpo_learns_and_keeps_or_drops_a_pair_whole(project):
    pairs = [{"chosen": "go", "rejected": "1" * (300 if n == 1 else 3)} for n in range(20)]
    project.write_tasks(pairs)
    project.write_tasks(pairs[:4], "eval.jsonl", first=100)
    train(project, "trainer.algorithm=dpo", *QUICKLY)
    before, after = project.metric("eval/loss").values()
    assert before == pytest.approx(0.6931, abs=1e-4) and after < 0.4
    assert project.metric("eval/truncated")[0] == 0.25
    rows = project.query("SELECT reward, dropped_by FROM experiences WHERE group_id = 'train:1:0' ORDER BY id")
    assert [tuple(row.values()) for row in rows] == [(1, "response_truncated"), (None, "response_truncated")]


def test_an_sft_warm_up_comes_first_and_expert_examples_join_later_batches(project):
    rows = [{"prompt": f"{n}", "completion": "1" * (300 if n == 2 else 3)} for n in range(7)]
    (project.folder / "expert.json").write_text(json.dumps(rows))
    setting = f"trainer.expert={{path: {project.folder}/expert.json, warmup_steps: 2, groups_per_step: 1, weight: 0.5}}"
    project.run(setting, "trainer.steps=5")
    assert project.batches() == [
        ["expert:0:0", "expert:1:0"],
        ["expert:3:0", "expert:4:0"],
        ["train:0:0", "train:1:0", "expert:5:0"],
        ["train:2:0", "train:3:0", "expert:6:0"],
        ["train:4:0", "train:5:0", "expert:0:1"],
    ]
    assert column(project, "SELECT min(policy_version) FROM experiences WHERE split = 'train'") == [2]
    assert list(project.metric("train/expert_loss")) == [3, 4, 5]
    assert project.metric("dropped/response_truncated")[2] == 1
    same_after_a_redo(project, lambda: train(project, setting, "trainer.steps=5"), 3)


def test_ppo_with_several_updates_a_step_and_a_schedule_is_redone_exactly(project):
    settings = ["trainer.algorithm=ppo", "trainer.steps=5", "trainer.epochs=2", "trainer.mini_batches=2"]
    settings += ["trainer.schedule=linear", "trainer.warmup_steps=1", "trainer.gradient_checkpointing=true"]
    project.run(*settings)
    assert list(project.metric("train/learning_rate").values()) == pytest.approx([1e-3, 1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert max(project.metric("train/logprob_gap").values()) < 1e-5 < max(project.metric("train/clipped").values())
    same_after_a_redo(project, lambda: train(project, *settings), 3)


def test_lora_syncs_the_adapter_alone_and_leaves_a_merged_model(project, tiny_model):
    import peft

    settings = ["model.lora={rank: 4}", *QUICKLY, "trainer.learning_rate=0.002", "trainer.algorithm.kl_coef=0.001"]
    project.run(*settings, "trainer.save_every=10")
    before, after = project.metric("eval/reward").values()
    assert (
        after > before + 0.5
        and max(project.metric("train/logprob_gap").values()) < 1e-5 < project.metric("train/kl")[16]
    )
    assert all("lora_" in name for name in load_file(max(project.run_dir.glob("weights/*"))))
    load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[1, 5, 6, 7]])
    merged, base = load(project.run_dir / "model")(tokens).logits, load(tiny_model)(tokens).logits
    adapted = peft.PeftModel.from_pretrained(load(tiny_model), project.run_dir / "model/adapter")(tokens).logits
    assert (merged - adapted).abs().max() < 1e-4 < 0.1 < (merged - base).abs().max()
    same_after_a_redo(project, lambda: train(project, *settings), 10)


def test_in_bfloat16_the_master_weights_keep_updates_that_are_too_small_for_it(project):
    project.run("model.dtype=bfloat16", "trainer.learning_rate=1e-6", "trainer.save_every=2")
    assert 1e-5 < max(project.metric("train/logprob_gap").values()) < 0.03
    earlier, later = map(load_file, sorted(project.run_dir.glob("checkpoints/step-*/weights-0.safetensors")))
    moved = later["model.norm.weight"] - earlier["model.norm.weight"]
    assert moved.dtype == torch.float32 and 0 < moved.abs().max() < 1e-5


def test_gradient_checkpointing_changes_the_memory_and_not_the_result():
    kept, gradients = [0, 0], []
    for on in (0, 1):
        learner = learner_of("grpo", 9999, gradient_checkpointing=bool(on))

        def count(tensor, on=on):
            kept[on] += tensor.numel()
            return tensor

        batch = groups()
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            backward(learner, batch)
        gradients.append(gradient(learner.parameters.values()))
    assert kept[1] < kept[0] / 3
    torch.testing.assert_close(*gradients)


def test_the_algorithm_in_the_docs_runs(project):
    from tests.test_docs import blocks

    (project.folder / "mine.py").write_text(blocks("docs/algorithms.md", "python")[0])
    project.run(f"trainer.algorithm={project.folder}/mine.py:BestOfGroup")
    first = [row for row in project.history() if row["episode_id"].startswith("train:0:0/")]
    assert [row["advantage"] for row in first] == [row["reward"] == max(r["reward"] for r in first) for row in first]


def test_a_late_row_that_the_template_cannot_serve_is_named_before_the_first_step(project):
    project.write_tasks([{}] * 30 + [{"tools": [{"name": "f"}]}])
    train(project, "trainer.algorithm=sft", expect=2)
    assert (
        "train.jsonl, row 31: The model's chat template does not show the tools" in project.output()
        and not project.step()
    )


def test_a_shuffled_dataset_of_which_little_fits_still_trains(project):
    project.write_tasks([{"answer": "1" * (3 if n < 2 else 300)} for n in range(10)])
    train(project, "trainer.algorithm=sft", "tasks.shuffle=true", "trainer.steps=12")
    assert project.step() == 12


def test_sft_on_imported_pairs_imitates_the_chosen_response_alone(project):
    with open_buffer(f"sqlite:///{project.run_dir}/book.db") as buffer:
        buffer.put([group("pair", (1, 0))])
    train(project, "trainer.algorithm=sft", "tasks.path=null")
    assert column(project, "SELECT dropped_by FROM experiences WHERE split = 'train'") == [None, "rejected_side"]


def test_lora_on_a_tied_head_and_a_task_with_no_answer_are_refused(project):
    train(project, "model.lora={targets: [lm_head]}", expect=2)
    project.write_tasks([{}, {"answer": None}])
    project.finish(project.start("explore", "explorer.reward=math"), expect=2)
    assert "are one tensor" in project.output() and "line 2: the math reward needs an answer" in project.output()
