"""How `rollbook.train` stores rows and objects, without starting a run."""

import functools
import importlib
import json
import re
import subprocess
import sys
import threading
import types
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import rollbook
from rollbook import plugins
from rollbook.api.inputs import Inputs, flatten
from rollbook.config import load_config
from rollbook.data.readers import read_rows
from rollbook.data.task_sampler import RunDatasets
from rollbook.errors import ConfigError
from rollbook.launcher.user_code import digest_file, record_edits
from rollbook.trainer.algorithms.grpo import GRPO

ROWS = [{"question": "1+1", "answer": 2, "hint": None}, {"question": "é+1", "answer": 3, "hint": "x"}]


def stored(folder, **settings):
    return dict(Inputs(folder).store(list(flatten(settings))))


def config_for(folder, **settings):
    return load_config(None, list(stored(folder, run_dir=folder, model={"path": "name"}, **settings).items()))


def defined_in_a_cell(source):
    exec(source, namespace := {"__name__": "__main__"})
    return namespace["reward"]


def test_every_kind_of_table_is_stored_as_the_same_rows(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    transformed = datasets.Dataset.from_dict({"index": [0, 1]}).with_transform(
        lambda batch: {name: [ROWS[index][name] for index in batch["index"]] for name in ROWS[0]}
    )
    tables = [
        ROWS,
        iter(ROWS),
        [row | {"answer": np.int64(row["answer"])} for row in ROWS],
        pd.DataFrame(ROWS),
        pa.Table.from_pylist(ROWS),
        dataset,
        dataset.with_format("numpy"),
        dataset.select([1, 0]).select([1, 0]),
        dataset.to_iterable_dataset(),
        transformed,
    ]
    [path] = {stored(tmp_path, tasks={"path": table})["tasks.path"] for table in tables}
    assert list(map(json.loads, Path(path).read_text().splitlines())) == ROWS


def test_images_are_found_in_memory_and_by_a_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (image := Image.new("RGB", (4, 4), "red")).save("red.png")
    rows = [{"prompt": "Color?", "answer": "red.png", "image": source} for source in ("red.png", image)]
    from_arrow = datasets.Dataset.from_list(rows[1:])
    by_path, in_memory = next(iter(RunDatasets.read(config_for(tmp_path / "run", tasks={"path": rows}))))
    [from_dataset] = next(iter(RunDatasets.read(config_for(tmp_path / "run", tasks={"path": from_arrow}))))
    assert by_path.prompt[0]["content"][0]["image"] == str(tmp_path / "red.png")
    assert by_path.answer == "red.png"
    for task in (in_memory, from_dataset):
        assert task.prompt[0]["content"][0]["image"].startswith("data:;base64,iVBOR")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": {"path": []}}, "tasks.path has no rows"),
        ({"tasks": {"path": [ROWS[0], 5]}}, "Row 2 of tasks.path must be a dictionary"),
        ({"tasks": {"eval_path": [{"prompt": object()}]}}, "Row 1 of tasks.eval_path cannot be stored"),
        ({"tasks": {"path": {"train": ROWS, "test": ROWS}}}, "Pass one split"),
        ({"model": {"path": object()}}, "save_pretrained"),
        ({"explorer": {"reward": {"name": len, "parser": str.split}}}, "functools.partial"),
        ({"reward_funcs": [len]}, "Unknown key 'reward_funcs'. Did you mean 'explorer.reward'"),
        ({"buffer": {"storage": object()}}, "cannot be an object"),
        (
            {"explorer": {"reward": ["math", lambda response, task, lock=threading.Lock(): 0]}},  # noqa: B008
            "reward, given for explorer.reward, cannot be sent .* It uses `lock`",
        ),
    ],
)
def test_a_bad_argument_is_named(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        stored(tmp_path, **settings)
    assert not list(tmp_path.glob("inputs/*"))


def test_a_list_of_files_is_not_taken_for_prompts(tmp_path):
    (file := tmp_path / "train.jsonl").touch()
    with pytest.raises(ConfigError, match="For several files"):
        stored(tmp_path, tasks={"path": [str(file)]})


def test_objects_keep_their_names_options_and_shared_state(tmp_path):
    calls = []

    def lookup(word: str) -> str:
        calls.append(word)
        return word

    def scaled(response, task, scale):
        return scale * len(calls)

    class Flat(GRPO):
        pass

    config = config_for(
        tmp_path,
        explorer={
            "reward": [functools.partial(scaled, scale=3), lambda response, task: 1, lambda completions, **_: [2]],
            "workflow": {"name": "tool_agent", "tools": [lookup]},
        },
        operators=[lambda experiences: experiences],
        trainer={"algorithm": Flat(kl_coef=0.5)},
    )
    labels = {(kind, plugins.label(kind, spec)) for kind, spec in config.components()}
    assert {("reward", "scaled"), ("reward", "reward"), ("reward", "reward_2"), ("operator", "operator")} < labels
    assert plugins.build("algorithm", config.trainer.algorithm).kl_coef == 0.5
    assert plugins.adapt_reward(config.explorer.reward[2], None)["name"] == "trl"
    plugins.build("tool", config.explorer.workflow["tools"][0])("word")
    assert plugins.build("reward", config.explorer.reward[0])("", None) == 3
    built_in = stored(tmp_path, trainer={"algorithm": GRPO(kl_coef=0.5)})
    assert built_in == {"trainer.algorithm": {"name": "grpo", "kl_coef": 0.5}}


CELL = """
import functools, re
LIMIT, PATTERN, WORDS = 5, re.compile("tag"), {"yes", "no"}
class Scale:
    factor = 2
@functools.cache
def depth(n): return n and depth(n - 1) + 1
def reward(response, task, *, bonus=7):
    is_good = len(response) < LIMIT or PATTERN.match(response) or response in WORDS or response in {"this", "that"}
    return is_good * Scale.factor * depth(3) + bonus
"""


def digest_of(folder, reward):
    plugin, _, name = stored(folder, explorer={"reward": reward})["explorer.reward"].rpartition(":")
    return digest_file(Path(plugin), name).read_text()


def test_the_digest_changes_with_the_code_and_not_with_the_session(tmp_path):
    edits = [("5", "6"), ("<", ">"), ("tag", "gap"), ("yes", "ja"), ("that", "it"), ("= 2", "= 4"), ("=7", "=8")]
    sources = [CELL, f"\n\n{CELL}", CELL.replace("+ 1", "- 1"), *(CELL.replace(*edit) for edit in edits)]
    digests = [digest_of(tmp_path, defined_in_a_cell(source)) for source in sources]
    assert digests[0] == digests[1] and len(set(digests)) == len(sources) - 1


def test_an_edit_to_an_imported_module_is_reported_for_its_component_only(tmp_path, monkeypatch):
    (source := tmp_path / "edited_rewards.py").write_text("def score(response, task): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    components = {"reward": importlib.import_module("edited_rewards").score, "workflow": lambda chat, task: None}
    digests = []
    storage = types.SimpleNamespace(write=lambda _, by_name: digests.append(by_name) or [])
    for _ in range(2):
        record_edits(config_for(tmp_path, tasks={"path": ROWS}, explorer=components), "explorer", None, storage)
        source.write_text("def score(response, task): return 2")
    assert {name for name, _ in digests[0].items() - digests[1].items()} == {"reward/score"}


def test_a_cached_function_of_a_cell_is_sent_with_its_code(tmp_path):
    config = config_for(tmp_path, explorer={"reward": defined_in_a_cell(CELL)})
    assert plugins.build("reward", config.explorer.reward)("", None) == 13


def test_an_unpicklable_variable_is_found_through_a_helper(tmp_path):
    cell = "import threading\nclient = threading.Lock()\nask = lambda: client\nreward = lambda response, task: ask()"
    with pytest.raises(ConfigError, match="It uses `ask`, which uses `client`"):
        stored(tmp_path, explorer={"reward": defined_in_a_cell(cell)})


def test_json_features_and_nested_nulls_are_read_alike_from_memory_and_from_disk(tmp_path):
    parts = [{"type": "text", "text": "b"}]
    rows = [
        {"prompt": [{"role": "user", "content": "a"}], "answer": "x", "info": {"hint": None, "level": 1}},
        {"prompt": [{"role": "user", "content": parts}], "answer": {"y": None}, "info": {"hint": "h"}},
    ]
    features = {
        "prompt": datasets.List({"role": datasets.Value("string"), "content": datasets.Json()}),
        "answer": datasets.Json(),
        "info": {"hint": datasets.Value("string"), "level": datasets.Value("int64")},
    }
    dataset = datasets.Dataset.from_list(rows, datasets.Features(features))
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    in_memory = Path(stored(tmp_path, tasks={"path": dataset})["tasks.path"])
    for source in (in_memory, tmp_path / "rows.parquet", {"name": "huggingface", "path": str(tmp_path / "saved")}):
        first, second = (row for _, row in read_rows(source))
        assert [first, second] == [rows[0] | {"info": {"level": 1}}, rows[1]]
        assert [first | first.with_nulls, second | second.with_nulls] == list(dataset)


def test_a_refused_call_keeps_the_inputs_that_its_error_names(tmp_path):
    inputs = Inputs(tmp_path)
    paths = dict(inputs.store([("tasks.path", ROWS), ("tasks.eval_path", ROWS[:1])]))
    inputs.discard_if_unused(f"This starts one: rollbook run config.yaml tasks.path={paths['tasks.path']}")
    assert [Path(path).exists() for path in paths.values()] == [True, False]


@pytest.mark.slow
def test_a_mistake_raises_its_message_and_leaves_no_inputs(tmp_path):
    with pytest.raises(rollbook.RollbookError, match=re.escape("Did you mean 'trainer.steps'?")) as raised:
        rollbook.train("name", ROWS, lambda response, task: 1, run_dir=tmp_path, steps=3, wait=False)
    assert "Traceback" not in str(raised.value)
    assert not list(tmp_path.glob("inputs/*"))


def test_the_package_imports_the_api_only_when_it_is_used():
    script = "import sys, rollbook; print({'rollbook.api', 'pyarrow', 'cloudpickle', 'torch'} & sys.modules.keys())"
    script += "; sys.argv[1:] = ['--version']; import runpy; runpy.run_module('rollbook', run_name='__main__')"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == f"set()\nrollbook {rollbook.__version__}\n"
