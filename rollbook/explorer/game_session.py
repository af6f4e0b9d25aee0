"""`Table` and `Seat`, through which a workflow asks a game policy for moves. Each seat produces one record."""

import asyncio
import random
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rollbook.experience import Experience, require_finite
from rollbook.explorer.episode import Episode, RewardComponents, to_components
from rollbook.explorer.session import EpisodeSession, SamplingConfig

if TYPE_CHECKING:
    from rollbook.engines.game import GameEngine


class Table(EpisodeSession):
    """One game of a task. Each seat at which the policy plays is an episode."""

    def __init__(
        self, engine: "GameEngine", sampling: SamplingConfig, task_id: str, group_id: str, member: int
    ) -> None:
        super().__init__(sampling, task_id, group_id, member)
        self._engine = engine
        self._seats: dict[str, Seat] = {}

    def seat(self, name: object) -> "Seat":
        """Return the seat with this name. The first call with a name creates the seat."""
        if str(name) not in self._seats:
            self._seats[str(name)] = Seat(self, str(name))
        return self._seats[str(name)]

    def _episodes(self) -> list[Episode]:
        return [seat._episode() for seat in self._seats.values()]

    def _apply_result(self, episodes: list[Episode], result: object) -> None:
        if result is not None or not episodes or not all(episode.scores for episode in episodes):
            raise RuntimeError("a game's workflow must call `finish` on each of its seats, and return nothing")


class _Ending(NamedTuple):
    reward: RewardComponents | None
    response: str
    stop_reason: str | None
    info: Mapping[str, Any]


class Seat:
    """One player whose moves the policy chooses."""

    def __init__(self, table: Table, name: str) -> None:
        self._table, self._name = table, name
        self._rng = random.Random(table._seed(name))
        # A decision holds the observation, the legal actions, the action, its logprob and the weight version.
        self._decisions: list[tuple[np.ndarray, np.ndarray, int, float, int]] = []
        self._rewards = [0.0]  # the step reward before the first decision, and then the one after each decision
        self._ending = _Ending(None, "", None, {})

    async def decide(self, observation: np.ndarray, legal: np.ndarray) -> int:
        """Return the policy's action, which is an index at which `legal` is true."""
        table = self._table
        observation, legal = np.array(observation), np.array(legal, np.bool_)  # The game may change its own arrays.
        if observation.dtype.kind not in "biuf" or not np.isfinite(observation).all():
            raise ValueError("an observation must be an array of finite numbers")
        request = observation, legal, self._rng.random(), table._sampling.temperature
        try:
            if asyncio.get_running_loop() is table._engine_loop:
                action, logprob, version = await table._engine.decide(*request)
            else:
                action, logprob, version = await table._call_on_engine_loop(table._engine.decide, *request)
        except Exception as error:
            raise table._engine_failed(error) from error.__cause__
        self._decisions.append((observation, legal, action, logprob, version))
        self._rewards.append(0.0)
        return int(action)

    def reward_step(self, reward: float) -> None:
        """Give this seat's last decision a step reward."""
        self._rewards[-1] += require_finite("a step's reward", reward)

    def finish(
        self, reward: Any, response: str = "", stop_reason: str = "game_over", info: Mapping[str, Any] | None = None
    ) -> None:
        """End this seat's episode. `reward` is a number or a dictionary of them, and the step rewards are added."""
        self._ending = _Ending(to_components(reward), response, stop_reason, info or {})

    def _episode(self) -> Episode:
        table, ending = self._table, self._ending
        initial_reward, *rewards = self._rewards
        observations, legal, actions, logprobs, versions = zip(*self._decisions, strict=True) if rewards else [()] * 5
        episode_id = f"{table.episode_id}/{self._name}"
        record = Experience(
            tokens=np.array(actions, np.int32),
            action_mask=np.ones(len(actions), np.bool_),
            logprobs=np.array(logprobs, np.float32),
            token_versions=np.array(versions, np.int32),
            step_rewards=np.array(rewards, np.float32),
            finish_reason="stop",
            stop_reason=ending.stop_reason,
            policy_version=min(versions, default=table._engine.version),
            temperature=table._sampling.temperature,
            prompt=f"seat {self._name}",
            response=ending.response,
            task_id=table._task_id,
            episode_id=episode_id,
            inputs={"observations": np.array(observations), "legal": np.array(legal)} if rewards else {},
            info={**table.info, **ending.info, "step_reward": initial_reward + sum(rewards)},
        )
        return Episode(episode_id, [record], scores={} if ending.reward is None else {"workflow": (1.0, ending.reward)})
