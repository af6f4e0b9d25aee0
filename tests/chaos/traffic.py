"""Clients that hold conversations with a server, retry until they are answered, and send their rewards out of order."""

import itertools
import random
import threading
from collections.abc import Callable
from typing import TypeVar

import openai

T = TypeVar("T")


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
