"""The result of running the operators on a group. It is stored beside the records, which stay as generated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.buffer.serialization import decode_frame, edges_to_mask, encode_frame, mask_to_edges
from rollbook.experience import Experience, token_count, values_equal

CHANGEABLE_FIELDS = ("reward", "priority", "info", "action_mask")  # The fields of a record that an operator may change.


@dataclass(frozen=True)
class FilterResult:
    """Which of a group's records the operators dropped, and how they changed the others."""

    records: Sequence[Experience]  # Every record of the group, dropped or not, with the operators' changes.
    dropped_by: Sequence[str | None]  # The reason why each record was dropped, or None if it was kept.
    group_dropped_by: str | None  # The reason why the group was dropped, if no record was kept.
    priority: float
    metric_sums: Mapping[str, float]  # What the group adds to the sums behind the rollout and operator metrics.
    signature: str  # A hash of the operators and settings that produced this result.

    def pack(self, generated: Sequence[Experience]) -> bytes:
        """Serialize the result as a list that holds each record's changed fields, or null for a dropped record."""
        triples = zip(generated, self.records, self.dropped_by, strict=True)
        return encode_frame([None if reason else _changes_as_json(before, after) for before, after, reason in triples])


def apply_filter_result(packed: bytes, generated: Sequence[Experience]) -> dict[int, Experience]:
    """Apply a packed `FilterResult` to a group's records. Return the kept records by their position in the group."""
    kept = {}
    all_changes, _ = decode_frame(packed)
    for position, (record, changes) in enumerate(zip(generated, all_changes, strict=True)):
        if changes is None:
            continue
        if "action_mask" in changes:  # A new dictionary keeps the expanded masks from piling up in `all_changes`.
            changes = changes | {"action_mask": edges_to_mask(changes["action_mask"], token_count(record))}
        kept[position] = record.replace(**changes) if changes else record
    return kept


def changed_fields(before: Experience, after: Experience) -> dict[str, Any]:
    """Return the new value of each field that the operators changed in a record."""
    names = [name for name in CHANGEABLE_FIELDS if not values_equal(getattr(before, name), getattr(after, name))]
    return {name: getattr(after, name) for name in names}


def _changes_as_json(before: Experience, after: Experience) -> dict[str, Any]:
    changes = changed_fields(before, after)
    if "action_mask" in changes:
        changes["action_mask"] = mask_to_edges(after.action_mask).tolist()
    return changes
