"""The shipped configs on the models that they name."""

import subprocess
import sys

import pytest

from rollbook import open_buffer
from tests.records import column

pytestmark = pytest.mark.slow


def run(config, folder, *overrides):
    command = [sys.executable, "-m", "rollbook.cli", "run", config, f"run_dir={folder}", *overrides]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return open_buffer(f"sqlite:///{folder}/book.db")


def metric(buffer, name):
    return column(buffer, f"SELECT value FROM metrics WHERE name = '{name}' ORDER BY step")


@pytest.mark.timeout(1500)
def test_the_quickstart_learns(tmp_path):
    with run("configs/quickstart.yaml", tmp_path, "trainer.save_every=99") as buffer:
        before, after = metric(buffer, "eval/reward")
        assert before < 0.3 and after >= 0.6
        assert max(metric(buffer, "train/logprob_gap")) < 1e-3
        both = "SELECT prompt FROM experiences GROUP BY prompt HAVING count(DISTINCT split) > 1"
        assert column(buffer, both) == []
