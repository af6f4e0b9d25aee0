"""Check that SmolLM2-135M learns from free-running traffic, through `rollbook serve` and the openai package.

Each user asks one sum, once, and names no group. A response earns 1 if it ends by itself and its last number is the
sum. Rewards are sent in random order, some of them rounds late. Halfway, the server is stopped and started
again, with rewards outstanding. The held-out sums are asked through the same endpoint, and never rewarded.
"""

import argparse
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import openai
import yaml

from rollbook.launcher import run_dir
from rollbook.launcher.local import free_port

USERS_PER_ROUND = 32  # one step's worth
LATE_REWARDS = 8
HAS_FULL_BATCH = "SELECT count(*) FROM experiences WHERE status = 'ready' HAVING count(DISTINCT group_id) >= 4"


@dataclass(frozen=True)
class Answer:
    completion_id: str
    question: str
    text: str
    reward: float


class Server:
    def __init__(self, folder: Path, steps: int) -> None:
        port = free_port("127.0.0.1")
        self._config, self._run = folder / "config.yaml", folder / "run"
        settings = {
            "run_dir": str(self._run),
            "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_model_len": 256, "max_response_tokens": 16},
            "explorer": {"truncated_reward": 0},
            "operators": ["mask_response_truncated"],
            "trainer": {"steps": steps, "learning_rate": 5e-6, "keep_checkpoints": 1},
            "serve": {"port": port},
        }
        self._config.write_text(yaml.safe_dump(settings))
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")

    def __enter__(self) -> None:
        self._process = subprocess.Popen([sys.executable, "-m", "rollbook.cli", "serve", self._config])
        while self._process.poll() is None:
            with suppress(openai.APIConnectionError):
                self.client.models.list()
                return
        raise SystemExit("The server did not start.")

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()

    def has_row(self, sql: str) -> bool:
        if self._process.poll() is not None:
            raise SystemExit("The server has ended.")
        with run_dir.open_readonly(str(self._run)) as storage, storage.query(sql) as (_, rows):
            return bool(list(rows))

    def ask(self, sums: list[tuple[int, int]]) -> list[Answer]:
        def ask_one(terms: tuple[int, int]) -> Answer:
            question = f"What is {terms[0]} + {terms[1]}?"
            messages = [{"role": "user", "content": question}]
            completion = self.client.chat.completions.create(model="any", messages=messages)
            [choice] = completion.choices
            text = choice.message.content or ""
            is_right = choice.finish_reason == "stop" and re.findall(r"\d+", text)[-1:] == [str(sum(terms))]
            return Answer(completion.id, question, text, float(is_right))

        with ThreadPoolExecutor(len(sums)) as pool:
            return list(pool.map(ask_one, sums))

    def reward(self, answers: list[Answer]) -> None:
        for answer in answers:
            self.client.post("/rewards", body={"id": answer.completion_id, "reward": answer.reward}, cast_to=object)


def report(title: str, answers: list[Answer]) -> None:
    print(f"{title}: {mean(answer.reward for answer in answers):.2f} of {len(answers)}", flush=True)
    for answer in answers[:6]:
        print(f"  {answer.reward:.0f}  {answer.question} {answer.text!r}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the run")
    parser.add_argument("--steps", type=int, default=14)
    arguments = parser.parse_args()
    steps, rng = arguments.steps, random.Random(0)
    sums = [(left, right) for left in range(1, 21) for right in range(1, 21)]
    rng.shuffle(sums)
    held_out, training = sums[:96], sums[96:]
    arguments.folder.mkdir(parents=True)
    server = Server(arguments.folder.resolve(), steps)
    owed: list[Answer] = []

    def play_until(step: int) -> None:
        while not server.has_row(f"SELECT 1 FROM metrics WHERE step >= {step} LIMIT 1"):
            if server.has_row(HAS_FULL_BATCH):  # Users would otherwise outrun a trainer on a CPU by many steps.
                time.sleep(0.5)
                continue
            answers = server.ask(rng.sample(training, USERS_PER_ROUND + LATE_REWARDS - len(owed)))
            print(
                f"a round of {len(answers)} users: reward {mean(answer.reward for answer in answers):.2f}", flush=True
            )
            owed.extend(answers)
            rng.shuffle(owed)
            server.reward([owed.pop() for _ in range(USERS_PER_ROUND)])
            time.sleep(1)  # The server groups the episodes meanwhile.

    with server:
        report("held-out sums before training", server.ask(held_out))
        play_until(steps // 2)
    with server:
        play_until(steps)
        while not server.has_row(f"SELECT 1 FROM workers WHERE doing LIKE 'serving version {steps} %'"):
            time.sleep(0.5)
        report(f"held-out sums after step {steps}", server.ask(held_out))


if __name__ == "__main__":
    main()
