from rollbook import Experience


def drop_short(experiences: list[Experience]) -> list[Experience]:
    return [record for record in experiences if len(record.response) > 3]


class PenalizeRepeats:
    """Subtracts `amount` from the reward if one character makes up over a quarter of the response."""

    def __init__(self, amount: float = 0.5) -> None:
        self.amount = amount

    def __call__(self, experiences: list[Experience]) -> list[Experience]:
        return [self.rescore(record) for record in experiences]

    def rescore(self, record: Experience) -> Experience:
        repeats = max(map(record.response.count, record.response), default=0)
        if record.reward is None or repeats <= len(record.response) / 4:
            return record
        return record.replace(reward=record.reward - self.amount, info=record.info | {"repeats": repeats})
