"""A run stops, and says why, when its steps cannot be trusted or teach nothing. A sound run is never stopped."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from rollbook import Group, open_buffer
from rollbook.config import load_config
from rollbook.config.schema import TrainerConfig
from rollbook.errors import RollbookError
from rollbook.launcher import run_dir
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.tokenizer import ChatTokenizer
from rollbook.trainer import guards
from rollbook.trainer.algorithms import GRPO
from rollbook.trainer.learner import Learner
from rollbook.trainer.redo import LogComparison
from tests import tiny
from tests.project import PLUGINS
from tests.records import column, group, record
from tests.trainer.algorithms.test_formulas import groups, learner_of

MINE = """
import pathlib
from rollbook.policy import LanguagePolicyConfig
from rollbook.trainer.algorithms import GRPO

FAULT = pathlib.Path(__file__).with_name("fault")

class Forgetful(LanguagePolicyConfig):
    def load(self, model, device):
        policy = super().load(model, device)
        score = policy.score
        if FAULT.exists():  # the trainer forgets the temperature
            policy.score = lambda records, **options: score([r.replace(temperature=1.0) for r in records], **options)
        return policy

class Edited(GRPO):
    def advantages(self, group):
        return [advantage + FAULT.exists() for advantage in super().advantages(group)]

class Reinforce(GRPO):
    def advantages(self, group):
        return [record.reward for record in group.experiences]

class RunningBaseline(GRPO):
    _baseline: float = 0.0

    def advantages(self, group):
        self._baseline += 0.25
        return [record.reward - self._baseline for record in group.experiences]

def ignores_the_response(response, task):
    return float(int(task.answer) > 2)

def solved_after_the_first_step(response, task):
    return float(len(response) % 2 if int(task.answer) <= 2 else 1)
"""


@pytest.fixture
def mine(project):
    (path := project.folder / "mine.py").write_text(MINE)
    return path


def fill(project, stored):
    with open_buffer(f"sqlite:///{project.run_dir}/book.db") as buffer:
        buffer.put(stored)


def train(project, *settings, expect=0):
    project.finish(project.start("train", *settings), expect=expect)


def test_an_on_policy_gap_stops_the_run_before_it_trains_and_the_fixed_run_goes_on(project, mine):
    settings = [f"model.policy={mine}:Forgetful", "explorer.temperature=0.6", "tasks.eval_path=null", "trainer.steps=2"]
    mine.with_name("fault").touch()
    project.run(*settings, expect=2)
    assert "the trainer is not scoring what was sampled" in project.output() and project.step() == 0
    assert column(project, "SELECT count(*) FROM experiences WHERE dropped_by = 'logprob_gap'") == [12]
    mine.with_name("fault").unlink()
    project.run(*settings)
    assert max(project.metric("train/logprob_gap_max").values()) < 1e-4 and "  logprob gap " in project.output()


def test_imported_records_may_have_any_logprobs_and_groups_of_one_may_be_among_larger_ones(project):
    fill(project, [group(n, [1.0] if n < 2 else [0.0, 1.0] * 4, policy_version=n // 2) for n in range(4)])
    train(project, "tasks.path=null", "tasks.eval_path=null")
    assert project.step() == 2 and project.metric("train/logprob_gap")[2] > 1


def mixture_of_experts(dtype):
    torch.manual_seed(0)
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    config = transformers.Qwen3MoeConfig(vocab_size=len(tiny.TOKENS), initializer_range=0.2, **tiny.GROUPED, **experts)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.eos_token_id = tiny.END
    return LanguagePolicy(model, ChatTokenizer(tiny.tokenizer(), model.generation_config), dtype=dtype)


@pytest.mark.parametrize("sampling", [{}, {"top_k": 2}, {"top_p": 0.5, "temperature": 0.6}, {"top_k": 1}])
def test_bfloat16_with_flipping_experts_is_noise_and_a_wrong_context_is_not(sampling):
    sampler, sampling = mixture_of_experts(torch.float32).module.bfloat16(), {"temperature": 1.0, "top_k": 0} | sampling
    prompts = torch.randint(6, len(tiny.TOKENS), (32, 4))
    options = {"max_new_tokens": 12, "eos_token_id": None, "output_scores": True, "return_dict_in_generate": True}
    output = sampler.generate(prompts, do_sample=True, **sampling, **options)
    logprobs = sampler.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)

    def is_alarming(contexts):
        rows = zip(contexts.tolist(), output.sequences[:, 4:].tolist(), logprobs.tolist(), strict=True)
        records = [record(prompt, ids, logprobs=[0] * 4 + values, **sampling) for prompt, ids, values in rows]
        learner = Learner(mixture_of_experts(torch.bfloat16), GRPO(), TrainerConfig())
        gaps = learner.step([Group(id="g", experiences=records)], 1).logprob_gaps["g"]
        return guards.is_beyond_noise(gaps, guards.HALF_PRECISION_GAP, outliers=1)

    assert not is_alarming(prompts) and is_alarming(prompts.roll(1, 0))


def test_a_few_far_outliers_are_noise():
    assert not guards.is_beyond_noise(np.array([1e9, *[1e-6] * 15]), guards.FLOAT32_GAP, outliers=1)


def test_group_size_one_is_refused_unless_the_algorithm_needs_no_group(project):
    train(project, "explorer.group_size=1", expect=2)
    assert "Set explorer.group_size to 2 or more" in project.output()
    project.run("explorer.group_size=1", "trainer.algorithm=ppo", "trainer.steps=1", "tasks.eval_path=null")
    assert project.metric("train/grad_norm")[1] > 0


def test_stored_groups_of_one_are_refused_and_stay_for_another_algorithm(project, mine):
    fill(project, [group(n, [float(n >= 2)]) for n in range(4)])
    train(project, "tasks.path=null", "tasks.eval_path=null", expect=2)
    assert "Every stored group has one episode" in project.output()
    train(project, "tasks.path=null", "tasks.eval_path=null", f"trainer.algorithm={mine}:Reinforce")
    assert [norm > 0 for norm in project.metric("train/grad_norm").values()] == [False, True]


STALLING = ["trainer.max_zero_advantage_steps=2", "trainer.steps=9", "explorer.truncated_reward=null"]


def test_a_run_whose_advantages_are_all_zero_stops_and_says_why(project):
    project.run(*STALLING, f"explorer.reward={PLUGINS}:constant", "trainer.algorithm.kl_coef=0.1", expect=2)
    assert "Every advantage has been 0 for 2 steps in a row" in project.output() and project.step() == 2
    assert (project.run_dir / "checkpoints/step-000002").exists()


def test_a_run_that_has_solved_its_tasks_finishes_early_with_its_model(project, mine):
    project.run(*STALLING, f"explorer.reward={mine}:solved_after_the_first_step")
    assert "The reward has risen to its best" in project.output() and project.step() == 3
    assert project.weights() and list(project.metric("eval/reward")) == [0, 3]


def test_a_reward_that_depends_on_the_task_alone_is_not_taken_for_a_solved_run(project, mine):
    project.run(*STALLING, f"explorer.reward={mine}:ignores_the_response", "tasks.eval_path=null", expect=2)
    assert list(project.metric("rollout/reward").values()) == [0, 1] and "Nothing is being learned" in project.output()


def test_expert_examples_keep_a_run_going_while_its_tasks_are_too_hard(project):
    (project.folder / "expert.jsonl").write_text('{"prompt": "1+1", "completion": "2"}\n' * 8)
    fill(project, [group(n, [0.0, 0.0]) for n in range(6)])
    expert = f"trainer.expert={{path: {project.folder}/expert.jsonl, groups_per_step: 1}}"
    train(project, *STALLING, "tasks.path=null", "tasks.eval_path=null", "trainer.algorithm.kl_coef=0.1", expert)
    assert project.step() == 3


def test_groups_that_were_sampled_in_bfloat16_train_after_a_resume_in_float32(project):
    settings = ["tasks.eval_path=null"]
    project.run(*settings, "trainer.steps=1")
    with closing(sqlite3.connect(project.run_dir / "book.db")) as db, db:
        db.execute("UPDATE measurements SET value = 16 WHERE name = 'train/dtype_bits'")
    with run_dir.open_readonly(str(project.run_dir)) as storage:
        config = load_config(project.config, settings)
        guard = guards.Guards(config, SimpleNamespace(storage=storage), SimpleNamespace(last_step=1))
        assert [guard._samples_in_half_precision({"train/dtype_bits": 32}, version) for version in (0, 1)] == [0, 1]


def test_an_algorithm_that_keeps_state_resumes_after_a_crash(project, mine):
    settings = ["tasks.path=null", "tasks.eval_path=null", f"trainer.algorithm={mine}:RunningBaseline"]
    fill(project, [group(n, response_tokens=(8, n + 6)) for n in range(4)])
    train(project, *settings, "trainer.save_every=1", "trainer.keep_checkpoints=3")
    shutil.rmtree(project.run_dir / "checkpoints/step-000002")
    train(project, *settings)
    assert "redoing step 2" in project.output() and "private attributes" in project.output()


def test_a_log_is_not_redone_under_an_edited_algorithm(project, mine):
    settings = ["tasks.path=null", "tasks.eval_path=null", f"trainer.algorithm={mine}:Edited"]
    fill(project, [group(n, response_tokens=(8, n + 6)) for n in range(4)])
    train(project, *settings)
    shutil.rmtree(Path(project.run_dir, "checkpoints"))
    mine.with_name("fault").touch()
    train(project, *settings, expect=2)
    assert "Step 1 cannot be redone as it was trained: its train/loss was" in project.output()
    mine.with_name("fault").unlink()
    train(project, *settings, "trainer.micro_batch_tokens=1")


@pytest.mark.parametrize("name", ["grpo", "rloo", "gspo", "dpo", "pairwise_opmd"])
def test_a_redo_in_another_precision_agrees_with_the_log(name):
    logged = learner_of(name, learning_rate=1e-3, epochs=2)
    redone = Learner(tiny.policy(dtype=torch.bfloat16), logged._algorithm, logged._config, teacher=tiny.policy(seed=1))
    comparison, batch = LogComparison(), groups()[:1]
    for step in (1, 2, 3):
        comparison.check(step, logged.step(batch, step).metrics, redone.step(batch, step))
    assert 0 < comparison._drift < 0.03


def test_a_redo_on_other_weights_is_noticed_although_an_on_policy_loss_is_near_zero():
    batch = groups(drift=0)
    logged = Learner(tiny.policy(), GRPO(), TrainerConfig()).step(batch, 1).metrics
    other = tiny.policy()
    other.module.model.norm.weight.data *= 1.02
    result = Learner(other, GRPO(), TrainerConfig()).step(batch, 1)
    with pytest.raises(RollbookError, match="cannot be redone as it was trained"):
        LogComparison().check(1, logged, result)
    del logged["train/dtype_bits"]  # as in a log of an earlier release, whose loss was defined differently
    LogComparison().check(1, logged, result)
