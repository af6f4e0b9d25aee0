"""The object through which a workflow lets a game policy move. It makes one record for each seat."""

import asyncio
import random
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rollbook.experience import Experience, require_finite
from rollbook.explorer.episode import Episode, to_components
from rollbook.explorer.session import EpisodeSession, SamplingConfig

if TYPE_CHECKING:
    from rollbook.engines.game import GameEngine


class Table(EpisodeSession):
    """One attempt at a game's task. Each seat is an episode."""

    def __init__(self, engine: "GameEngine", settings: SamplingConfig, task_id: str, episode_id: str) -> None:
        super().__init__(settings, task_id, episode_id)
        self._engine = engine
        self._seats: dict[str, Seat] = {}

    def seat(self, name: object) -> "Seat":
        if str(name) not in self._seats:
            self._seats[str(name)] = Seat(self, str(name))
        return self._seats[str(name)]

    def _episodes(self) -> list[Episode]:
        return [seat._episode() for seat in self._seats.values()]

    def _conclude(self, episodes: list[Episode], result: Any) -> None:
        if result is not None or not episodes or not all(episode.scores for episode in episodes):
            raise RuntimeError("a game's workflow must call `finish` on each of its seats, and return nothing")


class Seat:
    def __init__(self, table: Table, name: str) -> None:
        self._table, self._name, self._rng = table, name, random.Random(table._seed(name))
        self._decisions: list[tuple[Any, ...]] = []  # observation, legal moves, action, logprob, version
        self._rewards = [0.0]  # before the first decision, and after each
        self._ending: tuple[Any, str, str, Mapping[str, Any]] | None = None

    async def decide(self, observation: np.ndarray, legal: np.ndarray) -> int:
        """The policy's action, which is one of those where `legal` is true."""
        table = self._table
        observation, legal = np.array(observation), np.array(legal, np.bool_)  # the game may go on to change its own
        if observation.dtype.kind not in "biuf" or not np.isfinite(observation).all():
            raise ValueError("an observation must be an array of finite numbers")
        question = observation, legal, self._rng.random(), table._settings.temperature
        direct = asyncio.get_running_loop() is table._loop
        try:
            decision = await (
                table._engine.decide(*question) if direct else table._take_turn(table._engine.decide, *question)
            )
        except Exception as error:
            raise table._engine_failed(error) from error.__cause__
        self._decisions.append((observation, legal, *decision))
        self._rewards.append(0.0)
        return int(decision[0])

    def reward_step(self, reward: float) -> None:
        """Reward this seat's last decision."""
        self._rewards[-1] += require_finite("a step's reward", reward)

    def finish(
        self, reward: Any, response: str = "", stop_reason: str = "game_over", info: Mapping[str, Any] | None = None
    ) -> None:
        """`reward` is a number or named parts, to which the step rewards are added."""
        self._ending = to_components(reward), response, stop_reason, info or {}

    def _episode(self) -> Episode:
        table, (early, *rewards) = self._table, self._rewards
        parts, response, stop_reason, info = self._ending or (None, "", None, {})
        observations, legal, actions, logprobs, versions = zip(*self._decisions, strict=True) if rewards else [()] * 5
        record = Experience(
            tokens=np.array(actions, np.int32),
            action_mask=np.ones(len(actions), np.bool_),
            logprobs=np.array(logprobs, np.float32),
            token_versions=np.array(versions, np.int32),
            step_rewards=np.array(rewards, np.float32),
            finish_reason="stop",
            stop_reason=stop_reason,
            policy_version=min(versions, default=table._engine.version),
            temperature=table._settings.temperature,
            prompt=f"seat {self._name}",
            response=response,
            task_id=table._task_id,
            episode_id=f"{table.episode_id}/{self._name}",
            inputs={"observations": np.array(observations), "legal": np.array(legal)} if rewards else {},
            info={**table.info, **info, "step_reward": early + sum(rewards)},
        )
        return Episode(str(record.episode_id), [record], scores={} if parts is None else {"workflow": (1.0, parts)})
