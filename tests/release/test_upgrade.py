"""Runs that release 0.1.0 makes here, with its own code, are read and resumed by today's code.

tests/formats covers the stored format itself, with a game's runs that are kept as files. These runs train a language
model, and are left as a user would leave them: finished, stopped by a signal, or killed.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psycopg
import pytest
import torch
from safetensors.torch import load_file

from rollbook import open_run
from rollbook.config import load_config
from rollbook.launcher import run_dir
from tests.analysis.stories import fingerprint
from tests.release.tools import pip

pytestmark = pytest.mark.slow

COMPONENTS = Path(__file__).with_name("components.py")
SETTINGS = [f"explorer.workflow={COMPONENTS}:ask", f"explorer.reward={COMPONENTS}:ones", "trainer.save_every=2"]
LORA = ("model.lora={rank: 4}", "trainer.learning_rate=0.01")
FINAL_STEP = 6


@dataclass(frozen=True)
class Case:
    """How release 0.1.0 leaves a run of four steps: with a log up to `step`, and a checkpoint at `saved_step`."""

    storage: str
    ending: str
    step: int
    saved_step: int
    overrides: tuple = ()

    def __str__(self):
        return f"{self.storage}-{self.ending}{'-lora' * (LORA[0] in self.overrides)}-from-{self.saved_step}"


STORAGES = ("sqlite", "file", "postgresql", "queue")
CASES = [
    *(Case(storage, "finished", 4, 4) for storage in STORAGES),
    *(Case(storage, "stopped", 3, 3) for storage in STORAGES),
    *(Case(storage, "killed", 3, 2, LORA) for storage in STORAGES if storage != "queue"),
    Case("queue", "killed", 2, 2, LORA),  # A queue is in memory, so only its copy from the last checkpoint is left.
    Case("sqlite", "finished", 4, 4, LORA),
    Case("sqlite", "killed", 3, 0, (*LORA, "trainer.save_every=50")),
]


class OldRelease:
    """A process of release 0.1.0 that makes runs on request."""

    def __init__(self, packages, process):
        self.packages, self._process = packages, process

    def make_run(self, project, overrides, ending):
        """Return the rows of the run's views, as that release reads them."""
        request = {"folder": str(project.folder), "model": str(project.model), "overrides": overrides, "ending": ending}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, "Release 0.1.0 failed to make a run. Its traceback is in the captured standard error."
        return json.loads(answer)


@pytest.fixture(scope="module")
def old_release(old_source, tmp_path_factory):
    packages = tmp_path_factory.mktemp("old-packages")
    pip("install", "--no-deps", "--no-compile", "--target", packages, old_source)
    assert (packages / "rollbook-0.1.0.dist-info").is_dir()
    shutil.copytree(old_source / "tests", packages / "tests")
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("make_old_run.py")],
        cwd=packages,
        env=os.environ | {"PYTHONPATH": str(packages)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield OldRelease(packages, process)


def stored_state(project, url):
    """Return the hashes of a run's files and, if its buffer is on PostgreSQL, the rows of every table."""
    tables = {}
    if url.startswith("postgresql"):
        with psycopg.connect(url) as connection:
            for (name,) in connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'").fetchall():
                tables[name] = sorted(connection.execute(f"SELECT * FROM {name}").fetchall(), key=repr)
        assert tables["rollbook_format"] == [("1",)]
    return fingerprint(project.run_dir), tables


def missing_rows(project, view, old_rows, ignored=()):
    """Return the rows that release 0.1.0 read from a view and that today's code does not read there."""
    columns = [column for column in old_rows[0] if column not in ignored]
    rows = json.loads(json.dumps(project.query(f"SELECT {', '.join(columns)} FROM {view}"), default=str))
    return [old_row for old_row in old_rows if {column: old_row[column] for column in columns} not in rows]


def check_reading(project, case, old_views, rollbook):
    run, out = project.run_dir, project.folder
    for view, rows in old_views.items():
        assert missing_rows(project, view, rows) == []
    record_count = len(old_views["experiences"])
    counted = rollbook("sql", run, "SELECT count(*) AS records FROM experiences", "--format", "json")
    assert json.loads(counted.out) == [{"records": record_count}]
    assert json.loads(rollbook("status", run, "--json").out)["step"] == open_run(run).status()["step"] == case.step
    assert "episode train:0:0/5" in rollbook("show", run, "train:0:0").out
    assert isinstance(json.loads(rollbook("doctor", run, "--json", expect=None).out), list)
    assert "held-out task(s) in common" in rollbook("compare", run, run).out
    assert "training records" in rollbook("apply", run, "operators=[drop_truncated]").out
    rollbook("export", run, out / "records.jsonl")
    assert len((out / "records.jsonl").read_text().splitlines()) == record_count
    rollbook("save", run, out / "saved")
    if case.ending == "finished":
        torch.testing.assert_close(load_file(out / "saved/model.safetensors"), project.weights())


def resume(project, *overrides):
    with run_dir.host_queue(load_config(project.config, overrides)):
        project.run(*overrides)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_run_of_the_last_release_is_read_unchanged_and_resumes(case, old_release, project, rollbook, request):
    urls = {"sqlite": f"sqlite:///{project.run_dir}/book.db", "file": f"file://{project.run_dir}/book"}
    url = request.getfixturevalue("postgres").new_database() if case.storage == "postgresql" else urls.get(case.storage)
    overrides = [*SETTINGS, f"buffer.url={url}" if url else "buffer.storage=queue", *case.overrides]
    old_views = old_release.make_run(project, overrides, case.ending)
    old_code = str(old_release.packages / "rollbook/__init__.py")
    made_by_old_code = f"SELECT id FROM experiences WHERE info ->> 'code' = '{old_code}' ORDER BY id"
    old_ids = sorted(row["id"] for row in old_views["experiences"])
    assert [row["id"] for row in project.query(made_by_old_code)] == old_ids

    before = stored_state(project, url or "")
    check_reading(project, case, old_views, rollbook)
    assert stored_state(project, url or "") == before

    if case.ending == "finished":  # The same command trains nothing more, and keeps the model.
        old_weights = project.weights()
        resume(project, *overrides)
        assert project.step() == case.step
        torch.testing.assert_close(project.weights(), old_weights)
    elif case.ending == "stopped":  # The config that the old release saved in the run's folder works too.
        project.config, overrides = project.run_dir / "config.yaml", []
    resume(project, *overrides, f"trainer.steps={FINAL_STEP}")
    assert f"resuming after step {case.step}, from the checkpoint of step {case.saved_step}." in project.output()

    # Nothing is lost, generated again or trained twice. A group that was waiting has trained by now.
    assert missing_rows(project, "experiences", old_views["experiences"], ignored=("status", "use_count")) == []
    assert missing_rows(project, "training_log", old_views["training_log"]) == []
    assert missing_rows(project, "metrics", old_views["metrics"]) == []
    assert [row["id"] for row in project.query(made_by_old_code)] == old_ids
    assert project.batches() == [[f"train:{2 * step}:0", f"train:{2 * step + 1}:0"] for step in range(FINAL_STEP)]
    project.check_accounts(max_staleness=0)
    assert max(project.metric("train/logprob_gap").values()) < 1e-4
    assert list(project.metric("eval/reward"))[-1] == FINAL_STEP

    # The weights and the optimizer's state carried over: the model is the one that the whole log gives from scratch.
    shutil.rmtree(project.run_dir / "checkpoints")
    rollbook("save", project.run_dir, project.folder / "redone")
    torch.testing.assert_close(project.weights(), load_file(project.folder / "redone/model.safetensors"))
