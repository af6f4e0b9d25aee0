"""`rollbook import`: whole records as they are, or a dataset's rows through the model's tokenizer."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollbook.buffer.write import GroupInsert
from rollbook.config import Config
from rollbook.config.loader import make_config
from rollbook.config.schema import Columns, TaskSet
from rollbook.data import import_records, readers
from rollbook.data.columns import normalize_keys
from rollbook.data.dataset import TaskDataset
from rollbook.data.sft import check_template, group_of
from rollbook.errors import ConfigError
from rollbook.launcher import run_dir


def fill(file: Path, run: str, overrides: Sequence[str]) -> None:
    _, first_row = next(readers.rows_of(file), ("", {}))
    columns = normalize_keys(first_row).keys()
    if not columns or columns & {"tokens", "action_mask"}:
        if overrides:
            raise ConfigError(f"{file} holds whole records, to which no setting applies.")
        count = import_records.check(file)
        with run_dir.open_for_import(run) as storage:
            new = import_records.store(import_records.entries_of(file), storage)
    else:
        count, new = _fill_from_dataset(file, run, _config(run, overrides), "rejected" in columns)
    known = f" {count - new:,} were there already, and are unchanged." if new < count else ""
    print(f"Stored {new:,} group(s).{known}")


def _fill_from_dataset(file: Path, run: str, config: Config, has_pairs: bool) -> tuple[int, int]:
    from rollbook.policy.pretrained import load_tokenizer

    name = re.sub(r"[^A-Za-z0-9_.-]", "_", file.stem)[:50]
    settings = TaskSet(name=name, path=file.resolve(), **config.tasks.model_dump(include={*Columns.model_fields}))
    tasks = TaskDataset(settings, "preference" if has_pairs or settings.rejected_key else "sft")
    print(tasks.report)
    vocabulary, limit = load_tokenizer(config.model)
    check_template(tasks, vocabulary)
    too_long = 0

    def entries() -> Iterator[GroupInsert]:
        nonlocal too_long
        for task in tasks:
            # The digest keeps two files of one name apart, and makes a second import of one file a no-op.
            group = group_of(task, f"{task.id}:{tasks.fingerprint[-12:]}", vocabulary, limit)
            too_long += any(record.truncate_status for record in group.experiences)
            yield GroupInsert(group)

    with run_dir.open_for_import(run) as storage:
        new = import_records.store(entries(), storage)
    if too_long:
        print(f"{too_long:,} row(s) are longer than {limit:,} tokens. They are stored whole, and will not train.")
    return len(tasks), new


def _config(run: str, overrides: Sequence[str]) -> Config:
    """The run's model settings, if it has any, under the overrides."""
    model = (run_dir.settings_of(run) or {}).get("model", {})
    if not model.get("path") and not any(each.startswith("model.path=") for each in overrides):
        raise ConfigError(
            "A dataset's rows need a tokenizer. Add model.path=NAME, for the model that will train on them."
        )
    if odd := [each for each in overrides if not each.startswith(("model.", "tasks."))]:
        raise ConfigError(f"import takes settings under model and tasks, not '{odd[0]}'.")
    return make_config({"run_dir": str(Path.cwd()), "model": model}, overrides)
