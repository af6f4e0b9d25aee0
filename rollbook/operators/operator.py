"""Call one operator: supply the keywords that it declares, retry it, and run it on several groups at once."""

import asyncio
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from rollbook import plugins
from rollbook.buffer.operator_state import Lookup, Write
from rollbook.config.resume import canonical_spec
from rollbook.errors import ConfigError, RollbookError, describe_failure
from rollbook.experience import DatasetTask, Experience, Group, Task, as_json, require_finite
from rollbook.operators import step_rewards
from rollbook.operators.state import SharedState, State
from rollbook.operators.step_rewards import RecordsByPosition
from rollbook.operators.tracking import validate
from rollbook.utils.concurrency import call_user_code, in_thread, with_retries

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

_BUILT_IN_METRICS = ("dropped", "masked", "changed", "added")


class OperatorError(RollbookError):
    """An operator raised an exception, or returned something that it may not."""


class Tokenize(Protocol):
    """Turns a written conversation into the records of one episode."""

    def __call__(self, messages: Messages, tools: Tools, /) -> list[Experience]: ...


@dataclass(frozen=True)
class Job:
    """A group to filter, with its task if that is known."""

    group: Group
    task: Task | None = None

    @property
    def replaces(self) -> list[str]:
        """The groups whose writes to the state this one replaces: itself, and the group that it repeats.

        A stale group is repeated under its id with `~attempt`, and a dataset's example as `task:epoch` in every epoch.
        """
        group_id, first = self.group.id, self.group.experiences[0]
        if rerun := re.fullmatch(r"(.+)~([0-9]+)", group_id):
            attempt = int(rerun[2])
            return [group_id, f"{rerun[1]}~{attempt - 1}" if attempt > 1 else rerun[1]]
        task_id, _, epoch = group_id.rpartition(":")
        if first.policy_version is None and task_id == first.task_id and epoch.isdecimal():
            return [group_id, f"{task_id}:{int(epoch) - 1}"]
        return [group_id]


def task_from_record(record: Experience) -> Task:
    """Return what a record says about its task. The name of the dataset is part of the task's id."""
    task_id = record.task_id or ""
    return DatasetTask(id=task_id, source=task_id.partition(":")[0], prompt=record.prompt)


class Operator:
    """A user's function or object, with what Rollbook needs to know to call it."""

    def __init__(
        self, name: str, function: Callable[..., object], options: plugins.CallOptions, identity: object = None
    ) -> None:
        self.name, self.function, self.options = name, function, options
        self.identity = identity or name  # Waiting groups are filtered again when this changes.
        bound = function if isinstance(function, functools.partial) else functools.partial(function)
        self.rescales_rewards: bool = getattr(bound.func, "rescales_rewards", True)
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self.keywords = [
            parameter.name
            for parameter in parameters
            if _is_supplied(parameter) and parameter.name not in bound.keywords
        ]

    @classmethod
    def from_spec(cls, spec: plugins.Spec) -> Self:
        name, all_options = plugins.split("operator", spec)
        target, _ = plugins.check("operator", spec)
        call_options, options = plugins.split_call_options(target, all_options)
        if call_options.batch:  # It can change the results, unlike the other call options.
            options["batch"] = call_options.batch
        identity = canonical_spec("operator", {"name": name, **options})
        label, function = plugins.label("operator", spec), plugins.build("operator", spec)
        if not callable(function):
            raise ConfigError(f"The operator {label} cannot be called. Give its class a __call__ method.")
        return cls(label, function, call_options, identity)

    @property
    def width(self) -> int:
        """How many groups the operator can work on at once."""
        return self.options.concurrency * (self.options.batch or 1)


def _is_supplied(parameter: inspect.Parameter) -> bool:
    """Tell a keyword that Rollbook supplies from an option of that name, such as `task: str | None = None`."""
    if parameter.name not in plugins.SUPPLIED["operator"]:
        return False
    if parameter.default is not None:
        return parameter.default is parameter.empty
    types = set(re.findall(r"\w+", str(parameter.annotation))) - {"class", "typing", "Optional", "None", "list"}
    return not types or not types <= {"str", "int", "float", "bool"}


@dataclass
class Call:
    """One group's share of one call to an operator: what the operator received, and everything that it did."""

    received: RecordsByPosition
    state: State
    kept: RecordsByPosition = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    conversations: list[tuple[Messages, Tools, float | None, dict[str, Any]]] = field(default_factory=list)
    examples: list[list[Experience]] = field(default_factory=list)  # the conversations, tokenized
    reads: Mapping[Lookup, list[str]] = field(default_factory=dict)
    writes: Sequence[Write] = ()

    def add_group(
        self, messages: Messages, *, tools: Tools = (), reward: float | None = None, info: Mapping[str, Any] = {}
    ) -> None:
        """Add a group of one written conversation, whose assistant turns are trained with the SFT loss."""
        if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
            raise TypeError(f"add_group takes a list of messages, not {messages!r:.80}")
        self.conversations.append(([dict(message) for message in messages], list(tools), reward, as_json("info", info)))


class Stage:
    """Runs one operator on a list of groups, with the result that it would give on one group after another.

    Calls that run at once do not see each other's state. Their results are accepted in order, and a group is run again
    if what it read has changed by then. A second `run` likewise repeats only the calls that are out of date.
    """

    def __init__(
        self, operator: Operator, jobs: Sequence[Job], timeout: float, retries: int, tokenize: Tokenize | None
    ) -> None:
        self.operator, self._jobs, self._timeout, self._tokenize = operator, jobs, timeout, tokenize
        self._retries = retries if operator.options.retries is None else operator.options.retries
        self._calls: dict[int, Call] = {}  # by the index of the job

    async def run(self, inputs: Sequence[RecordsByPosition], shared: SharedState) -> list[Call]:
        """Take each group's remaining records, and return the operator's call for each group."""
        self._calls = {index: call for index, call in self._calls.items() if call.received == inputs[index]}
        for index, records in enumerate(inputs):
            if not records:  # An operator never sees a group that has been dropped.
                self._calls[index] = Call(records, self._new_state(index, shared))
        if self.operator.width > 1:
            await self._call_at_once(inputs, shared)
        for index in range(len(inputs)):
            if index not in self._calls or not shared.is_current(self._calls[index].state):
                await self._call([index], inputs, shared)
            call = self._calls[index]
            call.reads, call.writes = shared.accept(call.state)
        return [self._calls[index] for index in range(len(inputs))]

    async def _call_at_once(self, inputs: Sequence[RecordsByPosition], shared: SharedState) -> None:
        indices = [index for index in range(len(inputs)) if index not in self._calls]
        size = self.operator.options.batch or 1
        batches = (indices[start : start + size] for start in range(0, len(indices), size))

        async def work() -> None:
            for batch in batches:
                await self._call(batch, inputs, shared)

        workers = [asyncio.create_task(work()) for _ in range(min(self.operator.options.concurrency, len(indices)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    async def _call(self, indices: list[int], inputs: Sequence[RecordsByPosition], shared: SharedState) -> None:
        """Make one call for these groups, with retries, and check its results."""
        try:
            outcome = await with_retries(lambda: self._attempt(indices, inputs, shared), self._retries)
            if isinstance(outcome, Exception):
                raise outcome
            calls, returned = outcome
            per_group = _as_list_per_group(returned, len(calls)) if self.operator.options.batch else [returned]
            for index, call, records in zip(indices, calls, per_group, strict=True):
                await self._complete(call, records, self._jobs[index].group)
                self._calls[index] = call
        except Exception as error:
            others = f" and {len(indices) - 1} more" if len(indices) > 1 else ""
            raise OperatorError(
                f"The operator {self.operator.name} failed on group {self._jobs[indices[0]].group.id}{others}: "
                f"{describe_failure(error)}. The group is stored. Fix the operator and run the same command again."
            ) from error

    async def _attempt(
        self, indices: list[int], inputs: Sequence[RecordsByPosition], shared: SharedState
    ) -> tuple[list[Call], object]:
        """Call the operator on copies, so that a failed attempt leaves nothing behind."""
        calls: list[Call] = []
        for index in indices:
            calls.append(Call(inputs[index], self._new_state(index, shared, [call.state for call in calls])))
        jobs = [self._jobs[index] for index in indices]
        supplied: dict[str, Sequence[object]] = {
            "task": [job.task or task_from_record(job.group.experiences[0]) for job in jobs],
            "state": [call.state for call in calls],
            "metrics": [call.metrics for call in calls],
            "add_group": [call.add_group for call in calls],
        }
        is_batch = self.operator.options.batch is not None
        keywords = {name: supplied[name] if is_batch else supplied[name][0] for name in self.operator.keywords}
        copies = [[record.replace() for record in call.received.values()] for call in calls]
        function = functools.partial(self.operator.function, **keywords)
        returned = await call_user_code(function, copies if is_batch else copies[0], timeout=self._timeout)
        returned = await self._exhaust(returned)
        if is_batch and isinstance(returned, list):
            returned = [await self._exhaust(records) for records in returned]
        return calls, returned

    async def _exhaust(self, returned: object) -> object:
        """Run a generator as a part of its call, so that it is retried, timed and kept off the event loop."""
        if isinstance(returned, Iterator):
            return await call_user_code(list, returned, timeout=self._timeout)
        return returned

    def _new_state(self, index: int, shared: SharedState, earlier: Sequence[State] = ()) -> State:
        job = self._jobs[index]
        return State(shared, job.group.id, job.replaces, earlier)

    async def _complete(self, call: Call, returned: object, group: Group) -> None:
        """Check what the operator returned and reported for one group, and tokenize the conversations that it added."""
        call.kept = validate(returned, call.received, group)
        if self.operator.rescales_rewards:
            call.kept = step_rewards.follow_rescaling(call.received, call.kept)
        for name, value in call.metrics.items():
            if not isinstance(name, str) or not name.isprintable() or name in ("", *_BUILT_IN_METRICS):
                raise ValueError(
                    f"a metric's name must be text other than {', '.join(_BUILT_IN_METRICS)}: {name!r:.80}"
                )
            call.metrics[name] = require_finite(f"the metric {name}", value)
        for messages, tools, reward, info in call.conversations:
            if self._tokenize is None:
                raise ConfigError("add_group needs a run whose model.policy is a language model")
            records = await in_thread(functools.partial(self._tokenize, messages, tools))
            task_id = group.experiences[0].task_id
            call.examples.append(
                [record.replace(task_id=task_id, reward=reward, info=record.info | info) for record in records]
            )


def _as_list_per_group(returned: object, count: int) -> list[object]:
    results = list(returned) if isinstance(returned, Iterable) else None
    if results is None or len(results) != count:
        raise TypeError(f"with `batch`, it must return a list of records for each of its {count} group(s)")
    return results
