"""The quickstart on vLLM, by changing settings only."""

from pathlib import Path

import psutil
import pytest

from tests.project import until

pytestmark = pytest.mark.vllm


def test_an_engine_that_dies_is_restarted_and_gets_the_current_weights(project):
    project.config = project.folder / "quickstart.yaml"
    project.config.symlink_to(Path("configs/quickstart.yaml").resolve())
    launcher = project.launch(
        *(f"run_dir={project.run_dir}", "explorer.engine=vllm", "sync.method=nccl", "explorer.temperature=0.7"),
        *("tasks.eval_path=null", "trainer.steps=4", "trainer.groups_per_step=1", "trainer.learning_rate=1e-5"),
    )
    until(lambda: project.step() >= 2, 300)
    [core] = [each for each in psutil.Process(launcher.pid).children(True) if "EngineCor" in each.name()]
    core.kill()
    assert launcher.wait(300) == 0, project.output()
    assert "vLLM has died" in project.output() and "restart 1 of 3" in project.output()
    assert project.query("SELECT * FROM failures") == []
    assert len(gaps := project.metric("train/logprob_gap")) == 4 and max(gaps.values()) < 1e-3
    project.check_accounts(0)
