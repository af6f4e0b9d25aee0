"""An operator takes one group's records and returns the ones to train on. The rest are stored as dropped."""

from rollbook import Experience


def drop_short(experiences: list[Experience], characters: int = 1) -> list[Experience]:
    return [record for record in experiences if len(record.response.strip()) >= characters]
