"""How many groups a run's steps need, and how old they may be. Both sides reckon with the same plan."""

import math
from dataclasses import dataclass

NO_LIMIT = 2**31  # as `steps`: the run ends when its tasks and its buffer are used up


@dataclass(frozen=True)
class RunLimits:
    steps: int
    groups_per_step: int
    max_staleness: int | None = None
    max_uses: int = 1
    capacity: int | None = None
    where: str | None = None
    epochs: int | None = None  # 0 when there are no tasks
    lockstep: bool = False
    first_version: int = 0  # that may generate: the steps before are a warm-up on written examples
    examples: int = 0  # how many `tasks.epochs` takes from the dataset of an algorithm that generates nothing

    @property
    def new_per_step(self) -> int:
        """The fewest new groups in a batch while more can come. Replay may fill the rest: one place at least."""
        if self.max_uses == 1:
            return self.groups_per_step
        return min(self.groups_per_step - 1, max(1, self.groups_per_step // self.max_uses))

    def steps_for_epochs(self, task_count: int | None) -> int | None:
        """The most steps that `tasks.epochs` can fill. Groups that are dropped make them fewer. None: not known."""
        if not (groups := self.examples or (self.epochs or 0) * (task_count or 0)):
            return None
        # Batches are full until the last group has come, and that one may then be used in max_uses - 1 more steps.
        return self.first_version + math.ceil(groups * self.max_uses / self.groups_per_step) + self.max_uses - 1

    def expected_steps(self, task_count: int | None) -> int | None:
        """The total that progress is shown against."""
        return self.steps_for_epochs(task_count) if self.steps == NO_LIMIT else self.steps

    def oldest_version(self, step: int) -> int:
        """The oldest policy version that may have its first use at `step`."""
        return 0 if self.max_staleness is None else step - 1 - self.max_staleness

    def demand(self, version: int, done: int, replayable: int) -> int | None:
        """How many new groups are needed by the steps that `version` may still serve. None: there is no limit."""
        if version < self.first_version:
            return 0
        if self.max_staleness is None:
            return self.capacity
        steps = min(version + 1 + self.max_staleness, self.steps) - done
        if steps <= 0:
            return 0
        needed = max(self.new_per_step, self.groups_per_step - replayable) + self.new_per_step * (steps - 1)
        return min(needed, self.capacity or needed)

    def tasks_left(self, handed_out: int, task_count: int | None) -> int | None:
        """How many task numbers are still to be handed out. None: no limit is known."""
        if self.epochs is None or (self.epochs and task_count is None):
            return None
        return max(0, self.epochs * (task_count or 0) - handed_out)
