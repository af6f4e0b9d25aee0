"""What a 30-turn episode costs, as a record a turn, against its final sequence alone as one record.

Both hold the same tokens and text, and train the same tokens. A turn has an observation of 48 tokens and a reply of
16, with four characters a token. Bytes are those that 400 more episodes add to a buffer. Time is the median of a
forward and backward pass of the real model, the two forms taking turns.
"""

import argparse
import time
from statistics import median

import numpy as np
import torch

from benchmarks.measuring import Ratio, print_ratios, print_table
from benchmarks.places import open_places
from rollbook import Experience, Group, open_buffer
from rollbook.config.schema import ModelConfig, TrainerConfig
from rollbook.policy import LanguagePolicyConfig
from rollbook.trainer.algorithms.grpo import GRPO
from rollbook.trainer.learner import Learner

TURNS, GROUP_SIZE, GROUPS, TARGET = 30, 8, 50, 1.5


def episode(name: str, seed: int, observed: int, replied: int) -> tuple[list[Experience], Experience]:
    """Its turns as the environment loop records them, and its final sequence."""
    rng, length = np.random.default_rng(seed), observed + replied
    tokens, positions = rng.integers(49_000, size=TURNS * length), np.arange(TURNS * length)
    chosen, logprobs = positions % length >= observed, -rng.exponential(size=len(tokens))
    text = rng.integers(97, 123, size=4 * len(tokens), dtype=np.uint8).tobytes().decode()
    shared = {"finish_reason": "stop", "stop_reason": "eos", "reward": 1.0, "policy_version": 7}
    shared |= {"task_id": name.rpartition(":")[0], "episode_id": name}
    facts = {"env_done": True, "env_rounds": TURNS}

    def record(end: int, mask: np.ndarray, **fields: object) -> Experience:
        arrays = {
            "action_mask": mask,
            "logprobs": logprobs * mask,
            "token_versions": 7 * mask,
            "step_rewards": -0.25 * (positions == end - 1),
        }
        return Experience(
            tokens=tokens[:end], **{name: each[:end] for name, each in arrays.items()}, **shared, **fields
        )

    prompts = [text[4 * turn * length :][: 4 * observed] for turn in range(TURNS)]
    replies = [text[4 * (turn * length + observed) :][: 4 * replied] for turn in range(TURNS)]
    turns = [
        record(
            (turn + 1) * length,
            chosen & (positions >= turn * length),
            turn=turn,
            prompt=prompts[turn],
            response=replies[turn],
            info={"step_reward": -0.25, **facts},
        )
        for turn in range(TURNS)
    ]
    whole = record(len(tokens), chosen, prompt="".join(prompts), response="".join(replies), info=facts)
    return turns, whole.replace(step_rewards=None)


def groups(number: int, size: int, *shape: int) -> tuple[Group, Group]:
    made = [episode(f"train:{number}:0/{member}", number * size + member, *shape) for member in range(size)]
    forms = [record for turns, _ in made for record in turns], [whole for _, whole in made]
    return tuple(Group(id=f"train:{number}:0", experiences=records) for records in forms)


def stored_bytes(storages: list[str], shape: tuple[int, int]) -> dict[str, list[float]]:
    both = list(zip(*(groups(number, GROUP_SIZE, *shape) for number in range(GROUPS + 1)), strict=True))
    sizes: dict[str, list[float]] = {f"bytes, {storage}": [] for storage in storages}
    with open_places(storages) as places:
        for storage in storages:
            for first, *rest in both:
                with places.new(storage) as place:
                    reached = []
                    for part in ([first], rest):
                        with open_buffer(place.address) as buffer:
                            for group in part:
                                buffer.put([group])
                        reached.append(place.size())
                    sizes[f"bytes, {storage}"].append((reached[1] - reached[0]) / (GROUPS * GROUP_SIZE))
    return sizes


def training_seconds(model: str, shape: tuple[int, int], rounds: int) -> list[float]:
    policy = LanguagePolicyConfig().load(ModelConfig(path=model), torch.device("cpu"))
    learner, seconds = Learner(policy, GRPO(), TrainerConfig(micro_batch_tokens=1024)), ([], [])
    for _ in range(rounds):
        for group, own in zip(groups(0, 1, *shape), seconds, strict=True):
            start = time.perf_counter()
            learner._forward_backward.run(learner._loss_terms([group])[0])
            own.append(time.perf_counter() - start)
    return [1000 * median(own) for own in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--storages", nargs="*", default=["sqlite", "postgresql", "file"])
    parser.add_argument("--turn", nargs=2, type=int, default=(48, 16), metavar=("OBSERVED", "REPLIED"), help="tokens")
    parser.add_argument("--rounds", type=int, default=3, help="of training; 0 leaves it out")
    options = parser.parse_args()
    figures = stored_bytes(options.storages, options.turn)
    if options.rounds:
        figures["milliseconds of training"] = training_seconds(options.model, options.turn, options.rounds)
    rows = [(name, *(f"{each:,.0f}" for each in pair)) for name, pair in figures.items()]
    print_table(("an episode", "30 records", "one record"), rows)
    print_ratios(Ratio(name, turns / whole, TARGET, at_most=True) for name, (turns, whole) in figures.items())


if __name__ == "__main__":
    main()
