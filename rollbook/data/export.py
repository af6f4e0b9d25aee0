"""`rollbook export`: stored records as whole rows, or as the SFT and preference data that TRL loads."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rollbook.buffer import read
from rollbook.buffer.read import StoredGroup
from rollbook.buffer.storages.base import Storage
from rollbook.data import record_format, writers
from rollbook.data.chat_formats import Message, stored_conversation
from rollbook.data.writers import Row
from rollbook.errors import ConfigError
from rollbook.experience import Experience, episode_positions, episode_reward
from rollbook.operators.pipeline import failure_reason
from rollbook.utils import atomic_io
from rollbook.utils.rounding import same_reward

Episode = Sequence[Experience]


@dataclass
class Exported:
    rows: int = 0
    guarded: int = 0  # CSV cells of training text that gained an apostrophe
    left_out: Counter[str] = field(default_factory=Counter)  # by what they are


def export(storage: Storage, path: Path, layout: str, where: str | None) -> Exported:
    """Write the file whole or not at all, holding a few groups at a time."""
    format, done = writers.format_of(path), Exported()
    if path.exists() or path.is_symlink():
        raise ConfigError(f"{path} exists already, and nothing is overwritten. Name a new file.")
    flat = format == "csv"  # which has no lists, so it takes TRL's plain-text form
    columns = {
        "records": record_format.COLUMNS,
        "sft": dict.fromkeys(("prompt", "completion"), str) if flat else {"messages": "messages"},
        "preference": dict.fromkeys(("prompt", "chosen", "rejected"), str if flat else "messages"),
    }[layout]

    def rows() -> Iterator[Row]:
        for stored, positions in _selected(storage, where):
            if layout == "records":
                own: Iterable[Row] = record_format.rows_of(stored, sorted(positions))
            else:
                usable = _usable(stored, positions, flat, layout == "sft", done.left_out)
                own = _sft(usable, flat) if layout == "sft" else _preference(usable, flat, done.left_out)
            for row in own:
                done.rows += 1
                if flat and layout != "records":
                    done.guarded += sum(map(writers.is_guarded, row.values()))
                yield row
        if not done.rows:
            why = ", ".join(f"{count:,} {what}" for what, count in done.left_out.items())
            raise ConfigError(f"There is nothing to export: {f'left out were {why}' if why else 'no record matches'}.")

    with atomic_io.atomic_path(path, overwrite=False) as partial:
        writers.write(partial, format, columns, rows())
    return done


def _selected(storage: Storage, where: str | None) -> Iterator[tuple[StoredGroup, set[int]]]:
    matches = read.matching_records(storage, where or "1 = 1")
    while positions := dict(itertools.islice(matches, read.PAGE)):
        for page in read.pages(storage, positions):
            yield from ((stored, positions[stored.seq]) for stored in page if stored.group)


def _usable(
    stored: StoredGroup, positions: set[int], flat: bool, imitated: bool, left_out: Counter[str]
) -> list[Episode]:
    """The whole episodes that have a matching record and are fit to learn from."""
    usable: list[Episode] = []
    for own in episode_positions(stored.generated):
        if positions.isdisjoint(own):
            continue
        episode = [stored.judged[position] for position in own]
        first = episode[0]
        faults = {
            "held-out episodes": stored.evaluation,
            "episodes that were cut off or failed": failure_reason(episode),
            "episodes with images or other inputs": any(record.inputs for record in episode),
            "episodes without text": not (first.prompt and episode[-1].response and len(first.tokens)),
            "written conversations of several turns": len(episode) == 1 and first.info.get("num_turns", 0) > 2,
            "rejected replies of written pairs": imitated and first.logprobs is None and first.reward == 0,
            "episodes of several turns, which CSV cannot hold": flat and len(episode) > 1,
        }
        if fault := next((name for name, present in faults.items() if present), None):
            left_out[fault] += 1
        else:
            usable.append(episode)
    return usable


def _sft(usable: list[Episode], flat: bool) -> Iterator[Row]:
    for messages in map(stored_conversation, usable):
        if flat:
            yield {"prompt": messages[0]["content"], "completion": messages[1]["content"]}
        else:
            yield {"messages": messages}


def _preference(usable: list[Episode], flat: bool, left_out: Counter[str]) -> Iterator[Row]:
    """For each first prompt of a group, its best episode against its worst."""
    by_prompt: dict[str, list[tuple[float, list[Message]]]] = {}
    for episode in usable:
        if (reward := episode_reward(episode)) is None:
            left_out["episodes that were not judged"] += 1
        else:
            by_prompt.setdefault(episode[0].prompt, []).append((reward, stored_conversation(episode)))
    for rivals in by_prompt.values():
        low, worst = min(rivals, key=lambda rival: rival[0])
        high, best = max(rivals, key=lambda rival: rival[0])
        if same_reward(low, high) or worst == best:
            left_out["groups with no better and worse episode"] += 1
            continue
        row = {"prompt": best[:1], "chosen": best[1:], "rejected": worst[1:]}
        yield {name: messages[0]["content"] for name, messages in row.items()} if flat else row
