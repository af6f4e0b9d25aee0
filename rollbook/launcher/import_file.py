"""Add a file to a buffer, for `rollbook import`. Exported records are stored as they are; a dataset is tokenized."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollbook.buffer.write import GroupInsert
from rollbook.config import Config
from rollbook.config.loader import make_config
from rollbook.config.schema import Columns, TaskSet
from rollbook.data import import_records, readers
from rollbook.data.columns import normalize_keys
from rollbook.data.dataset import TaskDataset
from rollbook.data.episode_rows import EpisodeRow, group_rows
from rollbook.data.sft import check_template, tokenize_example
from rollbook.errors import ConfigError
from rollbook.experience import Group
from rollbook.launcher import run_dir, starting_model


@dataclass
class ImportReport:
    groups: int  # in the file
    new_groups: int = 0  # that the buffer did not hold yet
    too_long: int = 0  # dataset rows with more than `max_tokens` tokens
    max_tokens: int = 0


def import_file(file: Path, run: str, overrides: Sequence[str], report_dataset: Callable[[str], None]) -> ImportReport:
    """Store the file's groups in RUN. `report_dataset` gets a description of a dataset before it is tokenized."""
    _, first_row = next(readers.read_rows(file), ("", {}))
    columns = normalize_keys(first_row).keys()
    if not columns or columns & {"tokens", "action_mask"}:
        if overrides:
            raise ConfigError(f"{file} holds whole records, to which no setting applies.")
        group_count = import_records.validate_file(file)
        with run_dir.open_for_import(run) as storage:
            return ImportReport(group_count, import_records.store_groups(import_records.read_groups(file), storage))
    config = _import_config(run, overrides)
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", file.stem)[:50]
    task_set = TaskSet(name=name, path=file.resolve(), **config.tasks.model_dump(include={*Columns.model_fields}))
    dataset = TaskDataset(task_set, "preference" if "rejected" in columns or task_set.rejected_key else "sft")
    report_dataset(dataset.report)
    return _import_dataset(dataset, run, config)


def _import_dataset(dataset: TaskDataset, run: str, config: Config) -> ImportReport:
    from rollbook.policy.pretrained import load_tokenizer

    groups = group_rows(dataset)
    with starting_model.temporary(config) as loadable:
        tokenizer, max_tokens = load_tokenizer(loadable.model)
    check_template(dataset, tokenizer, max_tokens)
    report = ImportReport(len(groups), max_tokens=max_tokens)

    def tokenized(row: EpisodeRow) -> Group:
        task = dataset[row.index]
        # The fingerprint tells apart two files with the same name, and makes a repeated import a no-op.
        example = tokenize_example(task, f"{task.id}:{dataset.fingerprint[-12:]}", tokenizer, max_tokens)
        report.too_long += any(record.truncate_status for record in example.experiences)
        return row.label(example)

    def tokenized_groups() -> Iterator[GroupInsert]:
        for members in groups:
            examples = [tokenized(row) for row in members]
            records = [record for example in examples for record in example.experiences]
            yield GroupInsert(Group(id=examples[0].id, experiences=records), source=dataset.settings.name)

    with run_dir.open_for_import(run) as storage:
        report.new_groups = import_records.store_groups(tokenized_groups(), storage)
    return report


def _import_config(run: str, overrides: Sequence[str]) -> Config:
    """Build a config from the run's model settings, if it has any, and the overrides."""
    model = (run_dir.saved_settings(run) or {}).get("model", {})
    if not model.get("path") and not any(override.startswith("model.path=") for override in overrides):
        raise ConfigError("A dataset's rows need a tokenizer. Add model.path=NAME for the model that you will train.")
    for override in overrides:
        if not override.startswith(("model.", "tasks.")):
            raise ConfigError(f"import accepts only settings under model and tasks, not '{override}'.")
    return make_config({"run_dir": str(Path.cwd()), "model": model}, overrides)
