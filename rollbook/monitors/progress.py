"""A snapshot of a run's progress, read from its buffer, and the wording that every display of it shares."""

import datetime
import statistics
from dataclasses import dataclass, field

import sqlalchemy as sa

from rollbook.buffer import schema
from rollbook.buffer.schema import groups, measurements, records
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import evaluations, run_state, workers
from rollbook.coordinator.flow_control import RunLimits
from rollbook.utils.text import escape_control_characters

RECENT_STEPS = 10  # The time left is estimated from these.
LISTED_WORKERS = 4
EXCERPT_CHARACTERS = 300

_FORMATS = {
    "rollout/reward": "reward {:.3f}",
    "train/loss": "loss {:.3f}",
    "rollout/response_tokens": "length {:.0f}",
    "rollout/truncated": "truncated {:.0%}",
    "train/grad_norm": "grad norm {:.3g}",
    "rollout/tokens_per_second": "{:,.0f} tokens/s",
    "time/trained_tokens_per_second": "{:,.0f} tokens/s trained",
}
# Each of these is shown only if the run lacks the metric that it stands in for, as SFT does.
_STANDS_IN_FOR = {"train/loss": "rollout/reward", "time/trained_tokens_per_second": "rollout/tokens_per_second"}


@dataclass(frozen=True)
class LiveWorker:
    id: str
    role: str
    pid: int
    host: str  # as `liveness.this_host` names it
    status: str

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host.split()[0]}"


@dataclass(frozen=True)
class Sample:
    prompt: str
    response: str
    reward: float | None
    is_truncated: bool

    def parts(self) -> list[tuple[str, str]]:
        """Return the labels and the texts to show, each shortened to one line."""
        details = ["no reward" if self.reward is None else f"reward {self.reward:.3g}"]
        details += ["truncated"] if self.is_truncated else []
        return [("Prompt", _excerpt(self.prompt)), (f"Response ({', '.join(details)})", _excerpt(self.response))]


@dataclass(frozen=True)
class Progress:
    """The default value describes a run that has not opened its buffer yet."""

    step: int = 0
    total_steps: int | None = None
    seconds_per_step: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # of the last step
    workers: list[LiveWorker] = field(default_factory=list)
    evaluation: str | None = None  # how far the evaluation that is under way has got
    sample: Sample | None = None

    def steps_text(self) -> str:
        if not self.total_steps:
            return f"{self.step} steps"
        text = f"{self.step} of {self.total_steps} steps"
        if self.seconds_per_step and self.step < self.total_steps:
            seconds_left = round(self.seconds_per_step * (self.total_steps - self.step))
            text += f", {datetime.timedelta(seconds=seconds_left)} left"
        return text

    def metrics_text(self) -> str:
        shown = [name for name in _FORMATS if name in self.metrics and _STANDS_IN_FOR.get(name) not in self.metrics]
        return ", ".join(_FORMATS[name].format(self.metrics[name]) for name in shown)

    def activities(self) -> list[tuple[str, str]]:
        """Return a label and a status for the trainer, the first few explorers and the evaluation."""
        listed = sorted(self.workers, key=lambda worker: worker.role != "trainer")[:LISTED_WORKERS]
        activities = [(worker.role, escape_control_characters(worker.status)) for worker in listed]
        if unlisted := len(self.workers) - len(listed):
            activities.append(("and", f"{unlisted} more explorer(s)"))
        if self.evaluation and sum(worker.role == "explorer" for worker in self.workers) > 1:
            activities.append(("evaluation", self.evaluation))  # An explorer's status counts only its own share.
        return activities


def read_progress(db: Database) -> Progress:
    """Read only the newest rows, so that polling stays cheap on a long run."""
    step = run_state.last_step(db)
    plan, task_count = run_state.get_many(db, run_state.PLAN, run_state.TASK_COUNT)
    total_steps = RunLimits(**plan["plan"]).expected_steps(task_count) if plan else None
    is_recent = measurements.c.step > step - RECENT_STEPS
    rows = db.execute(sa.select(measurements).where(is_recent, measurements.c.name.in_([*_FORMATS, "time/step"]))).all()
    # The lower median ignores a step that also waited for the model to load, or for an evaluation.
    durations = [row.value for row in rows if row.name == "time/step"]
    tasks = evaluations.progress(db)
    return Progress(
        step=step,
        total_steps=total_steps and max(step, total_steps),
        seconds_per_step=statistics.median_low(durations) if durations else None,
        metrics={row.name: row.value for row in rows if row.step == step and row.value is not None},
        workers=live_workers(db),
        evaluation=f"version {tasks.version}: {tasks.with_result}/{tasks.total} tasks" if tasks else None,
        sample=_newest_sample(db),
    )


def live_workers(db: Database) -> list[LiveWorker]:
    rows = filter(workers.is_alive, workers.list_workers(db))
    return [LiveWorker(row.id, row.role, row.pid, row.host, row.doing) for row in rows]


def _newest_sample(db: Database) -> Sample | None:
    """Return the first prompt and the last response of the newest training group's first episode."""
    newest = sa.select(groups.c.seq).where(groups.c.state + 0 < schema.EVAL).order_by(groups.c.seq.desc()).limit(1)
    rows = db.execute(sa.select(records).where(records.c.group_seq == newest.scalar_subquery()).order_by("id")).all()
    turns = [row for row in rows if row.episode_id == rows[0].episode_id]
    if not turns or not (turns[0].prompt or turns[-1].response):
        return None
    rewards = [turn.raw_reward for turn in turns if turn.raw_reward is not None]
    is_truncated = bool(turns[-1].truncate_status)
    return Sample(turns[0].prompt or "", turns[-1].response or "", rewards[-1] if rewards else None, is_truncated)


def _excerpt(text: str) -> str:
    """Keep the start and the end, since a response's answer comes last."""
    text, half = " ".join(text.split()), EXCERPT_CHARACTERS // 2
    return escape_control_characters(text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}")
