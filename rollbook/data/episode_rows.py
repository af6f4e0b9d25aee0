"""Read the `reward`, `episode_id` and `group_id` columns of an imported dataset, and put its rows into groups."""

import contextlib
import hashlib
import itertools
from collections import defaultdict
from dataclasses import dataclass, replace

from rollbook.data.columns import normalize_name
from rollbook.data.dataset import TaskDataset, column_value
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
    """Return the rows of each group. Preference pairs, and rows of a dataset without `reward`, are a group each."""
    first = dataset[0]
    columns = set(map(normalize_name, [*first.row, *first.with_nulls]))
    if first.answer or not columns & {"reward", "episode_id"}:
        return [[EpisodeRow(index)] for index in range(len(dataset))]
    groups: dict[object, list[EpisodeRow]] = defaultdict(list)
    episode_ids: set[str] = set()
    for index, task in enumerate(dataset):
        members = groups[_group_key(task) if "reward" in columns else index]
        try:
            members.append(EpisodeRow(index, _reward(task), _new_episode_id(task, episode_ids)))
            if len(members) > MAX_GROUP_RECORDS:
                raise ValueError(f"its group has over {MAX_GROUP_RECORDS:,} rows. Split it with a group_id column")
        except ValueError as error:
            raise ConfigError(f"{dataset.source_name}, row {index + 1}: {error}.") from error
    return list(groups.values())


def _reward(task: Task) -> float | None:
    cell = column_value(task.row, "reward")
    if isinstance(cell, str):  # CSV has only text.
        with contextlib.suppress(ValueError):
            cell = float(cell)
    return None if cell is None else require_finite("reward", cell)


def _new_episode_id(task: Task, taken: set[str]) -> str | None:
    if (cell := column_value(task.row, "episode_id")) is None:
        return None
    if (episode_id := str(cell)) in taken:
        raise ValueError(f"an earlier row has the episode_id {episode_id!r:.80} too. A row is one whole episode")
    taken.add(episode_id)
    return episode_id


def _group_key(task: Task) -> str | bytes:
    """Return the row's `group_id`, or else a hash of what comes before its first trained response."""
    if (group_id := column_value(task.row, "group_id")) is not None:
        return str(group_id)
    prompt = itertools.takewhile(
        lambda message: message["role"] != "assistant" or message.get("weight") == 0, task.prompt
    )
    return hashlib.sha256(ascii([[sorted(message.items()) for message in prompt], task.tools]).encode()).digest()
