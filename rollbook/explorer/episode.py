"""An episode after its last turn: its records, and its scores so far or the error that ended it."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rollbook.coordinator.rollout_scheduler import EpisodeFailure
from rollbook.errors import describe_failure, hide_passwords
from rollbook.experience import Experience, require_finite
from rollbook.policy import thinking
from rollbook.policy.messages import Message, text_of
from rollbook.utils.concurrency import PermanentFailure

FINAL_RESPONSE = "final_response"  # In the last record's `info`, it is what rewards see in place of its response.
RewardComponents = dict[str | None, float | None]  # A reward that is a plain number has one component, named None.


@dataclass
class Episode:
    """`scores` maps the name of each reward that has run, or "workflow", to its weight and its components."""

    id: str
    records: list[Experience] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, tuple[float, RewardComponents]] = field(default_factory=dict)
    error: Exception | None = None
    error_stage: Literal["workflow", "reward"] = "workflow"

    def __post_init__(self) -> None:
        final = self.records[-1].info.get(FINAL_RESPONSE) if self.records and self.messages else None
        if final is not None and thinking.split_reasoning(text_of(self.messages[-1], {}))[1] != final:
            self.messages = [*self.messages, {"role": "assistant", "content": final}]

    @property
    def finished(self) -> bool:
        return self.error is None and all(record.finish_reason == "stop" for record in self.records)

    @property
    def needs_scoring(self) -> bool:
        return self.finished and "workflow" not in self.scores

    @property
    def response(self) -> str:
        """The last response as rewards see it: after its prefill, or after `<think>` if the prompt left that open."""
        last = self.records[-1]
        if FINAL_RESPONSE in last.info:
            return str(last.info[FINAL_RESPONSE])
        response: str = last.info.get("prefill", "") + last.response
        lacks_marker = last.info.get("unclosed_thinking") and not thinking.is_unclosed(response)
        return f"<think>\n{response}" if lacks_marker else response

    @property
    def reasoning(self) -> str:
        return self._split_response()[0]

    @property
    def content(self) -> str:
        return self._split_response()[1]

    def final_records(self, truncated_reward: float | None) -> list[Experience]:
        """Return the records as they are stored, each with the episode's reward and `info`.

        A truncated episode gets `truncated_reward`, without its step rewards. `operators.pipeline.Pipeline` decides
        separately whether it is trained on.
        """
        records, info, reward = self.records.copy(), self.info.copy(), None
        if self.error is not None:
            info["error"] = describe_failure(self.error)
            if records and self.error_stage == "workflow" and records[-1].finish_reason != "abort":
                records[-1] = records[-1].replace(finish_reason="error", stop_reason=type(self.error).__name__)
        elif self.finished:
            reward, components = self._total_reward()
            if components:
                info["rewards"] = components
        elif any(record.truncate_status for record in records):
            reward = truncated_reward
        return [record.replace(reward=reward, info=record.info | info) for record in records]

    def failure(self, group_id: str, task_id: str, max_attempts: int) -> EpisodeFailure:
        """Return this failed episode's row for the `failures` view."""
        error = self.error
        assert error is not None
        trace = hide_passwords("".join(traceback.format_exception(error)))
        attempts = 1 if isinstance(error, PermanentFailure) else max_attempts
        return EpisodeFailure(self.id, group_id, task_id, self.error_stage, attempts, describe_failure(error), trace)

    def _split_response(self) -> tuple[str, str]:
        info = self.records[-1].info
        marker = "" if FINAL_RESPONSE in info else info.get("thinking_marker", "")
        return thinking.split_reasoning(marker + self.response)

    def _total_reward(self) -> tuple[float | None, dict[str, float | None]]:
        """Return the weighted sum of the scores, and the unweighted components unless the reward is a plain number."""
        weighted: dict[str, tuple[float, float | None]] = {}
        for reward_name, (weight, components) in sorted(self.scores.items()):
            prefix = f"{reward_name}/" if len(self.scores) > 1 else ""
            for name, value in components.items():
                weighted[reward_name if name is None else prefix + name] = weight, value
        terms = [weight * value for weight, value in weighted.values() if value is not None]
        step_rewards = [record.info["step_reward"] for record in self.records if record.step_rewards is not None]
        if step_rewards:
            if terms or not weighted:  # Step rewards do not stand in for a reward that returned None.
                terms += step_rewards
            weighted["steps"] = 1.0, sum(step_rewards)
        total = sum(terms) if terms else None
        is_plain = all(weight == 1 and components.keys() <= {None} for weight, components in self.scores.values())
        if is_plain and len(weighted) <= 1:
            return total, {}
        return total, {name: value for name, (_, value) in weighted.items()}


def to_components(result: object) -> RewardComponents:
    """Validate what a reward or a workflow returned: a number, None, or a dictionary of those."""
    named = {str(name): value for name, value in result.items()} if isinstance(result, Mapping) else {None: result}
    return {
        name: None if value is None else require_finite(f"the reward's part {name}" if name else "the reward", value)
        for name, value in named.items()
    }
