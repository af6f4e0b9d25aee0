"""Compare the cost of a 30-turn episode as one record per turn with that of its final sequence as a single record.

Both forms hold the same tokens and text, and train on the same tokens. A turn has an observation of 48 tokens and a
response of 16, with four characters per token. The bytes are measured by adding 400 episodes to a buffer. The time is
the median of a forward and backward pass of the real model, alternating between the two forms.
"""

import argparse
import time
from statistics import median

import numpy as np
import torch

from benchmarks.locations import open_locations
from benchmarks.measuring import Ratio, print_ratios, print_table
from rollbook import Experience, Group, open_buffer
from rollbook.config.schema import ModelConfig, TrainerConfig
from rollbook.policy import LanguagePolicyConfig
from rollbook.trainer.algorithms.grpo import GRPO
from rollbook.trainer.learner import Learner

TURNS, GROUP_SIZE, GROUPS, TARGET = 30, 8, 50, 1.5


def episode(name: str, seed: int, observation_tokens: int, response_tokens: int) -> tuple[list[Experience], Experience]:
    """Return an episode's turns, as the environment workflow records them, and its final sequence as one record."""
    rng, length = np.random.default_rng(seed), observation_tokens + response_tokens
    tokens, positions = rng.integers(49_000, size=TURNS * length), np.arange(TURNS * length)
    is_sampled, logprobs = positions % length >= observation_tokens, -rng.exponential(size=len(tokens))
    text = rng.integers(97, 123, size=4 * len(tokens), dtype=np.uint8).tobytes().decode()
    shared = {"finish_reason": "stop", "stop_reason": "eos", "reward": 1.0, "policy_version": 7}
    shared |= {"task_id": name.rpartition(":")[0], "episode_id": name}
    info = {"env_done": True, "env_rounds": TURNS}

    def record(end: int, mask: np.ndarray, **fields: object) -> Experience:
        arrays = {
            "action_mask": mask,
            "logprobs": logprobs * mask,
            "token_versions": 7 * mask,
            "step_rewards": -0.25 * (positions == end - 1),
        }
        return Experience(
            tokens=tokens[:end], **{name: array[:end] for name, array in arrays.items()}, **shared, **fields
        )

    prompts = [text[4 * turn * length :][: 4 * observation_tokens] for turn in range(TURNS)]
    responses = [text[4 * (turn * length + observation_tokens) :][: 4 * response_tokens] for turn in range(TURNS)]
    turns = [
        record(
            (turn + 1) * length,
            is_sampled & (positions >= turn * length),
            turn=turn,
            prompt=prompts[turn],
            response=responses[turn],
            info={"step_reward": -0.25, **info},
        )
        for turn in range(TURNS)
    ]
    single = record(len(tokens), is_sampled, prompt="".join(prompts), response="".join(responses), info=info)
    return turns, single.replace(step_rewards=None)


def groups(number: int, size: int, *shape: int) -> tuple[Group, Group]:
    episodes = [episode(f"train:{number}:0/{member}", number * size + member, *shape) for member in range(size)]
    forms = [record for turns, _ in episodes for record in turns], [single for _, single in episodes]
    return tuple(Group(id=f"train:{number}:0", experiences=records) for records in forms)


def stored_bytes(storages: list[str], shape: tuple[int, int]) -> dict[str, list[float]]:
    forms = list(zip(*(groups(number, GROUP_SIZE, *shape) for number in range(GROUPS + 1)), strict=True))
    sizes: dict[str, list[float]] = {f"bytes, {storage}": [] for storage in storages}
    with open_locations(storages) as locations:
        for storage in storages:
            for first, *rest in forms:
                with locations.new(storage) as location:
                    sizes_so_far = []
                    for part in ([first], rest):
                        with open_buffer(location.address) as buffer:
                            for group in part:
                                buffer.put([group])
                        sizes_so_far.append(location.size())
                    sizes[f"bytes, {storage}"].append((sizes_so_far[1] - sizes_so_far[0]) / (GROUPS * GROUP_SIZE))
    return sizes


def training_seconds(model: str, shape: tuple[int, int], rounds: int) -> list[float]:
    policy = LanguagePolicyConfig().load(ModelConfig(path=model), torch.device("cpu"))
    learner, seconds = Learner(policy, GRPO(), TrainerConfig(micro_batch_tokens=1024)), ([], [])
    for _ in range(rounds):
        for group, durations in zip(groups(0, 1, *shape), seconds, strict=True):
            start = time.perf_counter()
            learner._forward_backward.run(learner._loss_terms([group])[0])
            durations.append(time.perf_counter() - start)
    return [1000 * median(durations) for durations in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--storages", nargs="*", default=["sqlite", "postgresql", "file"])
    parser.add_argument(
        "--turn", nargs=2, type=int, default=(48, 16), metavar=("OBSERVATION", "RESPONSE"), help="tokens per turn"
    )
    parser.add_argument("--rounds", type=int, default=3, help="training rounds; 0 skips training")
    options = parser.parse_args()
    results = stored_bytes(options.storages, options.turn)
    if options.rounds:
        results["milliseconds of training"] = training_seconds(options.model, options.turn, options.rounds)
    rows = [(name, *(f"{value:,.0f}" for value in pair)) for name, pair in results.items()]
    print_table(("an episode", "30 records", "one record"), rows)
    print_ratios(Ratio(name, turns / single, TARGET, at_most=True) for name, (turns, single) in results.items())


if __name__ == "__main__":
    main()
