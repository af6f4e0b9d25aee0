"""The examples in the docs run, and the generated parts are current."""

import re
import runpy
from pathlib import Path

import pytest
import yaml

from rollbook.config import load_config
from rollbook.data.schedule import RunTasks
from tests.agents import stage
from tests.agents.test_tools import call
from tests.conftest import POSTGRESQL

PAGES = [Path("README.md"), *Path("docs").glob("*.md")]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", Path(page).read_text(), re.DOTALL)


def test_the_config_reference_is_current():
    assert Path("docs/config.md").read_text() == runpy.run_path("docs/config_reference.py")["page"]()


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", sorted(Path("configs").rglob("*.yaml")), ids=str)
def test_a_config_is_valid(path):
    config = load_config(path)
    assert path.stem in ("alfworld", "gsm8k") or RunTasks.read(config).train  # their tasks are a separate download


def test_the_buffer_example_runs(tmp_path, monkeypatch, capsys):
    code = blocks("docs/buffer.md", "python")[0]
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert "'status': 'trained'" in capsys.readouterr().out


def test_the_operator_example_runs(project):
    assert blocks("docs/operators.md", "python") == [Path("examples/operators.py").read_text()]
    operators = yaml.safe_load(
        blocks("docs/operators.md", "yaml")[0].replace(" operators.py", " examples/operators.py")
    )
    project.run(f"operators={operators['operators']}", "trainer.steps=10")
    assert sum(project.metric("operator/drop_short/dropped").values()) > 0
    changed = project.query("SELECT raw_reward - reward AS taken FROM experiences WHERE info LIKE '%repeats%'")
    assert {round(row["taken"], 6) for row in changed} == {0.25}


def test_the_workflow_tool_and_reward_examples_run(project):
    mine = project.folder / "mine.py"
    mine.write_text("\n".join(blocks("docs/workflows.md", "python") + blocks("docs/rewards.md", "python")))

    def setting(page, number, key):
        return yaml.safe_load(blocks(page, "yaml")[number].replace("mine.py", str(mine)))["explorer"][key]

    rewards = setting("docs/rewards.md", 0, "reward")
    project.run(f"explorer.workflow={mine}:think_again", f"explorer.reward={rewards}", "trainer.steps=2")
    assert project.query("SELECT 1 FROM experiences WHERE turn = 1 AND status = 'trained' AND info LIKE '%/brief%'")
    guessing, using_tools = (setting("docs/workflows.md", number, "workflow") for number in (0, 1))
    assert stage.records(guessing, ["no", "0123456789"])[-1].info["env_rounds"] == 2
    calls = call("reverse", text="ab") + call("write", line="c")
    assert stage.records(using_tools, [calls, "so"])[-1].prompt == "ba\n\n1 lines"


@pytest.mark.parametrize("storage", ["sqlite", POSTGRESQL])
def test_the_sql_examples_run(project, url):
    project.run(f"buffer.url={url}", "operators=[{name: reward_range, min: -0.5}]")
    queries = [query for block in blocks("docs/sql.md", "sql") for query in block.split(";") if query.strip()]
    assert all(project.query(query) for query in queries)
