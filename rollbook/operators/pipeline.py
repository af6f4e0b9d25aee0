"""Run the configured operators on groups, and decide which of their records can be trained on."""

import hashlib
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

from rollbook import plugins
from rollbook.buffer.effects import AddedExample, Effects
from rollbook.buffer.filter_result import FilterResult
from rollbook.buffer.metrics import metric_sums
from rollbook.buffer.operator_state import Lookup, StateConflict, StateUpdate, Write
from rollbook.buffer.storages.base import Storage
from rollbook.config import Config
from rollbook.experience import Group, episode_reward
from rollbook.operators.operator import Call, Job, Operator, Stage, Tokenize
from rollbook.operators.state import SharedState
from rollbook.operators.tracking import TrackedGroup, count_changes, failure_reason

T = TypeVar("T")

MAX_GROUPS_AT_ONCE = 128  # unless an operator's `concurrency` and `batch` ask for more


@dataclass(frozen=True)
class Filtered:
    """Everything that the operators made of one group. It must be stored in one transaction."""

    result: FilterResult
    effects: Effects = field(default_factory=Effects)


class Pipeline:
    """Runs operators on groups, between two rules that no operator can override.

    1. Before the operators, an episode that did not finish loses its reward, or gets `truncated_reward` if it was
       truncated. The explorer has done the same to the stored `raw_reward`, which is all that evaluations see. Here it
       is done from the current config, because imported and replayed groups have not passed through that explorer.
    2. After the operators, records that cannot be trained on are dropped: those of unfinished episodes, those that
       lack a reward that the algorithm needs, and those of a group with no trainable tokens.

    With `all_or_nothing`, a group that loses any record is dropped entirely, as a preference pair must be.
    `train_truncated` says whether truncated episodes are exempt from rule 2. By default they are if there is a
    `truncated_reward`.
    """

    def __init__(
        self,
        specs: Sequence[plugins.Spec | Operator],
        truncated_reward: float | None,
        needs_reward: bool,
        timeout: float,
        all_or_nothing: bool = False,
        train_truncated: bool | None = None,
        retries: int = 0,
    ) -> None:
        self.all_or_nothing = all_or_nothing
        self.train_truncated = train_truncated
        self.operators = [spec if isinstance(spec, Operator) else Operator.from_spec(spec) for spec in specs]
        self._truncated_reward = truncated_reward
        self._needs_reward = needs_reward
        self._timeout, self._retries = timeout, retries
        settings = [[operator.identity for operator in self.operators], truncated_reward, needs_reward]
        if train_truncated is not None:
            settings.append(train_truncated)
        self.signature = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        algorithm = plugins.build("algorithm", config.trainer.algorithm)
        implicit = ["rollbook.operators.builtin:rejected_side"] if config.purpose == "sft" else []
        return cls(
            [*implicit, *config.operators],
            truncated_reward=config.explorer.truncated_reward if config.purpose == "rollouts" else None,
            needs_reward=algorithm.needs_reward,
            timeout=config.explorer.timeout,
            all_or_nothing=config.purpose == "preference",
            train_truncated=getattr(algorithm, "train_truncated", None),
            retries=config.explorer.retries,
        )

    def declares(self, keyword: str) -> bool:
        """Return whether any operator takes `task`, `state`, `metrics` or `add_group`."""
        return any(keyword in operator.keywords for operator in self.operators)

    @property
    def has_batches(self) -> bool:
        return any(operator.options.batch for operator in self.operators)

    @property
    def width(self) -> int:
        """How many groups to pass to `filter` at a time. It is 1 unless an operator can work on several at once."""
        widest = max((operator.width for operator in self.operators), default=1)
        return 1 if widest == 1 else max(widest, MAX_GROUPS_AT_ONCE)

    async def filter(
        self,
        jobs: Sequence[Job],
        commit: Callable[[list[Filtered]], Awaitable[T]],
        storage: Storage | None = None,
        tokenize: Tokenize | None = None,
    ) -> T:
        """Filter groups, and return what `commit` returns for the results, which it must store in order and atomically.

        If it raises StateConflict, the calls that the conflict affects are made again. Without a `storage`, the
        operators' state starts empty. Without `tokenize`, operators cannot add groups.
        """
        stages = [Stage(operator, jobs, self._timeout, self._retries, tokenize) for operator in self.operators]
        while True:
            results = await self._run_stages(stages, jobs, storage)
            try:
                return await commit(results)
            except StateConflict:
                continue

    async def preview(self, jobs: Sequence[Job], tokenize: Tokenize | None = None) -> list[Filtered]:
        """Filter groups, starting from an empty state, and store nothing."""
        stages = [Stage(operator, jobs, self._timeout, self._retries, tokenize) for operator in self.operators]
        return await self._run_stages(stages, jobs, None)

    async def apply(self, group: Group) -> FilterResult:
        """Return the filter result of one group, from `preview`."""
        [filtered] = await self.preview([Job(group)])
        return filtered.result

    def drop(self, group: Group, reason: str) -> FilterResult:
        """Return the result for a group that is dropped before any operator sees it."""
        records = group.experiences
        return FilterResult(records, [reason] * len(records), reason, group.priority, {}, self.signature)

    async def _run_stages(self, stages: list[Stage], jobs: Sequence[Job], storage: Storage | None) -> list[Filtered]:
        """Run each operator on all the groups before the next. Operators share no state, so the order is immaterial."""
        progress = [self._start(job.group) for job in jobs]
        occurrences: Counter[str] = Counter()
        for stage in stages:
            name = stage.operator.name
            occurrences[name] += 1  # An operator that is listed twice has two states.
            shared = SharedState(name if occurrences[name] == 1 else f"{name}#{occurrences[name]}", storage)
            calls = await stage.run([entry.group.remaining() for entry in progress], shared)
            for entry, call in zip(progress, calls, strict=True):
                entry.record(name, call)
        filtered = []
        for job, entry in zip(jobs, progress, strict=True):
            state = StateUpdate(job.group.id, job.replaces, entry.reads, entry.writes)
            effects = Effects(state if self.declares("state") else None, entry.added)
            filtered.append(Filtered(self._finish(job.group, entry), effects))
        return filtered

    def _start(self, group: Group) -> "_Progress":
        state = TrackedGroup(group)
        for position, reason in state.unfinished.items():
            reward = self._truncated_reward if reason.endswith("truncated") else None
            state.records[position] = state.records[position].replace(reward=reward)
        metrics = metric_sums([[state.records[position] for position in episode] for episode in state.episodes])
        return _Progress(state, metrics)

    def _finish(self, group: Group, progress: "_Progress") -> FilterResult:
        state = progress.group
        # A dropped group is attributed to the operator that took its last record, or else to the commonest reason.
        group_dropped_by = None if state.remaining() else list(state.dropped_by.values())[-1]

        state.mark_lost_truncations()
        self._drop_untrainable(state)
        remaining = state.remaining().values()
        if not remaining and not group_dropped_by:
            group_dropped_by = Counter(state.dropped_by.values()).most_common(1)[0][0]
        priorities = [record.priority for record in remaining if record.priority is not None]
        return FilterResult(
            records=state.records,
            dropped_by=[state.dropped_by.get(position) for position in range(len(state.records))],
            group_dropped_by=group_dropped_by,
            priority=max(priorities, default=group.priority),
            metric_sums=progress.metric_sums,
            signature=self.signature,
        )

    def _drop_untrainable(self, state: TrackedGroup) -> None:
        train_truncated = self._truncated_reward is not None if self.train_truncated is None else self.train_truncated
        for position, reason in state.unfinished.items():
            if not (train_truncated and reason.endswith("truncated")):
                state.drop([position], reason)
        if self._needs_reward:
            for episode in state.episodes:
                if episode_reward(state.remaining(episode).values()) is None:
                    state.drop(episode, "no_reward")
        if not any(record.action_mask.any() for record in state.remaining().values()):
            for position in state.remaining():
                state.drop([position], state.why_empty(position))
        if self.all_or_nothing:
            empty = [position for position, record in state.remaining().items() if not record.action_mask.any()]
            if reasons := [*state.dropped_by.values(), *map(state.why_empty, empty)]:
                state.dropped_by = dict.fromkeys(range(len(state.records)), reasons[0]) | state.dropped_by


@dataclass
class _Progress:
    """What the operators so far have done to one group."""

    group: TrackedGroup
    metric_sums: Counter[str]
    reads: dict[Lookup, list[str]] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)
    added: list[AddedExample] = field(default_factory=list)

    def record(self, name: str, call: Call) -> None:
        self.group.update(name, call.kept)
        counts = count_changes(call.received, self.group.remaining())
        if call.examples:
            counts["added"] = len(call.examples)
        sums = {**counts, **call.metrics}
        self.metric_sums.update({f"operator/{name}/{key}": value for key, value in sums.items()})
        self.metric_sums.update({f"reports:operator/{name}/{key}": 1 for key in call.metrics})
        self.reads |= call.reads
        self.writes += call.writes
        for records in call.examples:
            is_empty = not any(record.action_mask.any() for record in records)
            reason = failure_reason(records) or ("no_trainable_tokens" if is_empty else None)
            self.added.append(AddedExample(name, records, reason))
