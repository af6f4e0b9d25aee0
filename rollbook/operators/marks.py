"""Tie the copies that operators make to the record as generated. `replace` carries the mark along."""

import numpy as np

from rollbook.experience import Experience

_MARK = "_origin"


def marked(record: Experience, position: int) -> Experience:
    copy = record.replace()
    vars(copy)[_MARK] = position, record
    return copy


def origin(copy: object) -> tuple[int, Experience] | None:
    """The position in its group of the record that `copy` came from, and that record."""
    return vars(copy).get(_MARK) if isinstance(copy, Experience) else None


def sampled_tokens(record: Experience) -> int:
    """How many tokens the policy chose, however many of them an operator has masked since."""
    _, generated = origin(record) or (0, record)
    return int(np.count_nonzero(generated.action_mask))
