"""An episode between its last turn and its records' final form: its scores so far, or what went wrong."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollbook import errors
from rollbook.coordinator.rollout_scheduler import EpisodeFailure
from rollbook.errors import hide_passwords
from rollbook.experience import Experience, require_finite
from rollbook.policy.tokenizer import Message
from rollbook.utils.concurrency import PermanentFailure

RewardComponents = dict[str | None, float | None]  # a plain number has the name None


@dataclass
class Episode:
    id: str
    records: list[Experience] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, tuple[float, RewardComponents]] = field(default_factory=dict)  # by who gave them, with the weight
    error: tuple[str, Exception] | None = None  # with the stage

    @property
    def finished(self) -> bool:
        return not self.error and self.records[-1].finish_reason == "stop"

    @property
    def needs_scoring(self) -> bool:
        return self.finished and "workflow" not in self.scores

    @property
    def truncated(self) -> bool:
        return not self.error and self.records[-1].truncate_status is not None

    @property
    def response(self) -> str:
        """The last response as rewards see it. If it never left thinking that the prompt opened, it gets that tag."""
        last = self.records[-1]
        return f"<think>\n{last.response}" if last.info.get("unclosed_thinking") else last.response

    def final_records(self, truncated_reward: float | None) -> list[Experience]:
        records, info, reward = self.records.copy(), self.info.copy(), None
        if self.error:
            stage, error = self.error
            info["error"] = errors.describe_failure(error)
            if records and stage == "workflow" and records[-1].finish_reason != "abort":
                records[-1] = records[-1].replace(finish_reason="error", stop_reason=type(error).__name__)
        elif not self.finished:
            reward = truncated_reward if self.truncated else None  # Step rewards are not added to it.
        else:
            reward, parts = self._total()
            info |= {"rewards": parts} if parts else {}
        return [record.replace(reward=reward, info=record.info | info) for record in records]

    def failure(self, group_id: str, task_id: str, attempts: int) -> EpisodeFailure | None:
        if not self.error:
            return None
        stage, error = self.error
        trace = hide_passwords("".join(traceback.format_exception(error)))
        attempts = 1 if isinstance(error, PermanentFailure) else attempts
        return EpisodeFailure(self.id, group_id, task_id, stage, attempts, errors.describe_failure(error), trace)

    def _total(self) -> tuple[float | None, dict[str, float | None]]:
        """The reward, and its unweighted parts by name unless it is one plain number."""
        weighted = {}
        for giver, (weight, parts) in sorted(self.scores.items()):
            for name, value in parts.items():
                weighted[giver if name is None else f"{giver}/{name}" if len(self.scores) > 1 else name] = weight, value
        terms = [weight * value for weight, value in weighted.values() if value is not None]
        named = any(weight != 1 or parts.keys() - {None} for weight, parts in self.scores.values())
        if steps := [record.info["step_reward"] for record in self.records if record.step_rewards is not None]:
            terms += steps if terms or not weighted else []  # they do not make up for a judge that declined
            weighted["steps"] = 1.0, sum(steps)
        shown = {name: value for name, (_, value) in weighted.items()} if named or len(weighted) > 1 else {}
        return sum(terms) if terms else None, shown


def to_components(result: Any) -> RewardComponents:
    """From what a reward or a workflow returned: a number, None, or named parts."""
    named = {str(name): part for name, part in result.items()} if isinstance(result, Mapping) else {None: result}
    return {
        name: None if part is None else require_finite(f"the reward's part {name}" if name else "the reward", part)
        for name, part in named.items()
    }
