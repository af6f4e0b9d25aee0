"""`rollbook.train` in a real Jupyter kernel and in a script. Each must give the weights that the YAML config gives."""

import subprocess
import sys

import pytest
import torch
from jupyter_client.manager import start_new_kernel

from tests.project import Project

pytestmark = pytest.mark.slow

# These are the tasks, the reward and the settings of `Project`.
SETUP = """
import rollbook

PENALTY = 0.01
tasks = [{{"question": f"{{n}}+1", "answer": n + 1}} for n in range(104)]
model = {{"path": "{model}", "max_model_len": 256, "max_response_tokens": 12}}
settings = dict(run_dir="run", eval_tasks=tasks[100:], explorer={{"group_size": 6, "truncated_reward": -1}})
trainer = {{"groups_per_step": 2, "learning_rate": 1e-3}}
"""
NOTEBOOK = """
reward = lambda response, task: response.count("1") - PENALTY * len(response)
run = rollbook.train(model, tasks[:40], reward, trainer=trainer | {{"steps": {steps}}}, **settings)
"""
SCRIPT = """
import pandas
from rollbook.trainer.algorithms.grpo import GRPO
from neighbor import count_ones

def trl_style(completions, **columns):
    return [count_ones(completion) - PENALTY * len(completion) for completion in completions]

class Mine(GRPO):
    pass

print("The script has started.")
trainer |= {"steps": 4, "algorithm": Mine}
run = rollbook.train(model, pandas.DataFrame(tasks[:40]), trl_style, trainer=trainer, wait=False, **settings)
print(run.wait().metrics("rollout/reward")["step"].to_pylist())
"""


def assert_same_as_yaml(project, tiny_model, steps):
    with Project(project.folder / "yaml", tiny_model) as from_yaml:
        from_yaml.run(f"trainer.steps={steps}")
        assert project.history() == from_yaml.history()
        torch.testing.assert_close(project.weights(), from_yaml.weights())


def test_a_notebook_shows_the_curve_and_an_interrupted_cell_resumes(project, tiny_model):
    manager, client = start_new_kernel(cwd=project.folder, startup_timeout=120)
    pages = []

    def interrupt_at_first_curve(message):
        if page := message["content"].get("data", {}).get("text/html"):
            if "rollout/reward" in page and not any("rollout/reward" in earlier for earlier in pages):
                manager.interrupt_kernel()
            pages.append(page)

    def execute(cell):
        return client.execute_interactive(cell, output_hook=interrupt_at_first_curve, timeout=240)["content"]

    try:
        reply = execute(SETUP.format(model=tiny_model) + NOTEBOOK.format(steps=100_000))
        assert reply["ename"] == "KeyboardInterrupt" and "To resume it" in reply["evalue"]
        assert (project.run_dir / "checkpoints" / f"step-{project.step():06d}").exists()
        steps = project.step() + 2
        assert execute(NOTEBOOK.format(steps=steps))["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert f"{steps} of {steps} steps" in pages[-1] and "<polyline" in pages[-1] and "Response (" in pages[-1]
    assert not project.query("SELECT * FROM metrics WHERE name LIKE 'code_edit/%'")
    assert_same_as_yaml(project, tiny_model, steps)


def test_a_script_needs_no_main_guard_and_reading_its_run_loads_no_pickle(project, tiny_model, rollbook):
    (scripts := project.folder / "scripts").mkdir()
    (scripts / "neighbor.py").write_text("def count_ones(text):\n    return text.count('1')")
    (scripts / "main.py").write_text(SETUP.format(model=tiny_model) + SCRIPT)
    result = subprocess.run([sys.executable, scripts / "main.py"], cwd=project.folder, capture_output=True, text=True)
    assert result.stdout == "The script has started.\n[1, 2, 3, 4]\n", result.stderr
    assert "step 4/4" in result.stderr and "\x1b" not in result.stderr
    assert_same_as_yaml(project, tiny_model, 4)

    [plugin] = project.run_dir.glob("inputs/*/objects.py")
    plugin.write_text("raise SystemExit('The pickle was loaded.')")
    rollbook("status", project.run_dir)
    rollbook("show", project.run_dir, "train:0:0")
    rollbook("export", project.run_dir, project.folder / "records.jsonl")
    rollbook("compare", project.run_dir, project.run_dir)
    assert rollbook("doctor", project.run_dir, expect=None).code in (0, 1)
