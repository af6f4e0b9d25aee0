"""The `pettingzoo` workflow: self-play on a turn-based PettingZoo game with discrete actions and action masks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import Field

from rollbook import plugins
from rollbook.explorer.workflows.environment import EnvSpec
from rollbook.explorer.workflows.self_play import SelfPlay, TurnBasedGame
from rollbook.utils.rounding import at_least


class PettingZoo(SelfPlay):
    """A seat's reward is the sum of what the environment gives it. It wins if that is above every other seat's."""

    env: EnvSpec
    eval_opponents: list[Literal["random"]] = Field(["random"], min_length=1)

    def new_game(self, seed: int) -> TurnBasedGame:
        factory, options = plugins.check("env", self.env)
        return _PettingZooGame(factory(**options), seed)


class _PettingZooGame(TurnBasedGame[str]):
    def __init__(self, env: Any, seed: int) -> None:
        env.reset(seed=seed % 2**32)
        self._env = env
        self.seats = list(env.agents)
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._moves: defaultdict[str, list[int]] = defaultdict(list)

    def turn(self) -> tuple[str, np.ndarray, np.ndarray] | None:
        env = self._env
        while env.agents and not all(env.terminations[agent] or env.truncations[agent] for agent in env.agents):
            observation, _, terminated, truncated, info = env.last()
            if terminated or truncated:
                env.step(None)  # This seat is out, and the others play on.
                continue
            fields = {**info, **(observation if isinstance(observation, Mapping) else {"observation": observation})}
            if "action_mask" not in fields or "observation" not in fields:
                raise ValueError("an observation needs `observation`, and an `action_mask` in it or in the seat's info")
            return env.agent_selection, np.array(fields["observation"]), np.array(fields["action_mask"], np.bool_)
        return None

    def play(self, action: int) -> dict[str, float]:
        self._moves[self._env.agent_selection].append(action)
        self._env.step(action)
        self.timed_out = any(self._env.truncations.values()) and not any(self._env.terminations.values())
        for seat, reward in self._env.rewards.items():
            self._totals[seat] += float(reward)
        return {}

    def outcome(self, seat: str) -> float:
        return self._totals[seat]

    def won(self, seat: str) -> bool:
        best_of_others = max((self._totals[other] for other in self.seats if other != seat), default=0)
        return not at_least(best_of_others, self._totals[seat])

    def log(self, seat: str) -> str:
        return f"{seat} played {', '.join(map(str, self._moves[seat])) or 'nothing'}"

    def close(self) -> None:
        self._env.close()
