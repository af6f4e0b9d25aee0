"""Several gloo ranks under FSDP2 must make the same update as one process."""

import functools
import os
import pickle
from unittest import mock

import numpy as np
import pytest
import torch

from rollbook import Group, media, plugins
from rollbook.config.schema import LoraConfig, ModelConfig, TrainerConfig
from rollbook.launcher.local import free_port, torchrun_variables
from rollbook.policy import GamePolicyConfig, LanguagePolicyConfig, prefix_tree
from rollbook.policy.pretrained import load_language_policy
from rollbook.policy.sharded_loading import is_placeholder
from rollbook.trainer.algorithms.grpo import GRPO
from rollbook.trainer.dist_context import DistContext, full_tensor
from rollbook.trainer.learner import Learner, NonFiniteError
from tests import tiny
from tests.policy import checkpoints, families, tiny_vlm
from tests.project import PLUGINS, forks
from tests.records import record
from tests.trainer.test_learner import groups

CPU = torch.device("cpu")


def with_one_image(policy):
    """One record with an image, so that only one rank runs the vision tower."""
    image = media.MediaItem(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8))
    prompt = [5, *policy.tokenizer.processor.token_ids(image).tolist(), 6]
    with_image = record(prompt, [7, 8], reward=1, logprobs=None, inputs=media.to_inputs([image]))
    return [Group(id="a", experiences=[with_image, record([5] * 9, [9, 8], reward=0, logprobs=None)])]


def games(_):
    def game(door):
        inputs = {"observations": np.eye(3)[:2], "legal": np.ones((2, 3), bool)}
        return record([], [door, 0], reward=door, logprobs=None, inputs=inputs)

    return [Group(id="a", experiences=list(map(game, range(3))))]


def single(_):
    return [Group(id="a", experiences=[record(logprobs=None)])]


class ByTokens(GRPO):
    def advantages(self, group):
        return [float(record.tokens.sum() % 3 + torch.rand(())) for record in group.experiences]


class Stateful(GRPO):
    _scale: float = 0.0

    def credit(self, groups, values):
        self._scale += float(groups[0].experiences[0].tokens.mean()) / 20
        return super().credit(groups, values)

    def loss(self, tokens):
        loss, metrics = super().loss(tokens)
        return self._scale * loss, metrics


CASES = {
    "grpo with a reference": {"algorithm": {"name": "grpo", "kl_coef": 0.1, "entropy_coef": 0.01}},
    "small micro-batches, checkpointed": {"trainer": {"micro_batch_tokens": 25, "gradient_checkpointing": True}},
    "several updates": {"trainer": {"mini_batches": 2, "epochs": 2}},
    "ppo": {"algorithm": "ppo"},
    "gspo": {"algorithm": "gspo", "trainer": {"micro_batch_tokens": 30}},
    "advantages from tokens and chance": {
        "algorithm": f"{__name__}:ByTokens",
        "trainer": {"mini_batches": 2, "epochs": 2},
    },
    "an algorithm with state": {"algorithm": f"{__name__}:Stateful"},
    "dpo": {"algorithm": "dpo"},
    "fewer records than ranks": {"algorithm": "sft", "batch": single},
    "the same, coupled": {"algorithm": "gspo", "batch": single},
    "lora": {"algorithm": {"name": "grpo", "kl_coef": 0.1}, "model": {"lora": LoraConfig(rank=2)}},
    "a hybrid model, checkpointed": {"folder": "hybrid", "trainer": {"gradient_checkpointing": True}},
    "attention sinks": {"folder": "sinks", "trainer": {"micro_batch_tokens": 25}},
    "the plain path": {"policy": LanguagePolicyConfig(share_prefixes=False)},
    "an image on one rank": {"folder": "vlm", "batch": with_one_image},
    "the same, on the plain path": {
        "folder": "vlm",
        "batch": with_one_image,
        "policy": LanguagePolicyConfig(share_prefixes=False),
    },
    "a game": {"policy": GamePolicyConfig(network={"name": "mlp", "observations": 3, "actions": 3}), "batch": games},
    "a router loss, with lora on experts and on a token's rows": {
        "folder": "experts",
        "model": {"lora": LoraConfig(rank=2)},
        "trainer": {"router_loss_coef": 1.0, "micro_batch_tokens": 60},
    },
    "a file of 16 bits, computed in 32": {"folder": "half"},
    "bfloat16": {"model": {"dtype": "bfloat16"}},
    "a file of bfloat16, computed in it": {"folder": "half", "model": {"dtype": "bfloat16"}},
    "bfloat16 with lora": {"algorithm": {"name": "grpo", "kl_coef": 0.1}, "model": {"dtype": "bfloat16", "lora": {}}},
    "a loss that is not finite": {"algorithm": {"name": f"{PLUGINS}:PoisonedGRPO", "poisoned": ["2"]}},
}


def two_steps(case, folders, dist):
    """Return the metrics, advantages and weight changes. It uses plain SGD, since AdamW would hide a wrong scale."""
    options = case.get("policy", LanguagePolicyConfig())
    path = None if isinstance(options, GamePolicyConfig) else str(folders[case.get("folder", "text")])
    torch.manual_seed(0)
    model = ModelConfig(path=path, policy="game" if path is None else "language", **case.get("model", {}))
    algorithm, reference = plugins.build("algorithm", case.get("algorithm", "grpo")), None
    if dist.is_sharded and path:
        policy = load_language_policy(model, options, CPU, sharded=True)
        matrices = [parameter for parameter in policy.layers()[0].parameters() if parameter.dim() > 1]
        assert sum(map(is_placeholder, matrices)) >= 4
        reference = load_language_policy(model, options, CPU, sharded=True) if algorithm.needs_reference else None
    else:
        policy = options.load(model, CPU)
    config = TrainerConfig(learning_rate=0.05, **case.get("trainer", {}))
    learner = Learner(policy, algorithm, config, teacher=reference, dist=dist)
    learner.optimizer = torch.optim.SGD([{"params": group["params"]} for group in learner.optimizer.param_groups])
    batch = case["batch"](policy) if "batch" in case else groups()
    batch = batch if dist.rank == 0 else []
    before = all_weights(learner)
    try:
        learner.evaluate(batch)
        result = [learner.step(batch, step) for step in (1, 2)][-1]
    except NonFiniteError:
        return "not finite"
    metrics = {name: value for name, value in result.metrics.items() if not name.startswith("time/")}
    metrics["shares_prefixes"] = getattr(policy, "shares_prefixes", False)
    return metrics, result.advantages, {name: weight - before[name] for name, weight in all_weights(learner).items()}


def all_weights(learner):
    return {name: full_tensor(tensor).detach().numpy().copy() for name, tensor in learner.parameters.items()}


def bytes_received_in_a_step(folders, dist):
    """Return the size of the objects that this rank receives, as a share of the pickled batch."""
    rng = np.random.default_rng(0)
    records = [record(rng.integers(6, 20, 200), [7, 8], reward=n % 2, prompt=str(n) * 5000) for n in range(12)]
    batch = [Group(id=str(number), experiences=records[number::3]) for number in range(3)]
    policy = LanguagePolicyConfig().load(ModelConfig(path=str(folders["text"])), CPU)
    learner = Learner(policy, plugins.build("algorithm", "grpo"), TrainerConfig(), dist=dist)
    c10d = torch.distributed.distributed_c10d
    with mock.patch.object(c10d, "_tensor_to_object", wraps=c10d._tensor_to_object) as unpickle:
        learner.step(batch if dist.rank == 0 else [], 1)
    return sum(int(call.args[1]) for call in unpickle.call_args_list) / len(pickle.dumps(batch))


def as_rank(variables, folders, results):
    os.environ.update(variables)
    torch.set_num_threads(1)
    dist = DistContext.from_environment("cpu")
    by_case = {name: two_steps(case, folders, dist) for name, case in CASES.items()}
    received = bytes_received_in_a_step(folders, dist)
    dist.close()
    results.put((dist.rank, by_case, received))


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    return {
        "text": tiny_model,
        "half": checkpoints.save(tiny.model("gemma3_mixed").bfloat16(), tmp_path_factory.mktemp("half")),
        "hybrid": checkpoints.save_qwen3_5(tmp_path_factory.mktemp("hybrid")),
        "sinks": checkpoints.save(families.model("gpt_oss"), tmp_path_factory.mktemp("sinks")),
        "vlm": tiny_vlm.save("idefics3", tmp_path_factory.mktemp("vlm")),
        "experts": checkpoints.save(
            checkpoints.with_untrained_end(tiny.model("qwen3_moe")), tmp_path_factory.mktemp("experts")
        ),
    }


@pytest.fixture(scope="module", params=[2, 3])
def on_ranks(request, folders):
    size, results, master = request.param, forks.Queue(), ("127.0.0.1", free_port("127.0.0.1"))
    arguments = [(torchrun_variables(rank, size, rank, master), folders, results) for rank in range(size)]
    processes = [forks.Process(target=as_rank, args=args, daemon=True) for args in arguments]
    for process in processes:
        process.start()
    yield sorted(results.get(timeout=150) for _ in processes)
    for process in processes:
        process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_several_ranks_make_the_update_of_one(name, on_ranks, folders):
    expected = two_steps(CASES[name], folders, DistContext())
    tolerance = {"atol": 3e-2, "rtol": 3e-2} if "bfloat16" in name else {"atol": 2e-6, "rtol": 1e-4}
    for rank, by_case, _ in on_ranks:
        if expected == "not finite":
            assert by_case[name] == expected
            continue
        if rank:  # Only rank 0 has all of the sampler's logprobs.
            by_case[name][0].update({key: value for key, value in expected[0].items() if "logprob_gap" in key})
        torch.testing.assert_close(by_case[name], expected, **tolerance)
        # In bfloat16 the tolerance above exceeds most weight changes. So each tensor's error is also compared with the
        # norm of its own change. Rounding gives up to 0.02. The floor is for key biases, whose true gradient is 0.
        for parameter, change in expected[-1].items():
            error = np.linalg.norm(by_case[name][-1][parameter] - change)
            assert error <= 0.05 * np.linalg.norm(change) + 1e-9, parameter


@pytest.mark.slow
def test_a_rank_receives_little_more_than_its_share_of_a_batch(on_ranks):
    for _, _, received in on_ranks[1:]:
        assert 0.5 / len(on_ranks) < received < 1.4 / len(on_ranks)  # Twelve records may split as 3, 5 and 4.


@pytest.mark.parametrize(("size", "max_tokens"), [(2, 4096), (3, 4096), (4, 700), (8, 1000)])
def test_ranks_get_as_many_micro_batches_and_nearly_as_many_tokens(size, max_tokens):
    rng = np.random.default_rng(0)
    contexts = [rng.integers(len(tiny.TOKENS), 10**6, size=length) for length in rng.integers(5, 100, size=100)]
    split = functools.partial(prefix_tree.split_by_tree_nodes, contexts)
    micro_batches = DistContext(world_size=size).balance_tokens(split, max_tokens)
    shards = DistContext(world_size=size).shards(micro_batches)
    assert sorted(position for shard in shards for positions in shard for position in positions) == list(range(100))
    assert len(set(map(len, shards))) == 1
    tokens = [[sum(len(contexts[position]) for position in positions) for positions in shard] for shard in shards]
    assert np.max(tokens) <= max_tokens
    assert np.max(tokens, axis=0).sum() < 1.12 * np.sum(tokens) / size
