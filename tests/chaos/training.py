"""Kill the workers of a training run again and again. In lockstep, it must end exactly as an unbroken run does."""

import collections
import functools
import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.chaos import checks
from tests.chaos.workers import Workers
from tests.project import PLUGINS, Project

COMPONENTS = Path(__file__).with_name("plugins.py")
MODES = {"lockstep": (1, 0), "lockstep in pairs": (2, 1), "asynchronous": (1, 2)}  # interval, max_staleness
PARTIAL_FILES = {"save": "checkpoints/.*.partial", "sync": "weights/.*.partial"}  # These exist during those moments.
DROP_SOME = f"{PLUGINS}:drop_every_third_task"


@dataclass(frozen=True)
class Scenario:
    operators: list
    sampler: dict | None = None
    checks: tuple = ()
    marks: tuple = ()  # the moments that its components announce


SCENARIOS = {
    "plain": Scenario([DROP_SOME]),
    "curriculum": Scenario(
        [DROP_SOME],
        sampler={"name": f"{COMPONENTS}:MarkedCurriculum", "by": "level", "pass_reward": 0},
        checks=(checks.check_draws,),
        marks=("draw",),
    ),
    "stateful operators": Scenario(
        [{"name": f"{COMPONENTS}:count_groups", "concurrency": 4}, DROP_SOME, f"{COMPONENTS}:subtract_running_mean"],
        checks=(checks.check_counted_once,),
        marks=("operator",),
    ),
    "added groups": Scenario(
        [{"name": f"{COMPONENTS}:count_batches_of_groups", "batch": 3}, f"{COMPONENTS}:add_answers"],
        checks=(checks.check_counted_once, checks.check_added_once),
        marks=("operator",),
    ),
}


@dataclass(frozen=True)
class Run:
    scenario: str
    mode: str
    steps: int = 24
    seed: int = 0

    def prepare(self, project):
        """Write the tasks, few enough that each is visited several times, and return the run's settings."""
        project.write_tasks([{"level": row % 3} for row in range(20)])
        scenario, (interval, max_staleness) = SCENARIOS[self.scenario], MODES[self.mode]
        return [
            *(f"seed={self.seed}", f"trainer.steps={self.steps}", "trainer.warmup_steps=5", "evaluation.every=8"),
            *("trainer.algorithm={name: grpo, kl_coef: 0.02}", "trainer.keep_checkpoints=1"),
            *(f"sync.interval={interval}", f"sync.max_staleness={max_staleness}"),
            *(f"operators={json.dumps(scenario.operators)}", f"tasks.sampler={json.dumps(scenario.sampler)}"),
        ]


def outcome_of(project):
    """Return what must be the same whenever a lockstep run is repeated, on any storage, and then its weights."""
    results = {
        "training log": project.history(),
        "evaluations": project.metric("eval/reward"),
        "visits": project.query("SELECT number, task_id, policy_version, rewards FROM task_draws ORDER BY number"),
        "state": project.query("SELECT operator, key, value, group_id FROM operator_state ORDER BY operator, id"),
    }
    return results, project.weights()


class UnbrokenRuns:
    """Trains each run once without kills, for all the killed runs that are compared with it."""

    def __init__(self, folder, model):
        self._folder, self._model, self._outcomes = folder, model, {}

    def outcome(self, run):
        if run not in self._outcomes:
            with Project(Path(tempfile.mkdtemp(prefix="unbroken-", dir=self._folder)), self._model) as project:
                project.run(*run.prepare(project))
                self._outcomes[run] = outcome_of(project)
        return self._outcomes[run]


def wait_for_moment(project, workers, moment, rng):
    """Wait for a moment at which to kill, and return the kind of moment that was really reached."""
    step = workers.reported_step() + rng.choice([0, 1, 1])  # With 0, the kill may hit start-up or a redo.
    workers.wait_for_progress(lambda: workers.reported_step() >= step)
    if moment == "any time":
        time.sleep(rng.uniform(0, 0.4))
        return moment
    if moment in PARTIAL_FILES:
        is_reached = workers.wait_for(lambda: any(project.run_dir.glob(PARTIAL_FILES[moment])), 2, interval=0.0005)
    else:
        (workers.marks / moment).unlink(missing_ok=True)
        is_reached = workers.wait_for((workers.marks / moment).exists, 2, interval=0.0005)
        time.sleep(rng.uniform(0, 0.01))  # The kill may come before, during or after the commit of the result.
    return moment if is_reached else "any time"


def check(project, run, ledger, reported_step):
    assert project.step() >= reported_step, f"Step {reported_step} was reported, and is lost."
    project.check_accounts(MODES[run.mode][1])
    for check_one in (ledger.check, *SCENARIOS[run.scenario].checks):
        check_one(project)


def survive(folder, model, url, run, rng, max_kills, unbroken_runs):
    """Complete one run with up to `max_kills` kills. Return their counts by victim and moment."""
    kills, ledger = collections.Counter(), checks.Ledger()
    moments = ["any time", *PARTIAL_FILES, *SCENARIOS[run.scenario].marks]
    with Project(folder / "killed", model) as project:
        workers = Workers(project, [*run.prepare(project), f"buffer.url={url}"])
        check_now = functools.partial(check, project, run, ledger)
        while kills.total() < max_kills and not workers.have_finished():
            moment = wait_for_moment(project, workers, rng.choice(moments), rng)
            victim = "train" if moment in PARTIAL_FILES else "explore"  # the worker that is busy with that moment
            if moment == "any time":
                victim = rng.choice(["train", "explore"])
            if victims := workers.kill(rng.choice([[victim], [victim], ["train", "explore"]])):
                kills["+".join(victims), moment] += 1
                if step := workers.reported_step():
                    check_now(step)
                workers.start(victims)
        project.finish(*workers.processes.values())
        check_now(run.steps)
        assert project.step() == run.steps
        if run.mode != "asynchronous":
            (results, weights), (expected, expected_weights) = outcome_of(project), unbroken_runs.outcome(run)
            for name, result in results.items():
                assert result == expected[name], f"The {name} of {run} differ:\n{result}\n{expected[name]}"
            torch.testing.assert_close(weights, expected_weights, atol=1e-5, rtol=0)
    return kills
