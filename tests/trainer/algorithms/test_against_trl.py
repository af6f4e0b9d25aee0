"""The gradients of TRL's own trainers, on the same model and the same batch."""

import datasets
import numpy as np
import pytest
import torch
import trl
from torch.nn.utils.rnn import pad_sequence

from rollbook import Group, Task
from rollbook.data.sft import tokenize_example
from tests import tiny
from tests.policy.test_scoring import reference
from tests.records import record
from tests.trainer.algorithms.test_formulas import LOOSE, gradient, later_update, learner_of
from tests.trainer.test_learner import backward

CHAT = [{"role": "user", "content": "1+2"}]


def trl_trainer(kind, folder, rows, extra=None, **settings):
    config = getattr(trl, f"{kind}Config")(
        folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **settings
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        tiny.model(),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        **extra or {},
    )
    trainer.model.eval()
    return trainer


def assert_same_gradient(learner, groups, trainer, loss, old_logprobs=None):
    if old_logprobs is None:
        backward(learner, groups)
    else:
        later_update(learner, groups, old_logprobs)
    loss.backward()
    ours, theirs = gradient(learner.parameters.values()), gradient(trainer.model.parameters())
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize(
    ("ours", "kind", "theirs"),
    [
        ({"name": "grpo", **LOOSE}, "GRPO", {"loss_type": "grpo"}),
        (
            {"name": "grpo", "aggregate": "episode_sum", **LOOSE},
            "GRPO",
            {"loss_type": "dr_grpo", "max_completion_length": 1},
        ),
        ({"name": "dapo", **LOOSE}, "GRPO", {"loss_type": "dapo", "epsilon_high": 0.28}),
        ({"name": "cispo", "importance_cap": 1.2}, "GRPO", {"loss_type": "cispo", "epsilon_high": 1.2}),
        (
            {"name": "gspo", "clip_low": 0.1, "clip_high": 0.1},
            "GRPO",
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.1},
        ),
        ("rloo", "RLOO", {"beta": 0.0}),
    ],
    ids=["grpo", "dr_grpo", "dapo", "cispo", "gspo", "rloo"],
)
def test_a_policy_gradient_equals_trls(tmp_path, ours, kind, theirs):
    rng, model, records = np.random.default_rng(0), tiny.model(), []
    for length in range(1, 9):
        rollout = record([5, 6, 7], rng.integers(5, 20, length), reward=rng.normal())
        drift = rng.normal(0, 0.3 * (kind == "GRPO"), length)  # TRL's RLOO has one ratio a sequence, so it is on-policy
        records.append(rollout.replace(logprobs=[0, 0, 0, *(reference(model, [rollout]).detach().numpy() + drift)]))
    group, learner = Group(id="g", experiences=records), learner_of(ours)
    trainer = trl_trainer(kind, tmp_path, [{"prompt": "1"}] * 8, {"reward_funcs": lambda **_: []}, **theirs)
    ids, mask, sampled = (
        pad_sequence([torch.tensor(getattr(r, name)[3:]) for r in records], batch_first=True)
        for name in ("tokens", "action_mask", "logprobs")
    )
    inputs = {"prompt_ids": torch.tensor([[5, 6, 7]] * 8), "prompt_mask": torch.ones(8, 3).long()}
    inputs |= {"completion_ids": ids.long(), "completion_mask": mask.long(), "num_items_in_batch": mask.sum()}
    # TRL's GSPO spreads the tokens' importance weights evenly over their episode, so there they are left at 1.
    is_weighted = kind == "GRPO" and "importance_sampling_level" not in theirs
    old = sampled + torch.from_numpy(rng.normal(0, 0.3 * is_weighted, sampled.shape)).float()
    trainer.use_vllm, trainer.vllm_importance_sampling_mode = is_weighted, "token_truncate"
    trainer.vllm_importance_sampling_clip_max = learner._algorithm.importance_cap
    inputs["sampling_per_token_logps"] = sampled
    inputs |= {"old_per_token_logps": old, "old_logps": old.sum(1)}
    inputs["advantages"] = torch.tensor(learner._algorithm.advantages(group))
    assert_same_gradient(learner, [group], trainer, trainer._compute_loss(trainer.model, inputs), old[mask])


def say(text):
    return [{"role": "assistant", "content": text}]


def test_sft_equals_trls(tmp_path):
    rows, learner = [{"prompt": CHAT, "completion": say(text)} for text in ("3", "1 go 2")], learner_of("sft")
    groups = [
        tokenize_example(Task(prompt=CHAT + row["completion"]), "g", learner.policy.tokenizer, 99) for row in rows
    ]
    trainer = trl_trainer("SFT", tmp_path, rows)
    assert_same_gradient(
        learner,
        groups,
        trainer,
        trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset))),
    )


def test_dpo_equals_trls(tmp_path):
    rows = [{"prompt": CHAT, "chosen": say(good), "rejected": say(bad)} for good, bad in (("3", "44"), ("1 go 2", "0"))]
    learner = learner_of("dpo")
    tasks = [Task(prompt=CHAT, answer=[row["chosen"], row["rejected"]]) for row in rows]
    groups = [tokenize_example(task, "g", learner.policy.tokenizer, 99) for task in tasks]
    trainer = trl_trainer("DPO", tmp_path, rows, {"ref_model": tiny.model(seed=1)})
    assert_same_gradient(
        learner,
        groups,
        trainer,
        trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset))),
    )
