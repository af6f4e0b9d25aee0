from pathlib import Path

import pytest

from rollbook import RollbookError, plugins
from rollbook.config import Config, load_config
from rollbook.config.resume import resume_invariants

MINIMAL = "run_dir: out\nmodel: {path: some/model}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/mine.py").write_text(
        "def keep(experiences, least=0):\n    return [least]\n"
        "class Keep:\n    def __init__(self, least):\n        self.least = least\n"
    )
    (tmp_path / "project/broken.py").write_text("\nimport not_installed\n")
    monkeypatch.chdir(tmp_path)

    def load(text="", *overrides):
        Path("project/config.yaml").write_text(MINIMAL + text)
        return load_config(Path("project/config.yaml"), overrides)

    return load


def test_inputs_are_relative_to_the_file_and_the_rest_to_the_working_folder(load, tmp_path):
    config = load("tasks: {path: a.jsonl}\noperators: [mine.py:keep]", "tasks.eval_path=b.jsonl", "buffer.url=file://c")
    assert (config.tasks.path, config.tasks.eval_path) == (tmp_path / "project/a.jsonl", tmp_path / "b.jsonl")
    assert (config.run_dir, config.model.path) == (tmp_path / "out", "some/model")
    assert config.operators == [f"{tmp_path}/project/mine.py:keep"]
    assert (config.buffer.storage, config.buffer.url) == ("file", f"file://{tmp_path}/c")


def test_overrides_reach_keys_and_the_options_of_components(load):
    overrides = ["trainer.learning_rate=1e-5", "trainer.algorithm.kl_coef=0.1", "buffer.where=response LIKE '%: #%'"]
    config = load("operators:\nsync:\n", *overrides, "run_dir=007", "explorer.stop=['\\n', END]")
    assert (config.trainer.learning_rate, config.trainer.algorithm) == (1e-5, {"name": "grpo", "kl_coef": 0.1})
    assert (config.buffer.where, config.run_dir.name, config.explorer.stop[1]) == (
        "response LIKE '%: #%'",
        "007",
        "END",
    )


def test_staleness_follows_the_interval_unless_it_is_set(load):
    cases = [[], ["sync.interval=3"], ["sync.max_staleness=null"], ["sync.interval=3", "sync.max_staleness=4"]]
    assert [load("", *overrides).sync.max_staleness for overrides in cases] == [0, 2, None, 4]


def test_a_users_function_and_class_take_options(load):
    config = load("operators: [{name: mine.py:keep, least: 3}, {name: mine.py:Keep, least: 4}]")
    function, instance = (plugins.build("operator", spec) for spec in config.operators)
    assert (function([]), instance.least) == ([3], 4)


def test_spelling_a_component_otherwise_is_no_change_of_settings(load):
    one, other = (load("", f"trainer.algorithm={name}") for name in ("GRPO", "{name: grpo}"))
    assert resume_invariants(one, "trainer") == resume_invariants(other, "trainer")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {stepz: 3}", "Unknown key 'trainer.stepz'. Did you mean 'trainer.steps'"),
        ("trainer: {group_size: 3}", "Did you mean 'explorer.group_size'"),
        ("traner: {}", "Did you mean 'trainer'"),
        ("trainer: {steps: many}", "trainer.steps: .*integer.*'many'"),
        ("trainer: {steps: true}", "trainer.steps: expected a number"),
        ("explorer: {truncated_reward: .nan}", "explorer.truncated_reward: .*finite"),
        ("trainer: {algorithm: gpro}", "no algorithm named 'gpro'. Did you mean 'grpo'"),
        ("trainer: {algorithm: {name: grpo, kl_cof: 1}}", "Did you mean 'kl_coef'"),
        ("operators: [{name: mine.py:keep, lest: 1}]", "Did you mean 'least'"),
        ("operators: [mine.py:Keep]", "missing a required argument: 'least'"),
        ("operators: [mine.py:kep]", "has no 'kep'. Did you mean 'keep'"),
        ("operators: [missing.py:keep]", "Cannot load .*missing.py"),
        ("operators: [broken.py:keep]", r"not_installed.*broken\.py, line 2"),
        ("operators: [{least: 1}]", "Write the operator as a name"),
        ("sync: {interval: 4, max_staleness: 2}", "max_staleness must be at least interval - 1 = 3"),
        ("buffer: {capacity: 1}", "capacity must be at least trainer.groups_per_step"),
        ("buffer: {storage: file, url: 'sqlite:///x'}", "url must start with file://"),
        ("seed: 1\nseed: 2", "line 4 .*'seed' appears twice"),
        ("seed: [", "not valid YAML"),
        ("seed:\xa01\ntrainer: {}", "Line 3 has a no-break space"),
        ("trainer:\n\tsteps: 1", "Line 4 has a tab"),
        ("a: &a [*a]", "nested over 32 deep"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested over 32 deep"),
        ("#" * 2**20, "larger than 1 MiB"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(RollbookError, match=message):
        load(text)


def test_a_number_with_an_exponent_reaches_a_users_component_as_a_number(load):
    assert load("operators: [{name: mine.py:keep, least: 1e-3}]").operators[0]["least"] == 0.001


def test_a_source_that_names_its_prompt_inherits_no_template():
    sources = [{"name": "a", "path": "a"}, {"name": "b", "path": "b", "prompt_key": "text"}]
    config = Config(run_dir="x", model={"path": "x"}, tasks={"prompt_template": "{q}", "sources": sources})
    assert [(source.prompt_key, source.prompt_template) for source in config.train_sets()] == [
        (None, "{q}"),
        ("text", None),
    ]
