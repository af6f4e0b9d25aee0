"""The examples in the docs run, and the generated parts are current.

A YAML block is merged into the tiny config and trained, and a page's `rollbook` commands run in order beside a
finished run. Any other example, and any for which that will not do, needs a line in `COVERAGE`.
"""

import json
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import typer.main
import yaml

from docs import python_reference
from rollbook import open_buffer
from rollbook.cli.main import app
from rollbook.config import load_config
from tests.analysis.viewing import Viewer
from tests.conftest import POSTGRESQL
from tests.explorer import stage
from tests.explorer.workflows.test_tools import call
from tests.manual import PAGES, ROOT, Needs, Reader, RunBy, With, blocks, examples, source_of
from tests.project import until
from tests.records import read_tasks

THIS_FILE, GAME_TESTS = "tests/test_docs.py::", "tests/explorer/workflows/test_self_play.py::"
RANK_TESTS = "tests/runs/test_ranks.py::"
COMPONENTS = RunBy(THIS_FILE + "test_the_workflow_tool_and_reward_examples_run")
OPERATORS = RunBy(THIS_FILE + "test_the_operator_example_runs")
OPERATOR_ARGUMENTS = RunBy("tests/operators/test_calls.py::test_the_docs_examples")
AGENT_TESTS = "tests/explorer/workflows/test_agent.py::"
CONFIG_TEST = "tests/test_configs.py::test_a_config_runs"
PYTHON_EXAMPLE = RunBy(THIS_FILE + "test_the_python_example_runs")
TUTORIAL = RunBy("tests/test_tutorial.py::test_the_tutorial_runs_and_its_operator_removes_the_hacks_reward")
NIM = RunBy(GAME_TESTS + "test_the_example_game_is_short_and_is_learned")

# A key is a page and some text. It matches every block or command of that page that contains the text.
COVERAGE = {
    ("README.md", "make "): Needs("a fresh installation"),
    ("README.md", ". .venv/bin/activate"): Needs("a fresh installation"),
    ("README.md", "rollbook.train("): PYTHON_EXAMPLE,
    ("docs/agents.md", "calculator_agent.py"): Needs(
        "the example's script", AGENT_TESTS + "test_the_example_runs_on_the_openai_agents_sdk"
    ),
    ("docs/agents.md", "def with_sdk"): RunBy(AGENT_TESTS + "test_the_workflows_in_the_docs_run"),
    ("docs/algorithms.md", "class BestOfGroup"): RunBy(
        "tests/trainer/algorithms/test_runs.py::test_the_algorithm_in_the_docs_runs"
    ),
    ("docs/buffer.md", "with open_buffer"): RunBy(THIS_FILE + "test_the_buffer_example_runs"),
    ("docs/code.md", "reward: code"): Needs(
        "a coding dataset",
        "tests/explorer/rewards/test_code_reward.py::test_a_rollout_is_scored_unless_the_sandbox_fails",
    ),
    ("docs/code.md", "tools: [python]"): Needs(
        "a chat template with tools",
        "tests/sandbox/test_python_tool.py::test_each_episode_has_its_own_interpreter_which_ends_with_it",
    ),
    ("docs/code.md", "class Container"): Needs(
        "Docker", "tests/sandbox/test_bubblewrap.py::test_the_container_in_the_docs_is_started_and_removed"
    ),
    ("docs/curriculum.md", "def by_spread"): RunBy(THIS_FILE + "test_the_sampler_example_runs"),
    ("docs/data.md", "records_from_messages"): RunBy(THIS_FILE + "test_the_records_example_runs"),
    ("docs/data.md", "prompt_template:"): Needs("a dataset with these columns"),
    ("docs/data.md", "sources:"): With("model.max_model_len=1024"),
    ("docs/environments.md", "name: reasoning_gym"): Needs("a longer context", CONFIG_TEST),
    ("docs/environments.md", "name: openenv"): Needs("a server", "tests/envs/test_openenv.py::test_the_config_runs"),
    ("docs/environments.md", "name: reward_model"): Needs("a reward model", CONFIG_TEST),
    ("docs/environments.md", "benchmarks.textworld"): Needs("ten minutes"),
    ("docs/games.md", "load_player"): RunBy(
        GAME_TESTS + "test_a_killed_mahjong_run_resumes_exactly_and_its_policy_plays_in_five_lines"
    ),
    ("docs/games.md", "class Nim"): NIM,
    ("docs/games.md", "nim.py:Nim"): NIM,
    ("docs/gpu.md", "configs/gsm8k.yaml"): Needs(
        "a GPU", "tests/data/test_samples.py::test_the_gsm8k_config_runs_with_a_small_model_and_local_files"
    ),
    ("docs/inspecting.md", "trainer.steps=40"): With("trainer.steps=5"),
    ("docs/math_reward.md", "assert math("): RunBy(THIS_FILE + "test_the_math_example_runs"),
    ("docs/math_reward.md", "benchmarks.math_agreement"): Needs("the public sets"),
    ("docs/operators.md", "PenalizeRepeats"): OPERATORS,
    ("docs/operators.md", "def drop_leaked_answers"): OPERATOR_ARGUMENTS,
    ("docs/operators.md", "def retire_solved_tasks"): OPERATOR_ARGUMENTS,
    ("docs/operators.md", "def teach_unsolved_tasks"): OPERATOR_ARGUMENTS,
    ("docs/operators.md", "from rollbook.testing"): OPERATOR_ARGUMENTS,
    ("docs/operators.md", "async def moderate"): OPERATOR_ARGUMENTS,
    ("docs/postgres.md", "db.example.com"): Needs("that server"),
    ("docs/python.md", "rollbook.train("): PYTHON_EXAMPLE,
    ("docs/python.md", "rollbook.open_run("): PYTHON_EXAMPLE,
    ("docs/queries.md", "SELECT"): RunBy(
        "tests/analysis/test_queries.py::test_each_query_has_rows_and_their_totals_are_the_runs"
    ),
    ("docs/rewards.md", "shortest"): COMPONENTS,
    ("docs/scaling.md", "ranks: 2"): Needs(
        "the launcher", RANK_TESTS + "test_when_one_rank_is_killed_the_launcher_restarts_them_all"
    ),
    ("docs/scaling.md", "torchrun"): Needs("eight devices", RANK_TESTS + "test_under_torchrun"),
    ("docs/serving.md", "api_key_env"): Needs("an agent's traffic"),
    ("docs/serving.md", "import openai"): Needs("a running server"),
    ("docs/serving.md", "FROM served_episodes"): RunBy(THIS_FILE + "test_the_serving_query_runs"),
    ("docs/vllm.md", "vllm"): Needs(
        "vLLM", "tests/engines/test_vllm_server.py::test_the_docs_command_is_the_one_tested"
    ),
    ("docs/sql.md", "-- Truncation"): RunBy(THIS_FILE + "test_the_sql_examples_run"),
    ("docs/tutorial.md", ""): TUTORIAL,
    ("docs/vision.md", "cat.png"): RunBy(THIS_FILE + "test_the_rows_with_images_are_read"),
    ("docs/workflows.md", "def think_again"): COMPONENTS,
    ("docs/workflows.md", "class Guess"): COMPONENTS,
    ("docs/workflows.md", "Notebook"): COMPONENTS,
    ("docs/workflows.md", "name: mcp"): Needs(
        "an MCP server", "tests/envs/test_mcp.py::test_a_url_offers_its_tools_and_the_models_mistakes_go_back_to_it"
    ),
    ("docs/workflows.md", "name: mirror"): Needs(
        "a chat template with tools",
        "tests/explorer/workflows/test_tools.py::test_a_tool_may_be_a_json_schema_and_a_function",
    ),
}

# The pages name these files, and leave it to the reader to write them.
USER_FILES = {
    "my_package/filters.py": "def drop_short(experiences):\n    return [e for e in experiences if e.response]",
    "my_operators.py": "def MinLength(experiences, tokens):\n"
    "    return [e for e in experiences if e.action_mask.sum() >= tokens]",
    "right.py": "def reward(response, task):\n    return float('1' in response)",
}
USER_CODE = "\n".join(blocks("docs/workflows.md", "python") + blocks("docs/rewards.md", "python"))
UNCOVERED = object()


def coverage_of(example):
    for (page, text), coverage in COVERAGE.items():
        if page == example.page and text in example.text:
            return coverage
    return With() if example.language == "yaml" or example.is_command else UNCOVERED


EXAMPLES = {example: coverage_of(example) for page in PAGES for example in examples(page)}


def examples_with(*kinds):
    return [example for example, coverage in EXAMPLES.items() if isinstance(coverage, kinds)]


def param_for(value, *covered):
    return pytest.param(
        value, id=str(value), marks=[pytest.mark.slow] * any(EXAMPLES[example].slow for example in covered)
    )


def commands_of(page):
    return [example for example in examples_with(With) if example.page == page and example.is_command]


COMMANDS = {page: commands_of(page) for page in PAGES if commands_of(page)}


@pytest.fixture
def reader(tmp_path, tiny_model, monkeypatch):
    """A working folder with the tiny `config.yaml`, and the files that the pages name."""
    with Reader(tmp_path, tiny_model) as instance:
        for name, text in (
            USER_FILES | {"mine.py": USER_CODE, "sums.jsonl": (tmp_path / "train.jsonl").read_text()}
        ).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        for source, target in (("examples", "."), ("examples", "examples"), ("configs", "configs")):
            shutil.copytree(ROOT / source, tmp_path / target, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        yield instance


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory, tiny_model):
    """A finished run whose rewards are 0 or 1, as the quickstart's are."""
    with Reader(tmp_path_factory.mktemp("quickstart"), tiny_model) as instance:
        (instance.folder / "right.py").write_text(USER_FILES["right.py"])
        instance.run(
            "explorer.reward=right.py:reward", "explorer.truncated_reward=0", "operators=[mask_response_truncated]"
        )
        return instance.run_dir


def merge_into_config(example, config):
    """Merge a YAML block into the tiny config, or replace that config if the block is a whole one."""
    block = yaml.safe_load(example.text)
    settings = {} if "run_dir" in block else yaml.safe_load(config.read_text())
    settings.pop("tasks" if "tasks" in block else None, None)
    for key, value in block.items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    config.write_text(yaml.safe_dump(settings))
    return config


def arguments_of(example):
    """Return a `rollbook` command's name and its parsed arguments."""
    _, name, *rest = example.words
    return name, typer.main.get_command(app).commands[name].make_context(name, rest).params


def query(run_dir, sql):
    with open_buffer(f"sqlite:///{Path(run_dir).resolve()}/book.db") as buffer:
        return buffer.query(sql)


def assert_contains(actual, expected):
    """Check that every value of a YAML block is in the dumped config. A file's path may have become absolute."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected or str(actual).endswith(f"/{expected}")


def check_result(command, arguments, printed):
    """Compare what a command printed and wrote with the contents of the run that it was given."""
    run = arguments.get("run")
    records = "SELECT group_id, episode_id, response FROM experiences ORDER BY 1, 2"
    match command:
        case "init":
            assert load_config(Path(arguments["folder"], "config.yaml")).explorer.reward
        case "sql" if len(run) > 1:
            assert all(name in printed for name in run)
        case "sql":
            rows = query(run[0], arguments["query"])
            assert len(printed.splitlines()) > len(rows)
            for row in rows:
                assert all(column in printed for column in row)
                assert all(value in printed for value in row.values() if isinstance(value, str) and value.isalnum())
        case "status":
            assert "step      4 of 4, finished" in printed
        case "show":
            episodes = query(run, f"SELECT episode_id FROM experiences WHERE group_id = '{arguments['group']}'")
            assert episodes and re.findall(r"^episode (\S+):", printed, re.M) == [row["episode_id"] for row in episodes]
        case "doctor":
            serious, warnings = (len(re.findall(f"^{level} ", printed, re.M)) for level in ("SERIOUS", "warning"))
            assert f"checks: {serious} serious, {warnings} warning(s)." in printed
        case "compare":
            assert "held-out task(s) in common" in printed
        case "apply":
            training_records = query(run, "SELECT 1 FROM experiences WHERE split = 'train'")
            assert f"the {len(training_records)} training records" in printed
            if arguments["into"]:
                assert query(arguments["into"], records) == query(run, records)
        case "replay":
            log = "SELECT DISTINCT step FROM training_log ORDER BY step"
            assert query(arguments["into"], log) == query(run, log)
            assert any(Path(arguments["into"], "model").iterdir())
        case "export":
            file = Path(arguments["file"])
            if file.suffix == ".parquet":
                rows = pyarrow.parquet.read_table(file).to_pylist()
                assert len(rows) == len(query(run, records))
            else:
                rows = [json.loads(line) for line in file.read_text().splitlines()]
                assert rows and all(row["messages"][-1]["role"] == "assistant" for row in rows)
            assert f"Wrote {len(rows)} row(s)" in printed
        case "save":
            assert all(Path(arguments["folder"], name).is_file() for name in ("model.safetensors", "README.md"))
        case "import":
            assert query(run, records) == query("runs/quickstart", records)
        case _:
            pytest.fail(f"Add a check of the result of `rollbook {command}`.")


def test_the_config_reference_is_current():
    assert Path("docs/config.md").read_text() == runpy.run_path("docs/config_reference.py")["page"]()


def test_the_python_reference_is_current_and_has_every_public_name():
    page = python_reference.page()
    assert Path("docs/python_api.md").read_text() == page
    sections = dict(re.findall(r"^## `(\S+)`\n(.*?)(?=^## |\Z)", page, re.MULTILINE | re.DOTALL))
    pinned = Path("tests/surface/public.txt").read_text()
    for path in set(re.findall(r"^python ([\w.]+)", pinned, re.MULTILINE)):
        module = max((name for name in sections if path.startswith(f"{name}.")), key=len)
        name, _, member = path.removeprefix(f"{module}.").partition(".")
        assert f"### `{name}`" in sections[module], path
        assert member in ("", "__call__") or re.search(rf"[`.]{member}`", sections[module]), path


def test_a_public_name_without_a_docstring_fails_the_python_reference():
    with pytest.raises(ValueError, match=r"Reader\.command is public, so it needs a docstring"):
        python_reference.docstring(Reader.command, "Reader.command")


@pytest.mark.slow
def test_the_table_of_gpu_memory_agrees_with_the_trainers_plan():
    from docs import memory_table

    page = memory_table.page()
    assert Path("docs/gpu.md").read_text() == page
    assert all(page.count(f"| {name} |") == 2 for name in memory_table.MODELS)


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    source = "".join(path.read_text() for path in ROOT.glob("rollbook/**/*.py"))
    source = re.sub(r'"\n +f?"', "", source)  # This joins the pieces of a long string.
    prose = re.sub(r"`[^`]*`", "", Path("docs/troubleshooting.md").read_text()).replace("\n", " ")
    quotes = re.findall(r'"([^"]+)"', prose)
    assert quotes and [quote for quote in quotes if quote not in source] == []


def test_the_readme_links_to_every_page():
    readme = Path("README.md").read_text()
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in readme] == []


@pytest.mark.parametrize("page", [Path(page) for page in PAGES], ids=str)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith("docs/")])
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", Path(page).read_text())
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "rollbook" / path).exists()] == []


def test_every_example_has_a_test():
    missing = [f"{example}: {example.text[:60]}" for example, coverage in EXAMPLES.items() if coverage is UNCOVERED]
    missing += [
        str(example) for example in examples_with(With) if example.language != "yaml" and not example.is_command
    ]
    assert not missing, "Give each of these a RunBy or Needs line in COVERAGE"


def test_each_line_of_the_table_has_its_example_and_its_test():
    for (page, text), coverage in COVERAGE.items():
        assert any(text in example.text for example in examples(page)), (page, text)
        if getattr(coverage, "test", None):
            source = source_of(coverage.test)
            reads_page = f'blocks("{page}"' in source or f'examples("{page}"' in source
            assert reads_page or not isinstance(coverage, RunBy), f"{coverage.test} does not read {page}"


def test_a_new_example_is_found_and_counts_as_uncovered():
    page = "- a\n  ```python\n  x = 1\n  ```\n```sh\n# b\nA=1 rollbook sql \\\n c && ls\n```\n```\n$ pwd\n/\n```\n"
    code, command, *others = parsed = list(examples("new.md", page))
    assert (code.text, command.words) == ("x = 1\n", ["rollbook", "sql", "c"])
    assert [(example.line, example.text) for example in others] == [(7, "ls"), (11, "pwd")]
    assert [coverage_of(example) is UNCOVERED for example in parsed] == [True, False, True, True]


@pytest.mark.parametrize(
    "example", [param_for(example, example) for example in examples_with(With) if example.language == "yaml"]
)
def test_a_yaml_block_trains(example, reader):
    reader.run_small(merge_into_config(example, reader.config), *reader.prepare(EXAMPLES[example]))
    assert "Traceback" not in reader.output()


@pytest.mark.parametrize("page", [param_for(page, *commands) for page, commands in COMMANDS.items()])
def test_a_pages_commands_run_in_order(page, reader, quickstart):
    shutil.copytree(quickstart, "runs/quickstart")
    for example in COMMANDS[page]:
        name, arguments = arguments_of(example)
        overrides = reader.prepare(EXAMPLES[example])
        output = reader.folder / f"{name}.out"
        output.write_text("")
        if name in ("run", "explore", "train"):
            reader.run_small(arguments["config"], *(arguments["overrides"] or ()), *overrides, command=name)
            continue
        process = reader.command(*example.words[1:], *overrides, *["--port", "0"] * (name == "view"))
        if name == "view":
            address = until(lambda output=output: re.search(r"http://\S+", output.read_text()))[0]
            assert Viewer(address, process.pid).sql("SELECT max(step) FROM training_log")["rows"] == [[4]]
            continue
        process.join(90)
        printed = output.read_text()
        is_serious = name == "doctor" and "SERIOUS" in printed
        assert process.exitcode == int(is_serious), f"{example}\n{printed}"
        assert "Traceback" not in printed, example
        check_result(name, arguments, printed)


@pytest.mark.parametrize(
    "example",
    [item for item in examples_with(RunBy, Needs) if item.language == "yaml" and EXAMPLES[item] != TUTORIAL],
    ids=str,
)
def test_a_yaml_block_that_does_not_train_here_is_valid(example, reader):
    config = load_config(merge_into_config(example, reader.config))
    assert_contains(config.model_dump(mode="json"), yaml.safe_load(example.text))


@pytest.mark.parametrize(
    "example",
    [example for example in examples_with(Needs) if example.is_command or example.words[:1] == ["make"]],
    ids=str,
)
def test_a_command_that_does_not_run_here_is_valid(example, reader):
    if not example.is_command:
        recipe = subprocess.check_output([*example.words, "--dry-run"], cwd=ROOT, text=True)
        assert {"demo": "run configs/quickstart.yaml", "test": "pytest"}[example.words[1]] in recipe
        return
    _, arguments = arguments_of(example)
    config = load_config(Path(arguments["config"]), arguments["overrides"] or ()).model_dump(mode="json")
    for override in arguments["overrides"] or ():
        key, _, value = override.partition("=")
        setting = config
        for part in key.split("."):
            setting = setting[part]
        assert (setting["name"] if isinstance(setting, dict) else setting) == yaml.safe_load(value)


def test_the_rows_with_images_are_read(tmp_path):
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


@pytest.mark.slow
def test_the_python_example_runs(tiny_model, tmp_path, monkeypatch):
    [opening], (training, reading) = blocks("README.md", "python"), blocks("docs/python.md", "python")
    assert opening == training
    monkeypatch.chdir(tmp_path)
    code = training.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)).replace('"steps": 30', '"steps": 2')
    exec(code + reading, names := {})
    assert len(names["rewards"]) == 2 and (names["run"].model_dir / "model.safetensors").is_file()


def test_the_serving_query_runs(tmp_path):
    with open_buffer(f"sqlite:///{tmp_path}/book.db") as buffer:
        assert buffer.query(blocks("docs/serving.md", "sql")[0]) == []


def test_the_math_example_runs():
    [example] = blocks("docs/math_reward.md", "python")
    assert "assert math(" in example
    exec(example, {})


def test_the_records_example_runs(tiny_model):
    names = {}
    exec(blocks("docs/data.md", "python")[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)), names)
    [record] = names["group"].experiences
    assert (record.prompt, record.response, record.action_mask.sum()) == ("1+1", "2", 2)  # The EOS is trained too.


def test_the_sampler_example_runs():
    names = {}
    exec(blocks("docs/curriculum.md", "python")[0], names)
    mixed, solved = (names["by_spread"](None, [rewards], np.random.default_rng(0)) for rewards in ([0, 1], [1, 1]))
    assert mixed == pytest.approx(solved + 1)


def test_the_operator_example_runs(project):
    assert blocks("docs/operators.md", "python")[0] == Path("examples/operators.py").read_text()
    operators = yaml.safe_load(
        blocks("docs/operators.md", "yaml")[0].replace(" operators.py", " examples/operators.py")
    )
    project.run(f"operators={operators['operators']}", "trainer.steps=10")
    assert sum(project.metric("operator/drop_short/dropped").values()) > 0
    changed = project.query("SELECT raw_reward - reward AS taken FROM experiences WHERE info LIKE '%repeats%'")
    assert {round(row["taken"], 6) for row in changed} == {0.25}


def test_the_workflow_tool_and_reward_examples_run(project):
    mine = project.folder / "mine.py"
    mine.write_text(USER_CODE)

    def setting(page, number, key):
        block = [block for block in blocks(page, "yaml") if f"{key}:" in block][number]
        return yaml.safe_load(block.replace("mine.py", str(mine)))["explorer"][key]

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
    queries = [sql for block in blocks("docs/sql.md", "sql") for sql in block.split(";") if sql.strip()]
    assert all(project.query(sql) for sql in queries)
