"""Several gloo ranks under FSDP2 against one process."""

import os

import numpy as np
import pytest
import torch

from rollbook import Group, media, plugins
from rollbook.config.schema import LoraConfig, ModelConfig, TrainerConfig
from rollbook.launcher.local import free_port, of_rank
from rollbook.policy import GamePolicyConfig, LanguagePolicyConfig, prefix_tree
from rollbook.trainer.dist_context import DistContext
from rollbook.trainer.learner import Learner, NonFiniteError
from tests import tiny
from tests.policy import tiny_vlm
from tests.project import PLUGINS, forks
from tests.records import record
from tests.trainer.test_learner import groups

CPU = torch.device("cpu")


def pictured(policy):
    """One record with an image, so that only one rank runs the vision tower."""
    picture = media.MediaItem(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8))
    prompt = [5, *policy.vocabulary.processor.ids(picture).tolist(), 6]
    seen = record(prompt, [7, 8], reward=1, logprobs=None, inputs=media.to_inputs([picture]))
    return [Group(id="a", experiences=[seen, record([5] * 9, [9, 8], reward=0, logprobs=None)])]


def games(_):
    def game(door):
        inputs = {"observations": np.eye(3)[:2], "legal": np.ones((2, 3), bool)}
        return record([], [door, 0], reward=door, logprobs=None, inputs=inputs)

    return [Group(id="a", experiences=list(map(game, range(3))))]


def single(_):
    return [Group(id="a", experiences=[record(logprobs=None)])]


CASES = {
    "grpo with a reference": {"algorithm": {"name": "grpo", "kl_coef": 0.1, "entropy_coef": 0.01}},
    "small passes, checkpointed": {"trainer": {"micro_batch_tokens": 25, "gradient_checkpointing": True}},
    "several updates": {"trainer": {"mini_batches": 2, "epochs": 2}},
    "ppo": {"algorithm": "ppo"},
    "gspo": {"algorithm": "gspo", "trainer": {"micro_batch_tokens": 30}},
    "dpo": {"algorithm": "dpo"},
    "fewer records than ranks": {"algorithm": "sft", "batch": single},
    "the same, coupled": {"algorithm": "gspo", "batch": single},
    "lora": {"algorithm": {"name": "grpo", "kl_coef": 0.1}, "model": {"lora": LoraConfig(rank=2)}},
    "the plain path": {"policy": LanguagePolicyConfig(share_prefixes=False)},
    "an image on one rank": {"sees": True, "batch": pictured},
    "the same, on the plain path": {
        "sees": True,
        "batch": pictured,
        "policy": LanguagePolicyConfig(share_prefixes=False),
    },
    "a game": {"policy": GamePolicyConfig(network={"name": "mlp", "observations": 3, "actions": 3}), "batch": games},
    "bfloat16": {"model": {"dtype": "bfloat16"}},
    "bfloat16 with lora": {"algorithm": {"name": "grpo", "kl_coef": 0.1}, "model": {"dtype": "bfloat16", "lora": {}}},
    "a loss that is not finite": {"algorithm": {"name": f"{PLUGINS}:PoisonedGRPO", "poisoned": ["2"]}},
}


def two_steps(case, folders, ranks):
    """With plain gradient descent, since AdamW would hide a wrong scale."""
    options = case.get("policy", LanguagePolicyConfig())
    path = None if isinstance(options, GamePolicyConfig) else str(folders[case.get("sees", False)])
    torch.manual_seed(0)
    policy = options.load(
        ModelConfig(path=path, policy="game" if path is None else "language", **case.get("model", {})), CPU
    )
    algorithm = plugins.build("algorithm", case.get("algorithm", "grpo"))
    learner = Learner(policy, algorithm, TrainerConfig(learning_rate=0.05, **case.get("trainer", {})), ranks=ranks)
    learner.optimizer = torch.optim.SGD([{"params": part["params"]} for part in learner.optimizer.param_groups])
    batch = case["batch"](policy) if "batch" in case else groups()
    before = all_weights(learner)
    try:
        learner.measure(batch)
        update = [learner.step(batch, step) for step in (1, 2)][-1]
    except NonFiniteError:
        return "not finite"
    metrics = {name: value for name, value in update.metrics.items() if not name.startswith("time/")}
    return metrics, update.advantages, all_weights(learner) - before


def all_weights(learner):
    whole = (tensor.full_tensor() if learner.ranks.size > 1 else tensor for tensor in learner.parameters.values())
    return np.concatenate([tensor.detach().numpy().ravel() for tensor in whole])


def as_rank(variables, folders, results):
    os.environ.update(variables)
    torch.set_num_threads(1)
    ranks = DistContext.join("cpu")
    found = {name: two_steps(case, folders, ranks) for name, case in CASES.items()}
    ranks.leave()
    results.put(found)


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    return {False: tiny_model, True: tiny_vlm.save("idefics3", tmp_path_factory.mktemp("seeing"))}


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def on_ranks(request, folders):
    size, results, master = request.param, forks.Queue(), ("127.0.0.1", free_port("127.0.0.1"))
    arguments = [(of_rank(rank, size, rank, master), folders, results) for rank in range(size)]
    processes = [forks.Process(target=as_rank, args=each, daemon=True) for each in arguments]
    for process in processes:
        process.start()
    yield [results.get(timeout=150) for _ in processes]
    for process in processes:
        process.kill()


@pytest.mark.parametrize("name", CASES)
def test_several_ranks_make_the_update_of_one(name, on_ranks, folders):
    expected = two_steps(CASES[name], folders, DistContext())
    tolerance = {"atol": 3e-2, "rtol": 3e-2} if "bfloat16" in name else {"atol": 2e-6, "rtol": 1e-4}
    for found in on_ranks:
        if expected == "not finite":
            assert found[name] == expected
        else:
            torch.testing.assert_close(found[name], expected, **tolerance)
            assert np.linalg.norm(found[name][-1] - expected[-1]) <= 0.1 * np.linalg.norm(expected[-1])


@pytest.mark.parametrize(("size", "budget"), [(2, 4096), (3, 4096), (4, 700), (8, 1000)])
def test_ranks_get_as_many_passes_and_nearly_as_many_tokens(size, budget):
    rng = np.random.default_rng(0)
    contexts = [rng.integers(len(tiny.TOKENS), 10**6, size=length) for length in rng.integers(5, 100, size=100)]
    parts = DistContext(size=size).balance(lambda budget: prefix_tree.split_by_tree_nodes(contexts, budget), budget)
    dealt = [DistContext(rank, size).deal(parts) for rank in range(size)]
    assert sorted(position for own in dealt for part in own for position in part) == list(range(100))
    assert len(set(map(len, dealt))) == 1
    tokens = [[sum(len(contexts[position]) for position in part) for part in own] for own in dealt]
    assert np.max(tokens) <= budget
    assert np.max(tokens, axis=0).sum() < 1.12 * np.sum(tokens) / size
