"""Kill `rollbook serve` at random moments under traffic, and check everything that it had acknowledged.

Clients hold conversations with a tiny model through the openai package, retry until they are answered, and send their
rewards out of order. Every kill is a SIGKILL of the serving explorer, and one in four also kills the trainer. At the
end, each acknowledged call and reward must be stored once, and nothing else may have trained.
"""

import argparse
import functools
import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import openai

from benchmarks.measuring import print_table, scratch
from rollbook.launcher.local import free_port

if TYPE_CHECKING:
    from tests.project import Project

T = TypeVar("T")

CLIENTS, GROUP_SIZE, GROUPS_PER_STEP = 6, 3, 2
SETTINGS = (
    *("serve.enabled=true", "tasks.eval_path=null", "model.max_response_tokens=200", "model.max_model_len=1000"),
    *(f"explorer.group_size={GROUP_SIZE}", f"trainer.groups_per_step={GROUPS_PER_STEP}", "trainer.steps=null"),
    *("trainer.learning_rate=1e-5", "trainer.save_every=5"),
)


class Traffic:
    """The clients, and their ledger of what the server has acknowledged."""

    def __init__(self, port: int) -> None:
        self.calls: dict[str, tuple[str | None, str]] = {}  # by completion id: its episode, if named, and its text
        self.rewards: dict[str, float] = {}  # by episode id
        self.stopping = threading.Event()
        self.abandoned = threading.Event()
        self._client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)

    def has_calls(self, count: int) -> bool:
        return len(self.calls) >= count

    def run_client(self, number: int) -> None:
        rng, owed = random.Random(number), []
        for turn in itertools.count():
            if self.stopping.is_set():
                break
            reward_id = self._converse(f"user-{number}-{turn}", rng)
            if rng.random() < 0.9:  # The others never get a reward.
                owed.append(reward_id)
            if len(owed) > 2:
                self._reward(owed.pop(rng.randrange(len(owed))), rng.random())
        for reward_id in owed:
            self._reward(reward_id, rng.random())

    def _converse(self, name: str, rng: random.Random) -> str:
        """Run one episode, named by its key, by the header or by nothing. Return an id that a reward can name."""
        named_by = rng.choice(["key", "header", "nothing"])
        client = self._client.with_options(default_headers={"Rollbook-Episode": name} if named_by == "header" else {})
        if named_by == "key":
            body = {"id": name, "group": rng.choice("ab")}
            opened = self._until_answered(lambda _: self._client.post("/episodes", body=body, cast_to=dict[str, str]))
            client = client.with_options(api_key=opened["key"])
        messages: list[openai.types.chat.ChatCompletionMessageParam] = []
        says_when_retrying, max_tokens = rng.random() < 0.5, rng.choice([8, 200, 200, 200])

        def ask(retries: int) -> openai.types.chat.ChatCompletion:
            headers = {"x-stainless-retry-count": str(retries if says_when_retrying else 0)}
            return client.chat.completions.create(
                model="any", messages=messages, max_tokens=max_tokens, extra_headers=headers
            )

        for _ in range(1 if named_by == "nothing" else rng.randint(1, 3)):
            messages.append({"role": "user", "content": f"{rng.randrange(100)}+1"})
            completion = self._until_answered(ask)
            text = completion.choices[0].message.content or ""
            self.calls[completion.id] = None if named_by == "nothing" else name, text
            messages.append({"role": "assistant", "content": text})
            if completion.choices[0].finish_reason == "length":
                break
        return name if named_by == "key" else completion.id

    def _reward(self, reward_id: str, reward: float) -> None:
        body = {"id": reward_id, "reward": reward}
        answer = self._until_answered(lambda _: self._client.post("/rewards", body=body, cast_to=dict[str, object]))
        self.rewards[str(answer["id"])] = reward

    def _until_answered(self, request: Callable[[int], T]) -> T:
        for retries in itertools.count():
            try:
                return request(retries)
            except openai.APIConnectionError:
                if self.abandoned.wait(0.2):
                    break
        raise ConnectionError("The server is gone.")


def kill_under_traffic(project: "Project", kills: int, *overrides: str) -> dict[str, int]:
    """Return counts of what happened, or raise AssertionError if anything was lost or wrongly trained."""
    from tests.project import until

    port, rng = free_port("127.0.0.1"), random.Random(0)
    settings = (*SETTINGS, f"serve.port={port}", *overrides)
    traffic = Traffic(port)
    workers = {command: project.start(command, *settings) for command in ("explore", "train")}

    def wait_for(condition: Callable[[], object]) -> None:
        def is_met() -> object:
            assert all(process.is_alive() for process in workers.values()), project.output()[-3000:]
            return condition()

        until(is_met, timeout=600)

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(traffic.run_client, number) for number in range(CLIENTS)]
        try:
            for kill in range(1, kills + 1):
                if kill % 10:  # Every tenth kill comes while the server is starting.
                    wait_for(functools.partial(traffic.has_calls, len(traffic.calls) + 6))
                time.sleep(rng.uniform(0, 0.5))
                for command in ("explore", "train") if kill % 4 == 0 else ("explore",):
                    workers[command].kill()
                    workers[command].join()
                    workers[command] = project.start(command, *settings)
            wait_for(lambda: len(traffic.rewards) >= 3 * GROUP_SIZE * GROUPS_PER_STEP)
            traffic.stopping.set()
            wait_for(lambda: all(client.done() for client in clients))
        finally:
            traffic.abandoned.set()
            traffic.stopping.set()
    for client in clients:
        client.result()
    waiting = "SELECT DISTINCT group_id FROM experiences WHERE status IN ('ready', 'leased')"
    wait_for(lambda: project.step() and len(project.query(waiting)) < GROUPS_PER_STEP)
    for process in workers.values():
        process.terminate()
    project.finish(*workers.values(), expect=143)
    return {"kills": kills, **check_ledger(project, traffic)}


def check_ledger(project: "Project", traffic: Traffic) -> dict[str, int]:
    stored = project.query(
        "SELECT json_extract(info, '$.completion_id') AS id, episode_id, response, raw_reward, truncate_status, "
        "(SELECT count(*) FROM training_log WHERE experience_id = experiences.id) AS uses FROM experiences "
        "UNION ALL SELECT id, episode_id, response, NULL, NULL, NULL FROM pending_calls"
    )
    assert set(Counter(row["id"] for row in stored).values()) == {1}, "a call is stored twice"
    by_id = {row["id"]: row for row in stored}
    for completion_id, (episode_id, text) in traffic.calls.items():
        assert completion_id in by_id, f"the call {completion_id} is lost"
        row = by_id[completion_id]
        assert row["response"].strip() == text.strip() and episode_id in (None, row["episode_id"]), (row, text)
    rewards = project.query("SELECT id, reward FROM served_episodes WHERE reward IS NOT NULL")
    assert {row["id"]: row["reward"] for row in rewards} == traffic.rewards, "a reward is lost or changed"

    truncated = {row["episode_id"] for row in stored if row["truncate_status"]}
    trained = [row for row in stored if row["uses"]]
    for row in trained:
        assert row["uses"] == 1 and row["id"] in traffic.calls, f"{row} trained twice, or reached no client"
        assert row["episode_id"] in traffic.rewards, f"{row} trained without a reward"
        expected = -1 if row["episode_id"] in truncated else traffic.rewards[row["episode_id"]]
        assert row["raw_reward"] == expected, f"{row} trained with the wrong reward"
    return {
        "acknowledged calls": len(traffic.calls),
        "acknowledged rewards": len(traffic.rewards),
        "calls stored but never answered": len(by_id.keys() - traffic.calls.keys()),
        "trained calls": len(trained),
        "steps": project.step(),
    }


def main() -> None:
    from tests import project, tiny

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    with scratch() as folder, project.Project(folder, tiny.save(folder / "model")) as serving:
        counts = kill_under_traffic(serving, parser.parse_args().kills)
    print_table(("", "count"), [(name, f"{count:,}") for name, count in counts.items()])
    print("Every acknowledged call and reward is stored. Nothing else trained, and nothing trained twice.")


if __name__ == "__main__":
    main()
