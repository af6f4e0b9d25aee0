"""An operator takes one group's records and returns those to keep. What it leaves out stays stored, as dropped."""

from rollbook import Experience


def drop_short(experiences: list[Experience], characters: int = 1) -> list[Experience]:
    return [e for e in experiences if len(e.response.strip()) >= characters]
