"""The examples in the README, the docs, configs/ and examples/ of release 0.1.0 still run with today's code.

They are read from git history, and run on tiny models as tests/test_docs.py and tests/test_configs.py run today's.
"""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from rollbook.config import load_config
from tests import test_configs
from tests.analysis.stories import query
from tests.explorer import stage
from tests.explorer.workflows.test_tools import call
from tests.manual import STEPS, Reader, With, examples
from tests.project import until
from tests.records import read_tasks
from tests.release.tools import ROOT
from tests.surface import listing
from tests.test_docs import USER_FILES, arguments_of, assert_contains, check_result, merge_into_config

pytestmark = pytest.mark.slow

# These are the pages that have examples. `pages` checks that it is all of them.
PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("algorithms", "buffer", "config", "data", "games", "inspecting", "operators")),
    *(f"docs/{name}.md" for name in ("queries", "rewards", "running", "scaling", "sql", "vision", "vllm", "workflows")),
]
# An example that holds one of these texts needs vLLM or several ranks, so its settings are only validated.
NOT_TRAINED = ("vllm", "ranks: 2", "torchrun")
# An example that holds the text runs with these overrides.
ADJUSTED = {
    "sources:": With("model.max_model_len=1024"),
    "trainer.steps=40": With("trainer.steps=5"),
    "tool_agent": With(*test_configs.FEW, "model.max_model_len=2048", model="bytes"),
}
# No YAML block names these components, so a run with the setting does.
SELECTED_BY = {
    "class BestOfGroup": "trainer.algorithm=mine.py:BestOfGroup",
    "def think_again": "explorer.workflow=mine.py:think_again",
}
# A run with these settings has something for every query to find.
FOR_QUERIES = (
    "explorer.reward=tests.release.components:in_parts",
    "operators=[length_penalty, tests.plugins:drop_every_third_task]",
    "evaluation.samples=3",
    "trainer.learning_rate=0.01",
)

LOCAL_TASKS = ("tasks.path=train.jsonl", "tasks.eval_path=eval.jsonl", "model.max_response_tokens=12")
ONE_GAME = ("tasks.path.count=1", "tasks.eval_path={name: seeds, count: 1}", "explorer.workflow.env.processes=1")
SMALL_MAHJONG = (*test_configs.FEW, "tasks.eval_path.count=1", "trainer.mini_batches=1")
ADJUSTED_CONFIGS = {
    "configs/calculator.yaml": test_configs.TABLE["configs/calculator.yaml"],
    "configs/gsm8k.yaml": With(*LOCAL_TASKS, "trainer.groups_per_step=2"),
    "configs/textworld.yaml": With(*test_configs.FEW, *ONE_GAME, model="bytes"),
    "configs/vision.yaml": test_configs.TABLE["configs/vision.yaml"],
}


@pytest.fixture(scope="module")
def pages(old_source):
    names = [
        path.relative_to(old_source).as_posix() for path in [old_source / "README.md", *old_source.glob("docs/*.md")]
    ]
    pages = {name: list(examples(name, (old_source / name).read_text())) for name in names}
    assert {name for name, found in pages.items() if found} == set(PAGES)
    return pages


def python_of(*pages):
    return "\n".join(example.text for page in pages for example in page if example.language == "python")


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory, tiny_model):
    """A finished run whose rewards are 0 or 1, as the quickstart's are."""
    with Reader(tmp_path_factory.mktemp("quickstart"), tiny_model) as reader:
        (reader.folder / "right.py").write_text(USER_FILES["right.py"])
        reader.run("explorer.reward=right.py:reward", "explorer.truncated_reward=0")
        return reader.run_dir


@pytest.fixture
def reader(old_source, pages, tmp_path, tiny_model, monkeypatch):
    """A working folder with the tiny `config.yaml`, and the old files that the old pages name."""
    with Reader(tmp_path, tiny_model) as reader:
        mine = python_of(*(pages[f"docs/{name}.md"] for name in ("algorithms", "rewards", "workflows")))
        written = {"operators.py": python_of(pages["docs/operators.md"]), "mine.py": mine}
        for name, text in (USER_FILES | written | {"sums.jsonl": (tmp_path / "train.jsonl").read_text()}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        assert written["operators.py"] == (old_source / "examples/operators.py").read_text()
        shutil.copy(old_source / "examples/nim.py", tmp_path)
        shutil.copytree(old_source / "configs", tmp_path / "configs")
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        yield reader


def train(reader, config, adjustment, *overrides):
    """Train a config on a stand-in model, and leave the reader with its own model and config for the next example."""
    model, own_config = reader.model, reader.config
    settings = reader.run_small(config, *overrides, *reader.prepare(adjustment))
    reader.model, reader.config = model, own_config
    return settings


def adjustment_of(example):
    return next((adjustment for text, adjustment in ADJUSTED.items() if text in example.text), With())


def needs_more_hardware(text):
    return any(marker in text for marker in NOT_TRAINED)


def run_yaml(example, reader):
    config = merge_into_config(example, Path(shutil.copy(reader.config, reader.folder / "block.yaml")))
    if needs_more_hardware(example.text):
        assert_contains(load_config(config).model_dump(mode="json"), yaml.safe_load(example.text))
    else:
        train(reader, config, adjustment_of(example), f"run_dir=runs/line-{example.line}")


def run_python(example, reader):
    if "load_player" in example.text:  # It plays with the model of a Mahjong run.
        train(reader, "configs/mahjong.yaml", With(*SMALL_MAHJONG))
    exec(example.text, {})
    for text, setting in SELECTED_BY.items():
        if text in example.text:
            train(reader, reader.config, With(setting), f"run_dir=runs/line-{example.line}")


def run_sql(example, reader):
    if not Path("runs/queried").exists():
        reader.run("run_dir=runs/queried", *FOR_QUERIES)
    for statement in filter(str.strip, example.text.split(";")):
        assert query("runs/queried", statement), statement


def run_json(example, reader):
    """These are dataset rows, which name media files."""
    for name in re.findall(r"\w+\.(?:png|mp4)", example.text):
        (reader.folder / name).touch()
    (rows := reader.folder / "rows.jsonl").write_text(example.text)
    kinds = [{part["type"] for part in task.prompt[0]["content"]} for task in read_tasks(rows)]
    assert kinds == [{"image", "text"}, {"video", "text"}]


def run_shell(example, reader):
    match example.words:
        case ["rollbook", *_]:
            run_command(example, reader)
        case ["make", target]:
            recipe = subprocess.check_output(["make", "--dry-run", target], cwd=ROOT, text=True)
            assert {"demo": "run configs/quickstart.yaml", "test": "pytest"}[target] in recipe
        case [".", ".venv/bin/activate"]:
            assert "-m venv .venv\n" in (ROOT / "Makefile").read_text()
        case ["torchrun", *_, "rollbook", "train", config]:
            assert load_config(Path(config)).trainer.steps
        case [
            "vllm",
            *_,
        ]:  # A test with vLLM runs today's command, to which only flags for Mistral's models were added.
            [today] = [other.words for other in examples("docs/vllm.md") if other.words[:2] == ["vllm", "serve"]]
            added = " ".join(today[len(example.words) :])
            assert today[: len(example.words)] == example.words and added in changelog()
        case _:
            pytest.fail(f"Nothing runs {example}.")


def run_command(example, reader):
    name, arguments = arguments_of(example)
    if needs_more_hardware(example.text):
        assert load_config(Path(arguments["config"]), arguments["overrides"]).explorer.engine["name"] == "vllm"
        return
    if name in ("run", "explore", "train"):
        overrides = [*(arguments["overrides"] or ()), *adjustment_of(example).overrides]
        reader.run_small(arguments["config"], *overrides, command=name)
        return
    (output := reader.folder / f"{name}.out").write_text("")
    process = reader.command(*example.words[1:], *["--port", "0"] * (name == "view"))
    if name == "view":
        until(lambda: "http://" in output.read_text())
        return
    process.join(90)
    printed = output.read_text()
    assert process.exitcode == int(name == "doctor" and "SERIOUS" in printed), f"{example}\n{printed}"
    check_result(name, arguments, printed)


RUNNERS = {"yaml": run_yaml, "python": run_python, "sql": run_sql, "json": run_json, "shell": run_shell}


def changelog():
    return " ".join((ROOT / "CHANGELOG.md").read_text().split())


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_an_old_page_run_in_order(page, pages, reader, quickstart):
    shutil.copytree(quickstart, "runs/quickstart")
    for example in pages[page]:
        RUNNERS[example.language](example, reader)
    assert "Traceback" not in reader.output()


def test_the_old_environment_and_tools_answer_a_scripted_model(pages, reader):
    blocks = [example.text for example in pages["docs/workflows.md"] if example.language == "yaml"]
    mine = str(reader.folder / "mine.py")
    guessing, using_tools = (yaml.safe_load(block.replace("mine.py", mine))["explorer"]["workflow"] for block in blocks)
    assert stage.records(guessing, ["no", "0123456789"])[-1].info["env_rounds"] == 2
    calls = call("reverse", text="ab") + call("write", line="c")
    assert stage.records(using_tools, [calls, "so"])[-1].prompt == "ba\n\n1 lines"


def is_unchanged(name, old_source):
    """Return whether today has this config with the same values, and with the same code in the files that it names."""
    old, today = old_source / name, ROOT / name
    if not today.exists() or yaml.safe_load(old.read_text()) != yaml.safe_load(today.read_text()):
        return False
    files = re.findall(r"\w+\.py(?=:)", old.read_text())
    return all((old.parent / file).read_text() == (today.parent / file).read_text() for file in files)


def test_the_old_configs_run(old_source, reader):
    names = sorted(path.relative_to(old_source).as_posix() for path in old_source.glob("[ce]*/**/*.yaml"))
    assert len(names) == 22
    for name in names:
        config = old_source / name
        if is_unchanged(name, old_source):  # tests/test_configs.py runs it, or names the test that does.
            assert name in test_configs.CONFIGS
        elif needs_more_hardware(config.read_text()):
            assert load_config(config).explorer.engine["name"] == "vllm"
        else:
            adjustment = ADJUSTED_CONFIGS.get(name, With("tasks.eval_path=null"))
            assert train(reader, config, adjustment).trainer.steps == STEPS


def test_each_public_name_is_unchanged_or_extended_or_in_the_changelog(old_source):
    today = listing.pinned()
    old = set((old_source / "tests/surface/public.txt").read_text().splitlines())
    for line in (line for line in old - today if line and not line.startswith("#")):
        if default := re.search(r"([\w.]+) = ", line):  # Its default has changed.
            assert f"`{default[1]}`" in changelog(), line
        else:  # It has gained optional arguments at the end.
            head, _, tail = line.rpartition(")")
            assert any(other.startswith(f"{head}, ") and other.endswith(f"){tail}") for other in today), line
