import numpy as np
from pettingzoo import AECEnv


class Nim(AECEnv):
    """Two players take one, two or three stones in turn. Whoever takes the last one wins."""

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = ["first", "second"], "first"
        self.stones = int(np.random.default_rng(seed).integers(5, 16))
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return {"observation": np.arange(16) == self.stones, "action_mask": np.arange(1, 4) <= self.stones}

    def step(self, action):
        mover = self.agent_selection
        self.agent_selection = "second" if mover == "first" else "first"
        self.stones -= action + 1
        if self.stones == 0:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
