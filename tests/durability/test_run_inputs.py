"""What a run starts from is on disk before the run depends on it: rows from Python, and a replay's checkpoint."""

import sys

import pytest

from tests.durability.disk import Disk
from tests.durability.recorder import Recorder

pytestmark = pytest.mark.slow


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def check_that_files_survive(root, program, folder):
    with Recorder(root) as recorder:
        recorder.run([sys.executable, "-c", f"from pathlib import Path; run = Path({str(root)!r}, 'run'); {program}"])
    written = files_in(root / "run" / folder)
    Disk(root, recorder.points).cut_power(recorder.points[-1], "everything unsynced is lost")
    assert written and files_in(root / "run" / folder) == written


def test_rows_that_were_given_in_python_survive_a_power_cut(tmp_path):
    program = "from rollbook.api.inputs import Inputs; Inputs(run).store([('tasks.path', [{'question': '1+1'}])])"
    check_that_files_survive(tmp_path / "disk", program, "inputs")


def test_the_checkpoint_that_a_replay_starts_from_survives_a_power_cut(tmp_path, finished):
    source = str(finished.run_dir)
    program = f"from rollbook.launcher.replay import create_replay; create_replay({source!r}, run, None, [])"
    check_that_files_survive(tmp_path / "disk", program, "checkpoints")
