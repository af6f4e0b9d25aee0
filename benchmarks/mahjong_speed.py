"""Compare the Mahjong decisions per second that `rollbook run` and two single-process loops play and train on.

All three play self-play deals of the same game with the same network, and make an AdamW update for every 16 deals, with
a KL term against a frozen copy. The first loop is the usual one: it makes a forward pass per decision, and keeps the
graph for the update. The second also makes a forward pass per decision, but then scores the deals again in one batch.
Neither loop stores anything. Rollbook's time runs from the end of its second step to the end of its last, and includes
the buffer and the weight sync.
"""

import argparse
import copy
import subprocess
import sys
import time

import numpy as np
import torch

from benchmarks.measuring import ROOT, Ratio, print_ratios, print_table, scratch
from rollbook import open_buffer
from rollbook.envs.mahjong import Game
from rollbook.envs.mahjong.network import Network

DEALS = 16


def plain_loop(updates: int, batched_update: bool) -> float:
    torch.manual_seed(0)
    network = Network()
    reference, optimizer = copy.deepcopy(network).requires_grad_(False), torch.optim.AdamW(network.parameters(), 2e-3)
    decisions, start = 0, time.perf_counter()
    for update in range(updates):
        observations, legal_masks, outputs, actions, rewards = [], [], [], [], []
        for deal in range(DEALS):
            game = Game(update * DEALS + deal)
            while not game.over:
                observations.append(torch.tensor(game.observe()[None]).float())
                legal_masks.append(torch.tensor(game.legal()[None]))
                with torch.set_grad_enabled(not batched_update):
                    outputs.append(network(observations[-1], legal_masks[-1]))
                actions.append(int(torch.multinomial(outputs[-1].detach().exp() * legal_masks[-1], 1)))
                hand = game.hands[game.seat]
                before = hand.distance
                game.play(actions[-1])
                rewards.append(before - hand.distance)
        inputs = torch.cat(observations), torch.cat(legal_masks)
        logprobs = network(*inputs) if batched_update else torch.cat(outputs)
        advantages = torch.tensor((np.array(rewards) - np.mean(rewards)) / np.std(rewards))
        kl = (logprobs.exp() * (logprobs - reference(*inputs)) * inputs[1]).sum(-1)
        (0.002 * kl - advantages * logprobs[range(len(actions)), actions]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        decisions += len(actions)
    return decisions / (time.perf_counter() - start)


def pipeline(steps: int) -> float:
    with scratch() as folder:
        command = [sys.executable, "-m", "rollbook.cli", "run", "configs/mahjong.yaml", f"run_dir={folder}"]
        subprocess.run(
            [*command, f"trainer.steps={steps}", "tasks.eval_path=null"], cwd=ROOT, check=True, capture_output=True
        )
        with open_buffer(f"sqlite:///{folder}/book.db") as buffer:
            # Timing starts at step 3, because step 2's groups were partly played before its clock started.
            rows = buffer.query("SELECT name, sum(value) AS total FROM metrics WHERE step > 2 GROUP BY 1")
    totals = {row["name"]: row["total"] for row in rows}
    return totals["train/tokens"] / totals["time/step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="steps that Rollbook trains")
    parser.add_argument("--updates", type=int, default=8, help="updates that each plain loop makes")
    options = parser.parse_args()
    rollbook_rate = pipeline(options.steps)
    rates = {}
    for name, batched in (("a forward pass per decision", False), ("the same, with a batched update", True)):
        for threads in (1, 2):  # Each loop keeps its better result.
            torch.set_num_threads(threads)
            rates[name] = max(rates.get(name, 0), plain_loop(options.updates, batched))
    print_table(
        ("", "decisions per second"),
        [(name, f"{rate:,.0f}") for name, rate in {"Rollbook": rollbook_rate, **rates}.items()],
    )
    (usual, plain), (other, batched) = rates.items()
    print_ratios(
        [Ratio(f"against {usual}", rollbook_rate / plain, 15, 30), Ratio(f"against {other}", rollbook_rate / batched)]
    )


if __name__ == "__main__":
    main()
