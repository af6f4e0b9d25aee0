"""A run survives a power cut. `python -m tests.durability` tries many more cuts than these tests do."""

import dataclasses

import pytest

from tests.durability.recorded_run import SETUPS, RecordedRun
from tests.project import Project

pytestmark = pytest.mark.slow

# Each run is resumed from the last sync of a few paths. Together, they cover every kind of file that a run writes.
RESUMED_AT = {
    "sqlite": {
        "weights-0.safetensors": "names are kept and data is lost",
        "eval_weights": "files have torn tails",
        "checkpoints": "some folders and blocks are kept",
    },
    "file": {
        ".config.yaml.partial": "files have torn tails",
        "segments": "names are kept and data is lost",
        ".model.partial": "everything unsynced is lost",
    },
}


@pytest.fixture(scope="module", params=SETUPS)
def run(request, tmp_path_factory, tiny_model):
    with Project(tmp_path_factory.mktemp("power"), tiny_model) as project:
        yield RecordedRun(project, request.param)


def test_a_power_cut_at_any_sync_loses_nothing_that_was_acknowledged(run):
    run.disk.check(run.check_files, run.disk.cuts(lambda point: point.syncing is None))


def test_the_same_command_resumes_after_a_power_cut_and_reaches_the_same_weights(run):
    by_name = {point.syncing.name: point for point in run.disk.points if point.syncing}
    run.disk.check(run.check_resume, [(by_name[name], loss) for name, loss in RESUMED_AT[run.storage].items()])


@pytest.mark.parametrize(
    ("name", "symptom"),
    [
        ("optimizer-0.safetensors", "cannot read"),
        ("checkpoints", "neither a checkpoint"),
        ("model.safetensors", "damaged"),
    ],
)
def test_the_simulation_notices_a_missing_sync(run, name, symptom):
    end = run.disk.points[-1]
    inodes = {entries.get(name) for entries in end.live.values() if isinstance(entries, dict)}
    unsynced = dataclasses.replace(end, synced={inode: end.synced[inode] for inode in end.synced.keys() - inodes})
    with pytest.raises(AssertionError, match=symptom):
        run.disk.check(run.check_files, [(unsynced, "everything unsynced is lost")])
