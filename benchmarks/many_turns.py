"""Compare Rollbook's update on ten-turn episodes with the same update on one padded sequence per turn.

The baseline is the plain transformers model with AdamW. Like Rollbook, it computes logits only for trained tokens.
Both start from the same weights, and the table shows that their gradient norms agree.
"""

import time

import numpy as np
import torch
import transformers

from benchmarks.measuring import MODEL, Ratio, print_ratios, print_table
from rollbook import Experience, Group
from rollbook.config.schema import ModelConfig, TrainerConfig
from rollbook.policy import LanguagePolicyConfig
from rollbook.policy.cpu.malloc import keep_freed_memory
from rollbook.trainer.algorithms.grpo import GRPO
from rollbook.trainer.learner import Learner

EPISODES, TURNS, OBSERVATION_TOKENS, RESPONSE_TOKENS, MICRO_BATCH_ROWS = 2, 10, 16, 16, 5


def group(turns: int) -> Group:
    rng, length, records = np.random.default_rng(0), OBSERVATION_TOKENS + RESPONSE_TOKENS, []
    for episode in range(EPISODES):
        tokens = rng.integers(49_000, size=TURNS * length)
        for turn in range(TURNS - turns, TURNS):
            end = (turn + 1) * length
            fields = {"finish_reason": "stop", "reward": episode, "episode_id": str(episode), "turn": turn}
            records.append(
                Experience(tokens=tokens[:end], action_mask=np.arange(end) >= end - RESPONSE_TOKENS, **fields)
            )
    return Group(id="0", experiences=records)


def padded_update(model: transformers.PreTrainedModel, optimizer: torch.optim.Optimizer, batch: Group) -> float:
    records, advantages = batch.experiences, torch.tensor(GRPO().advantages(batch))
    tokens, masks = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(getattr(record, name)) for record in records], batch_first=True)
        for name in ("tokens", "action_mask")
    )
    micro_batches = [tensor.split(MICRO_BATCH_ROWS) for tensor in (tokens.long(), masks[:, 1:], advantages)]
    for ids, mask, row_advantages in zip(*micro_batches, strict=True):
        states = model.model(input_ids=ids, use_cache=False).last_hidden_state[:, :-1][mask]
        losses = torch.nn.functional.cross_entropy(model.lm_head(states), ids[:, 1:][mask], reduction="none")
        ((losses * row_advantages.repeat_interleave(RESPONSE_TOKENS)).sum() / masks.sum()).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    optimizer.step()
    optimizer.zero_grad()
    return norm


def main() -> None:
    learner = Learner(
        LanguagePolicyConfig().load(ModelConfig(path=MODEL), torch.device("cpu")),
        GRPO(),
        TrainerConfig(learning_rate=0),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    keep_freed_memory()  # This applies to both systems.
    systems = {
        "one sequence per turn": lambda batch: padded_update(model, optimizer, batch),
        "Rollbook": lambda batch: learner.step([batch], 1).metrics["train/grad_norm"],
    }
    rows, seconds = [], []
    for name, update in systems.items():
        update(group(3))  # This call warms up.
        began = time.perf_counter()
        norm = update(group(TURNS))
        seconds.append(time.perf_counter() - began)
        rows.append((name, f"{seconds[-1]:.1f}", f"{norm:.4f}"))
    print_table(
        (
            f"{EPISODES} episodes of {TURNS} x ({OBSERVATION_TOKENS} + {RESPONSE_TOKENS}) tokens",
            "seconds",
            "gradient norm",
        ),
        rows,
    )
    print_ratios([Ratio("the padded update's time over Rollbook's", seconds[0] / seconds[1], 4, 6)])


if __name__ == "__main__":
    main()
