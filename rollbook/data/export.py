"""`rollbook export`: writes stored records as whole rows, or as the SFT and preference data that TRL loads."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rollbook.buffer import read
from rollbook.buffer.read import StoredGroup
from rollbook.buffer.storages.base import Storage
from rollbook.data import Row, record_format, writers
from rollbook.data.transcripts import Transcript, transcripts_of
from rollbook.errors import ConfigError
from rollbook.experience import Experience, episode_positions, episode_reward
from rollbook.operators.tracking import failure_reason
from rollbook.utils import atomic_io
from rollbook.utils.rounding import same_reward
from rollbook.utils.text import sanitize_text

Episode = Sequence[Experience]
Episodes = Iterator[tuple[Episode, list[Transcript]]]


@dataclass
class ExportReport:
    rows: int = 0
    escaped_cells: int = 0  # CSV cells of SFT or preference text that got a leading apostrophe
    left_out: Counter[str] = field(default_factory=Counter)  # skipped episodes and groups, by description


def export(storage: Storage, path: Path, layout: str, where: str | None) -> ExportReport:
    """Write the matching records to a new file, which appears only once it is complete. Few groups are in memory."""
    file_format = writers.format_of(path)
    if path.exists() or path.is_symlink():
        raise ConfigError(f"{path} exists already, and nothing is overwritten. Name a new file.")
    is_csv = file_format == "csv"  # CSV has no lists, so it gets TRL's plain-text format instead of messages.
    sides = ("prompt", "chosen", "rejected")
    columns: dict[str, writers.Columns] = {
        "records": record_format.COLUMNS,
        "sft": {"prompt": str, "completion": str} if is_csv else {"messages": "messages", "tools": "json"},
        "preference": dict.fromkeys(sides, str) if is_csv else {**dict.fromkeys(sides, "messages"), "tools": "json"},
    }
    report = ExportReport()

    def rows() -> Iterator[Row]:
        for stored, positions in _matching_groups(storage, where):
            if layout == "records":
                group_rows = record_format.to_rows(stored, sorted(positions))
            else:
                episodes = _usable_episodes(stored, positions, layout, file_format, report)
                group_rows = _sft_rows(episodes, is_csv) if layout == "sft" else _pair_rows(episodes, is_csv, report)
            for row in group_rows:
                report.rows += 1
                if is_csv and layout != "records":
                    report.escaped_cells += sum(map(writers.needs_apostrophe, row.values()))
                yield row
        if not report.rows:
            skipped = ", ".join(f"{count:,} {description}" for description, count in report.left_out.items())
            cause = f"the export skipped {skipped}" if skipped else "no record matches"
            raise ConfigError(f"There is nothing to export: {cause}.")

    with atomic_io.atomic_path(path, overwrite=False) as partial:
        writers.write(partial, file_format, columns[layout], rows())
    return report


def _matching_groups(storage: Storage, where: str | None) -> Iterator[tuple[StoredGroup, set[int]]]:
    """Yield each group that has a matching record, with the positions of those records."""
    matches = read.matching_records(storage, where or "1 = 1")
    while positions := dict(itertools.islice(matches, read.PAGE_SIZE)):
        for page in read.pages(storage, positions):
            yield from ((stored, positions[stored.group_pk]) for stored in page if stored.group)


def _usable_episodes(
    stored: StoredGroup, matching_positions: set[int], layout: str, file_format: str, report: ExportReport
) -> Episodes:
    """Yield the whole episodes that have a matching record and can be trained on as text, and count the others."""
    for positions in episode_positions(stored.generated):
        if matching_positions.isdisjoint(positions):
            continue
        episode = [stored.filtered[position] for position in positions]
        first, transcripts = episode[0], transcripts_of(episode)
        is_written = len(episode) == 1 or first.logprobs is None
        turn_count = first.info.get("num_turns")  # One record may hold several turns. A workflow may put any JSON here.
        joins_turns = is_written and isinstance(turn_count, int | float) and turn_count > 2
        keys = {key for transcript in transcripts for message in transcript.messages for key in message}
        reasons_to_skip = {
            "held-out episodes": stored.evaluation,
            "truncated or failed episodes": failure_reason(episode),
            "episodes with images or other inputs": any(record.inputs for record in episode),
            "episodes without text": not (first.prompt and episode[-1].response and len(first.tokens)),
            "multi-turn examples that were stored without their roles": joins_turns and first.message_layout is None,
            "rejected responses of DPO pairs": layout == "sft" and first.logprobs is None and first.reward == 0,
            "multi-turn episodes, which CSV cannot hold": file_format == "csv" and (len(episode) > 1 or joins_turns),
            "episodes whose messages have calls or reasoning in fields, which only JSON Lines can hold": (
                file_format != "jsonl" and keys & {"tool_calls", "reasoning_content"}
            ),
            "episodes that rewrote their history": layout == "preference" and len(transcripts) > 1,
        }
        if reason := next((description for description, applies in reasons_to_skip.items() if applies), None):
            report.left_out[reason] += 1
        else:
            yield episode, transcripts


def _sft_rows(episodes: Episodes, is_csv: bool) -> Iterator[Row]:
    for episode, transcripts in episodes:
        if is_csv:
            yield {"prompt": sanitize_text(episode[0].prompt), "completion": sanitize_text(episode[0].response)}
        else:
            yield from (
                {"messages": transcript.weighted_messages(), **_tools(transcript)} for transcript in transcripts
            )


def _pair_rows(episodes: Episodes, is_csv: bool, report: ExportReport) -> Iterator[Row]:
    """For each distinct first prompt in a group, yield its best episode as chosen and its worst as rejected."""
    by_prompt: dict[str, list[tuple[float, Episode, Transcript]]] = defaultdict(list)
    for episode, [transcript] in episodes:
        if (reward := episode_reward(episode)) is None:
            report.left_out["episodes without a reward"] += 1
        else:
            prompt = json.dumps([transcript.messages[: transcript.responses[0]], transcript.tools])
            by_prompt[prompt].append((reward, episode, transcript))
    for candidates in by_prompt.values():
        min_reward, [rejected, *_], worst = min(candidates, key=lambda candidate: candidate[0])
        max_reward, [chosen, *_], best = max(candidates, key=lambda candidate: candidate[0])
        if same_reward(min_reward, max_reward) or worst == best:
            report.left_out["groups with no better and worse episode"] += 1
        elif is_csv:
            texts = {"prompt": chosen.prompt, "chosen": chosen.response, "rejected": rejected.response}
            yield {name: sanitize_text(text) for name, text in texts.items()}
        else:
            start = best.responses[0]
            sides = {"chosen": best.weighted_messages()[start:], "rejected": worst.weighted_messages()[start:]}
            yield {"prompt": best.messages[:start], **sides, **_tools(best)}


def _tools(transcript: Transcript) -> Row:
    return {"tools": transcript.tools} if transcript.tools else {}
