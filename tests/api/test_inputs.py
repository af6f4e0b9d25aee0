"""How `rollbook.train` stores rows and objects, without starting a run."""

import functools
import json
import re
import subprocess
import sys
import threading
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
from rollbook.data.task_sampler import RunDatasets
from rollbook.errors import ConfigError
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


def test_the_plugin_file_changes_with_the_code_and_not_with_the_session(tmp_path):
    def plugin_text(source):
        spec = stored(tmp_path, explorer={"reward": defined_in_a_cell(source)})["explorer.reward"]
        return Path(spec.rpartition(":")[0]).read_text()

    source = "LIMIT = 5\ndef short(text): return len(text) < LIMIT\nreward = lambda response, task: short(response)"
    assert plugin_text(source) == plugin_text(f"\n\n{source}")
    assert len({plugin_text(source.replace(*edit)) for edit in [("", ""), ("5", "6"), ("<", ">")]}) == 3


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
