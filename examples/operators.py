from rollbook import Experience


def drop_short(experiences: list[Experience]) -> list[Experience]:
    return [e for e in experiences if len(e.response) > 3]


class PenalizeRepeats:
    """Take `amount` off the reward of a reply that uses one character for over a quarter of its length."""

    def __init__(self, amount: float = 0.5) -> None:
        self.amount = amount

    def __call__(self, experiences: list[Experience]) -> list[Experience]:
        return [self.rescore(e) for e in experiences]

    def rescore(self, e: Experience) -> Experience:
        most = max(map(e.response.count, e.response), default=0)
        if e.reward is None or most <= len(e.response) / 4:
            return e
        return e.replace(reward=e.reward - self.amount, info=e.info | {"repeats": most})
