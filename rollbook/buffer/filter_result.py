"""What operators made of a group. It is stored beside the records, which stay as generated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.buffer.serialization import decode_frame, edges_to_mask, encode_frame, mask_to_edges
from rollbook.experience import Experience, values_equal

CHANGEABLE = ("reward", "priority", "info", "action_mask")


@dataclass(frozen=True)
class FilterResult:
    records: Sequence[Experience]  # every record of the group, as operators left it
    dropped_by: Sequence[str | None]  # for each record
    group_dropped_by: str | None  # set when no record is left
    priority: float
    tally: Mapping[str, float]
    signature: str  # names the operators and settings behind this verdict

    def pack(self, generated: Sequence[Experience]) -> bytes:
        """For each record, null if it is dropped, or else the fields that changed."""
        pairs = zip(generated, self.records, self.dropped_by, strict=True)
        return encode_frame([None if reason else _changes(before, after) for before, after, reason in pairs])


def apply_filter_result(packed: bytes, generated: Sequence[Experience]) -> dict[int, Experience]:
    """The records that a packed verdict keeps, changed as it says, by their position in the group."""
    kept = {}
    for position, (record, changes) in enumerate(zip(generated, decode_frame(packed)[0], strict=True)):
        if changes is None:
            continue
        if "action_mask" in changes:  # In a new dictionary, so that the expanded masks do not pile up in the list.
            changes = changes | {"action_mask": edges_to_mask(changes["action_mask"], len(record.tokens))}
        kept[position] = record.replace(**changes) if changes else record
    return kept


def changed_fields(before: Experience, after: Experience) -> dict[str, Any]:
    """The new value of each field that operators changed."""
    return {
        name: getattr(after, name)
        for name in CHANGEABLE
        if not values_equal(getattr(before, name), getattr(after, name))
    }


def _changes(before: Experience, after: Experience) -> dict[str, Any]:
    changes = changed_fields(before, after)
    if "action_mask" in changes:
        changes["action_mask"] = mask_to_edges(after.action_mask).tolist()
    return changes
