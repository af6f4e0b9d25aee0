"""The examples in the docs run, and the generated parts are current.

A YAML block is merged into the tiny config and trained, and a page's `rollbook` commands run in order beside a
finished run. Any other example, and any for which that will not do, needs a line in `TABLE`.
"""

import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import typer.main
import yaml

from rollbook.cli.main import app
from rollbook.config import load_config
from tests.analysis.viewing import Viewer
from tests.conftest import POSTGRESQL
from tests.explorer import stage
from tests.explorer.workflows.test_tools import call
from tests.manual import PAGES, ROOT, Needs, Reader, RunBy, With, blocks, examples, source_of
from tests.project import until
from tests.records import read_tasks

HERE, GAMES = "tests/test_docs.py::", "tests/explorer/workflows/test_self_play.py::"
RANKS = "tests/runs/test_ranks.py::"
COMPONENTS = RunBy(HERE + "test_the_workflow_tool_and_reward_examples_run")
OPERATORS = RunBy(HERE + "test_the_operator_example_runs")
NIM = RunBy(GAMES + "test_the_example_game_is_short_and_is_learned")

# A key is a page and some text. It stands for each block or command of that page that holds the text.
TABLE = {
    ("README.md", "make "): Needs("a fresh installation"),
    ("README.md", ". .venv/bin/activate"): Needs("a fresh installation"),
    ("docs/algorithms.md", "class BestOfGroup"): RunBy(
        "tests/trainer/algorithms/test_runs.py::test_the_algorithm_in_the_docs_runs"
    ),
    ("docs/buffer.md", "with open_buffer"): RunBy(HERE + "test_the_buffer_example_runs"),
    ("docs/data.md", "sources:"): With("model.max_model_len=1024"),
    ("docs/games.md", "load_player"): RunBy(
        GAMES + "test_a_killed_mahjong_run_resumes_exactly_and_its_policy_plays_in_five_lines"
    ),
    ("docs/games.md", "class Nim"): NIM,
    ("docs/games.md", "nim.py:Nim"): NIM,
    ("docs/inspecting.md", "trainer.steps=40"): With("trainer.steps=5"),
    ("docs/math_reward.md", "assert math("): RunBy(HERE + "test_the_math_example_runs"),
    ("docs/math_reward.md", "benchmarks.math_agreement"): Needs("the public sets"),
    ("docs/operators.md", "PenalizeRepeats"): OPERATORS,
    ("docs/queries.md", "SELECT"): RunBy(
        "tests/analysis/test_queries.py::test_each_query_has_rows_and_their_totals_are_the_runs"
    ),
    ("docs/rewards.md", "shortest"): COMPONENTS,
    ("docs/scaling.md", "ranks: 2"): Needs(
        "the launcher", RANKS + "test_when_one_rank_is_killed_the_launcher_restarts_them_all"
    ),
    ("docs/scaling.md", "torchrun"): Needs("eight devices", RANKS + "test_under_torchrun"),
    ("docs/vllm.md", "vllm"): Needs(
        "vLLM", "tests/engines/test_vllm_server.py::test_the_docs_command_is_the_one_tested"
    ),
    ("docs/sql.md", "-- Cut-offs"): RunBy(HERE + "test_the_sql_examples_run"),
    ("docs/vision.md", "cat.png"): RunBy(HERE + "test_the_rows_with_pictures_are_read"),
    ("docs/workflows.md", "def think_again"): COMPONENTS,
    ("docs/workflows.md", "class Guess"): COMPONENTS,
    ("docs/workflows.md", "Notebook"): COMPONENTS,
}

# What the pages leave to the reader to write.
OWN_FILES = {
    "my_package/filters.py": "def drop_short(experiences):\n    return [e for e in experiences if e.response]",
    "my_operators.py": "def MinLength(experiences, tokens):\n"
    "    return [e for e in experiences if e.action_mask.sum() >= tokens]",
    "right.py": "def reward(response, task):\n    return float('1' in response)",
}
MINE = "\n".join(blocks("docs/workflows.md", "python") + blocks("docs/rewards.md", "python"))
UNCOVERED = object()


def how_of(example):
    for (page, text), how in TABLE.items():
        if page == example.page and text in example.text:
            return how
    return With() if example.language == "yaml" or example.is_command else UNCOVERED


EXAMPLES = {example: how_of(example) for page in PAGES for example in examples(page)}


def those(*kinds):
    return [example for example, how in EXAMPLES.items() if isinstance(how, kinds)]


def case(value, *covered):
    return pytest.param(value, id=str(value), marks=[pytest.mark.slow] * any(EXAMPLES[each].slow for each in covered))


COMMANDS = {page: found for page in PAGES if (found := [e for e in those(With) if e.page == page and e.is_command])}


@pytest.fixture
def reader(tmp_path, tiny_model, monkeypatch):
    """A working folder with the tiny `config.yaml`, and the files that the pages name."""
    with Reader(tmp_path, tiny_model) as made:
        for name, text in (OWN_FILES | {"mine.py": MINE, "sums.jsonl": (tmp_path / "train.jsonl").read_text()}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        for source, target in (("examples", "."), ("examples", "examples"), ("configs", "configs")):
            shutil.copytree(ROOT / source, tmp_path / target, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        yield made


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory, tiny_model):
    """A finished run whose rewards are 0 or 1, as the quickstart's are."""
    with Reader(tmp_path_factory.mktemp("quickstart"), tiny_model) as made:
        (made.folder / "right.py").write_text(OWN_FILES["right.py"])
        made.run(
            "explorer.reward=right.py:reward", "explorer.truncated_reward=0", "operators=[mask_response_truncated]"
        )
        return made.run_dir


def merged(example, config):
    """Writes a block over the tiny config, unless it is a whole config itself."""
    block = yaml.safe_load(example.text)
    settings = {} if "run_dir" in block else yaml.safe_load(config.read_text())
    settings.pop("tasks" if "tasks" in block else None, None)
    for key, value in block.items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    config.write_text(yaml.safe_dump(settings))
    return config


def arguments_of(example):
    """A `rollbook` command's name, and its arguments as the command reads them."""
    _, name, *rest = example.words
    return name, typer.main.get_command(app).commands[name].make_context(name, rest).params


def test_the_config_reference_is_current():
    assert Path("docs/config.md").read_text() == runpy.run_path("docs/config_reference.py")["page"]()


@pytest.mark.parametrize("page", [Path(page) for page in PAGES], ids=str)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], target


def test_every_example_has_a_test():
    missing = [f"{example}: {example.text[:60]}" for example, how in EXAMPLES.items() if how is UNCOVERED]
    missing += [str(example) for example in those(With) if example.language != "yaml" and not example.is_command]
    assert not missing, "Give each of these a RunBy or Needs line in TABLE"


def test_each_line_of_the_table_has_its_example_and_its_test():
    for (page, text), how in TABLE.items():
        assert any(text in example.text for example in examples(page)), (page, text)
        if getattr(how, "test", None):
            source = source_of(how.test)
            assert f'blocks("{page}"' in source or not isinstance(how, RunBy), f"{how.test} does not read {page}"


def test_a_new_example_is_found_and_counts_as_uncovered():
    page = "- a\n  ```python\n  x = 1\n  ```\n```sh\n# b\nA=1 rollbook sql \\\n c && ls\n```\n```\n$ pwd\n/\n```\n"
    code, command, *others = found = list(examples("new.md", page))
    assert (code.text, command.words) == ("x = 1\n", ["rollbook", "sql", "c"])
    assert [(each.line, each.text) for each in others] == [(7, "ls"), (11, "pwd")]
    assert [how_of(each) is UNCOVERED for each in found] == [True, False, True, True]


@pytest.mark.parametrize("example", [case(each, each) for each in those(With) if each.language == "yaml"])
def test_a_yaml_block_trains(example, reader):
    reader.run_small(merged(example, reader.config), *reader.prepare(EXAMPLES[example]))
    assert "Traceback" not in reader.output()


@pytest.mark.parametrize("page", [case(page, *commands) for page, commands in COMMANDS.items()])
def test_a_pages_commands_run_in_order(page, reader, quickstart):
    shutil.copytree(quickstart, "runs/quickstart")
    for example in COMMANDS[page]:
        (name, given), overrides = arguments_of(example), reader.prepare(EXAMPLES[example])
        (output := reader.folder / f"{name}.out").write_text("")
        if name in ("run", "explore", "train"):
            reader.run_small(given["config"], *(given["overrides"] or ()), *overrides, command=name)
            continue
        process = reader.command(*example.words[1:], *overrides, *["--port", "0"] * (name == "view"))
        if name == "view":
            address = until(lambda: re.search(r"http://\S+", output.read_text()))[0]
            assert Viewer(address, process.pid).sql("SELECT max(step) FROM training_log")["rows"] == [[4]]
            continue
        process.join(90)
        printed = output.read_text()
        assert process.exitcode == 0 or (name, process.exitcode) == ("doctor", 1), f"{example}\n{printed}"
        assert printed and "Traceback" not in printed, example
        for made in (given.get("into"), given.get("file"), given.get("folder")):
            assert made is None or Path(made).exists(), example


@pytest.mark.parametrize("example", [each for each in those(RunBy, Needs) if each.language == "yaml"], ids=str)
def test_a_yaml_block_that_does_not_train_here_is_valid(example, reader):
    assert yaml.safe_load(example.text).keys() <= load_config(merged(example, reader.config)).model_fields_set


@pytest.mark.parametrize("example", [e for e in those(Needs) if e.is_command or e.words[:1] == ["make"]], ids=str)
def test_a_command_that_does_not_run_here_is_valid(example, reader):
    if not example.is_command:
        assert subprocess.run([*example.words, "--dry-run"], cwd=ROOT, capture_output=True).returncode == 0
    elif "config" in (given := arguments_of(example)[1]):
        assert load_config(Path(given["config"]), given["overrides"] or ()).trainer.steps > 0


def test_the_rows_with_pictures_are_read(tmp_path):
    import av
    from PIL import Image

    from rollbook.policy.vision import media_io

    Image.new("RGB", (30, 20)).save(tmp_path / "cat.png")
    with av.open(tmp_path / "clip.mp4", "w") as file:
        stream = file.add_stream("mpeg4", rate=5, width=400, height=200)
        for frame in [*(av.VideoFrame.from_ndarray(np.zeros((200, 400, 3), np.uint8)) for _ in range(10)), None]:
            file.mux(stream.encode(frame))
    (rows := tmp_path / "rows.jsonl").write_text(blocks("docs/vision.md", "json")[0])
    [cat], [clip] = (media_io.media_of(list(map(media_io.load_media, task.prompt))) for task in read_tasks(rows))
    frames, height, width, _ = clip.pixels.shape
    assert (cat.pixels.shape, frames) == ((20, 30, 3), 2) and height * width <= 50000


def test_the_buffer_example_runs(tmp_path, monkeypatch, capsys):
    code = blocks("docs/buffer.md", "python")[0]
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert "'status': 'trained'" in capsys.readouterr().out


def test_the_math_example_runs():
    [example] = blocks("docs/math_reward.md", "python")
    assert "assert math(" in example
    exec(example, {})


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
    mine.write_text(MINE)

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
