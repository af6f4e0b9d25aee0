"""A whole run with vLLM inside the explorer."""

import psutil
import pytest

from tests.engines.rig import ARGUMENTS
from tests.project import Project, until

pytestmark = pytest.mark.vllm


def test_an_engine_that_dies_is_restarted_and_gets_the_current_weights(model, tmp_path):
    with Project(tmp_path, model) as project:
        engine = {"name": "vllm", "arguments": ARGUMENTS}
        launcher = project.launch(f"explorer.engine={engine}", "sync.method=nccl", "trainer.steps=8")
        until(lambda: project.step() >= 2 or launcher.poll(), 300)
        [core] = [child for child in psutil.Process(launcher.pid).children(True) if "EngineCor" in child.name()]
        core.kill()
        assert launcher.wait(300) == 0, project.output()
        assert "vLLM has died" in project.output() and "restart 1 of 3" in project.output()
        assert project.query("SELECT * FROM failures") == []
        assert len(gaps := project.metric("train/logprob_gap")) == 8 and max(gaps.values()) < 1e-3
        project.check_accounts(0)
