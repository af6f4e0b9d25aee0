"""Configs are YAML 1.2, hold no variables, and are written so that they read back the same."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rollbook import RollbookError
from rollbook.config import load_config, run_folder
from rollbook.launcher import run_dir
from rollbook.utils import yaml12
from tests.config.test_config import load  # noqa: F401

LOOK_ALIKES = ["010", "089", "1e-3", "1:30", "no", "on", "0o17", "1_000", "+.5", "2026-01-31", "=", "<<", "~", "\x85"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("010", 10), ("-010", -10), ("089", 89), ("0o17", 15), ("0x1F", 31), ("1e-3", 0.001), ("+.5", 0.5)],
        *[("1.", 1.0), ("-.inf", float("-inf")), ("TRUE", True), ("false", False), ("~", None), ("", None)],
        *((text, text) for text in ("1:30", "1:30.5", "no", "NO", "on", "y", "0b11", "1_000", "2026-01-31", "=", "<<")),
    ],
)
def test_scalars_follow_the_core_schema(text, value):
    parsed = yaml.load(f"key: {text}", yaml12.Loader)["key"]
    assert (parsed, type(parsed)) == (value, type(value))


def test_files_and_overrides_are_read_alike(load):  # noqa: F811
    in_file = load("seed: 010\nexplorer: {stop: [no, 1:30]}\ntasks: {shuffle: yes, answer_key: on}")
    overridden = load("", "seed=010", "explorer.stop=[no, 1:30]", "tasks={shuffle: yes, answer_key: on}")
    assert in_file == overridden
    assert (in_file.seed, in_file.explorer.stop) == (10, ["no", "1:30"])
    assert (in_file.tasks.shuffle, in_file.tasks.answer_key) == (True, "on")


def test_merge_keys_still_work(load):  # noqa: F811
    assert load("explorer: &shared {temperature: 0.5}\nevaluation: {<<: *shared}").evaluation.temperature == 0.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {steps: 1:30}", "trainer.steps: .*integer.*'1:30'"),
        ("seed: !!int many", "does not fit its !!tag"),
        ("operators: [{name: mine.py:keep, least: off}]", "option least is the string 'off'"),
        ("operators: [{name: mine.py:keep, least: 1_000}]", "option least is the string '1_000'"),
        ("explorer: {reward: {name: trl, function: {name: mine.py:keep, least: no}}}", "option least is the string"),
        ("explorer: {workflow: {name: environment, env: {name: argparse:Namespace, wet: no}}}", "option wet is the"),
        ("explorer: {engine: {name: vllm, arguments: {enforce_eager: no}}}", "option enforce_eager is the string"),
    ],
)
def test_a_value_from_yaml_1_1_is_refused_where_text_would_be_misread(load, text, message):  # noqa: F811
    with pytest.raises(RollbookError, match=message):
        load(text)


@given(st.lists(st.text("0189ox.eE+-:_ ntruY~\n\x85\u2028") | st.text() | st.floats(allow_nan=False) | st.integers()))
def test_what_is_written_reads_back_the_same_in_both_versions(values):
    text = yaml12.dump(values + LOOK_ALIKES)
    assert yaml.load(text, yaml12.Loader) == yaml.safe_load(text) == values + LOOK_ALIKES


def test_a_runs_config_reads_back_the_same_from_this_release_and_the_last(load):  # noqa: F811
    config = load(yaml12.dump({"explorer": {"stop": LOOK_ALIKES[:-1]}}).partition("---\n")[2])
    run_dir.make_folder(config)
    run_dir.write_config(config)
    path = config.run_dir / "config.yaml"
    assert load_config(path) == config
    path.write_text(run_folder.HEADER + yaml.safe_dump(config.model_dump(mode="json")))
    assert "- 089\n" in path.read_text() and load_config(path) == config


@pytest.mark.parametrize(
    "override",
    [
        *("run_dir=${SCRATCH}/a", "run_dir=$SCRATCH/a", "run_dir=runs/${now:%H %M}", "run_dir=runs/$(date +%F)"),
        *("model.path=${oc.env:MODEL}", "model.chat_template=${HOME}/t.jinja", "tasks.path=${DATA}/my tasks.csv"),
        *("buffer.url=sqlite:///$HOME/b.db", "buffer.url=postgresql://me:${PW}@db/b", "trainer.steps=${STEPS}"),
        *("tasks.sources=[{name: a, path: '${DATA}/a.csv'}]", "explorer.reward=${CODE}/r.py:f"),
        "operators=[{name: mine.py:keep, least: '${LEAST}'}]",
        *("run_dir=runs/${1}", "run_dir=runs/${{ env.NAME }}"),
    ],
)
def test_a_variable_is_refused(load, override):  # noqa: F811
    with pytest.raises(RollbookError, match=r"holds the variable \$"):
        load("", override)


def test_a_variable_is_refused_in_a_file_unless_it_is_the_name_of_an_existing_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.yaml").write_text("run_dir: ${OUT}/a\nmodel: {path: some/model}")
    with pytest.raises(RollbookError, match=r"run_dir holds the variable \$\{OUT\}"):
        load_config(Path("config.yaml"))
    Path("${OUT}/a").mkdir(parents=True)
    assert load_config(Path("config.yaml")).run_dir == tmp_path / "${OUT}/a"


def test_templates_prompts_and_sql_keep_their_dollar_signs(load):  # noqa: F811
    template, where = "${{price}}${x}{{messages}}", "response LIKE '%${x}%'"
    config = load(
        "explorer:\n  stop: ['${x}']\n  workflow: {name: single_turn, system_prompt: '${question}'}\n"
        "operators: [{name: mine.py:keep, least: 'Write ${name} in a shell'}]",
        *(f"model.chat_template={template}", f"buffer.where={where}", "buffer.url=postgresql://me:pa$word@db/b"),
    )
    assert (config.model.chat_template, config.buffer.where, config.explorer.stop) == (template, where, ["${x}"])
    assert config.explorer.workflow["system_prompt"] == "${question}"
