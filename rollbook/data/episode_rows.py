"""Read the `reward`, `episode_id` and `group_id` columns of an imported dataset, and put its rows into groups."""

import contextlib
import hashlib
import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, replace

from rollbook.data import readers
from rollbook.data.columns import normalize_name
from rollbook.data.dataset import DETECTION_ROWS, TaskDataset, column_value
from rollbook.data.delimited import DecimalCommas
from rollbook.errors import ConfigError
from rollbook.experience import MAX_GROUP_RECORDS, Group, Task, require_finite


@dataclass(frozen=True, slots=True)
class EpisodeRow:
    index: int  # in the dataset
    reward: float | None = None
    episode_id: str | None = None

    def label(self, example: Group) -> Group:
        """Return the row's tokenized example with the row's reward and episode id, where it has them."""
        labels = {"reward": self.reward, "episode_id": self.episode_id}
        changes = {name: value for name, value in labels.items() if value is not None}
        return replace(example, experiences=[record.replace(**changes) for record in example.experiences])


def group_rows(dataset: TaskDataset) -> list[list[EpisodeRow]]:
    """Return the rows of each group. Preference pairs, and rows that cannot be given a reward, are a group each."""
    first = dataset[0]
    columns = {re.sub(r"[ -]", "_", normalize_name(column)): column for column in (*first.row, *first.with_nulls)}
    if first.answer or not columns.keys() & {"reward", "episode_id"}:
        return [[EpisodeRow(index)] for index in range(len(dataset))]

    def cell(task: Task, name: str) -> object:
        return column_value(task.row, columns.get(name, name))

    first_rewards = (cell(task, "reward") for task in itertools.islice(dataset, DETECTION_ROWS))
    decimal_commas = DecimalCommas.detect(readers.delimiter_of(dataset.settings.path, ["reward"]), first_rewards)
    groups: dict[object, list[EpisodeRow]] = defaultdict(list)
    episode_ids: set[str] = set()
    for index, task in enumerate(dataset):
        if (group_id := cell(task, "group_id")) is not None:
            members = groups[str(group_id)]
        else:
            members = groups[_prompt_hash(task) if "reward" in columns else index]
        try:
            reward = _reward(cell(task, "reward"), decimal_commas)
            members.append(EpisodeRow(index, reward, _new_episode_id(cell(task, "episode_id"), episode_ids)))
            if len(members) > MAX_GROUP_RECORDS:
                raise ValueError(f"its group has over {MAX_GROUP_RECORDS:,} rows. Split it with a group_id column")
        except ValueError as error:
            raise ConfigError(f"{dataset.source_name}, row {index + 1}: {error}.") from error
    return list(groups.values())


def _reward(cell: object, decimal_commas: DecimalCommas | None) -> float | None:
    if isinstance(cell, str):  # CSV has only text.
        with contextlib.suppress(ValueError):
            cell = float(str(decimal_commas.convert(cell)) if decimal_commas else cell)
    return None if cell is None else require_finite("reward", cell)


def _new_episode_id(cell: object, taken: set[str]) -> str | None:
    if cell is None:
        return None
    if (episode_id := str(cell)) in taken:
        raise ValueError(f"an earlier row has the episode_id {episode_id!r:.80} too. A row is one whole episode")
    taken.add(episode_id)
    return episode_id


def _prompt_hash(task: Task) -> bytes:
    """Return a hash of what comes before the row's first trained response."""
    prompt = itertools.takewhile(
        lambda message: message["role"] != "assistant" or message.get("weight") == 0, task.prompt
    )
    return hashlib.sha256(ascii([[sorted(message.items()) for message in prompt], task.tools]).encode()).digest()
