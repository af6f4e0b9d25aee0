"""Preference pairs for the sums dataset. The bare correct answer is chosen, and a wordy wrong one is rejected."""

import json
from collections.abc import Iterator
from pathlib import Path


def pairs(split: str) -> Iterator[dict[str, str]]:
    path = Path(__file__).parent.parent / "sums" / f"{split}.jsonl"
    for row in map(json.loads, path.read_text().splitlines()):
        yield {"prompt": row["question"], "chosen": row["answer"], "rejected": f"Perhaps {int(row['answer']) + 1}."}
