"""Run by test_ray.py, in a network namespace that has only loopback."""

import sys
from pathlib import Path

import psutil

from tests.launcher.test_ray import begin_scenario
from tests.launcher.test_supervisor import all_ended
from tests.project import Project, until

SETTINGS = ("trainer.steps=40", "sync.method=nccl")


def main(model, folder):
    with Project(folder / "ray", model) as project, Project(folder / "plain", model) as plain:
        begin_scenario("the launcher starts Ray and trains")
        launcher = project.launch(*SETTINGS, "launcher=ray")
        until(lambda: project.step() >= 2 or launcher.poll() is not None, 180)
        assert launcher.poll() is None, project.output()

        begin_scenario("a killed actor is restarted")
        descendants = psutil.Process(launcher.pid).children(recursive=True)
        [explorer] = [process for process in descendants if "explore" in process.cmdline()]
        assert explorer.parent().name().startswith("ray::Process")
        explorer.parent().kill()
        assert launcher.wait(180) == 0, project.output()
        assert "Ray has lost the explorer" in project.output() and "step 40/40" in project.output()

        begin_scenario("no process outlives the run")
        until(lambda: all_ended(descendants), 30)

        begin_scenario("the run matches one without Ray")
        plain.run(*SETTINGS)
        assert project.history() == plain.history()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
    begin_scenario("done")
