"""Preference pairs over the sums: the right answer alone, against a wordy wrong one."""

import json
from collections.abc import Iterator
from pathlib import Path


def pairs(split: str) -> Iterator[dict[str, str]]:
    for row in map(json.loads, (Path(__file__).parent.parent / "sums" / f"{split}.jsonl").read_text().splitlines()):
        yield {"prompt": row["question"], "chosen": row["answer"], "rejected": f"Perhaps {int(row['answer']) + 1}."}
