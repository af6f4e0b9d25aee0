"""What helps a newcomer to write a config: other systems' keys, short forms of datasets, and the JSON Schema."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from docs import config_reference
from rollbook import plugins
from rollbook.config import Config, foreign_keys, load_config
from rollbook.config.json_schema import json_schema_text
from rollbook.data.task_sampler import RunDatasets
from rollbook.errors import ConfigError
from rollbook.utils import yaml12


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("run_dir: run\nmodel: {path: some/model}\n")
    return path


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("trainer.lr", "trainer.learning_rate"),
        ("trainer.kl_coef", "trainer.algorithm.kl_coef"),
        ("trainer.max_steps", "trainer.steps"),
        ("learning_rate", "trainer.learning_rate"),
        ("explorer.num_generations", "explorer.group_size"),
        ("actor_rollout_ref.rollout.n", "explorer.group_size"),
        ("actor_rollout_ref.rollout.val_kwargs.n", "evaluation.samples"),
        ("algorithm.repeat_times", "explorer.group_size"),
        ("buffer.batch_size", "trainer.groups_per_step"),
        ("model.model_path", "model.path"),
        ("explorer.rollout_model.tensor_parallel_size", "explorer.engine.tensor_parallel_size"),
        ("evaluation.max_tokens", "evaluation.max_response_tokens"),
        ("trainer.stpes", "trainer.steps"),
    ],
)
def test_another_systems_key_is_answered_with_ours_and_not_blamed_on_the_file(file, theirs, ours):
    with pytest.raises(ConfigError, match=f"^On the command line: Unknown key .* Did you mean '{ours}'"):
        load_config(file, [f"{theirs}=1"])


def test_every_key_that_is_suggested_exists():
    keys = set(plugins._dotted_keys(Config))
    for ours in {*foreign_keys._BY_WHOLE_KEY.values(), *foreign_keys._BY_LAST_PART.values()}:
        assert ours in keys or ours.rpartition(".")[0] in keys - set(Config.model_fields), ours


def test_each_mistake_is_blamed_on_where_it_was_made(file):
    file.write_text(file.read_text() + "trainer: {steps: many}\n")
    with pytest.raises(ConfigError) as refusal:
        load_config(file, ["explorer.group_size=0"])
    places = {line.split(": ")[1]: line.split(": ")[0] for line in str(refusal.value).splitlines()}
    assert places == {"trainer.steps": f"In {file}", "explorer.group_size": "On the command line"}


def test_another_systems_whole_config_is_pointed_to_the_converter(file):
    file.write_text("model_name_or_path: a/b\noutput_dir: out\nnum_generations: 4\n")
    with pytest.raises(ConfigError, match=r"a config for TRL\. Convert it with: rollbook init DIR --from"):
        load_config(file)


def test_a_saved_dataset_folder_gives_training_and_held_out_tasks_different_splits(file, tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_list([{"prompt": name, "answer": "1"}]) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(tmp_path / "saved")
    file.write_text(file.read_text() + "tasks: {path: saved, eval_path: saved}\n")
    assert [dataset[0].prompt for dataset in RunDatasets.read(load_config(file))] == ["train", "test"]


@pytest.mark.parametrize(
    ("text", "is_on_hub"),
    [("org/name", True), ("org/name-v1.5", True), ("data/a.jsonl", False), ("here/a", False), ("./org/name", False)],
)
def test_a_hub_name_is_told_from_a_missing_file(file, tmp_path, text, is_on_hub):
    (tmp_path / "here").mkdir()
    file.write_text(file.read_text() + f"tasks: {{path: {text}}}\n")
    hub = {"name": "huggingface", "path": text, "split": "train"}
    assert load_config(file).tasks.path == (hub if is_on_hub else tmp_path / text)


def test_the_json_schema_accepts_every_shipped_config_and_marks_a_misspelt_key():
    assert config_reference.SCHEMA.read_text() == json_schema_text()
    validator = jsonschema.Draft202012Validator(json.loads(json_schema_text()))
    for path in [*Path("configs").rglob("*.yaml"), *Path("examples").rglob("*.yaml")]:
        validator.validate(yaml.load(path.read_text(), yaml12.Loader))
    config = {"run_dir": "a", "model": {"path": "b"}, "launcher": "ray", "sync": None}
    assert validator.is_valid(config)
    assert not validator.is_valid(config | {"trainer": {"stpes": 1}})
    assert not validator.is_valid(config | {"explorer": {"group_size": 0}})
