"""Give each rank only its share of a batch.

Rank 0 alone holds the batch, so it computes the advantages and the loss weights, and plans the micro-batches. The other
ranks get an outline of the batch, with a few numbers for each record, and then the records of their own micro-batches.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar, cast

import numpy as np

from rollbook.experience import Experience, Group, construct_unchecked, token_count
from rollbook.policy.base import Policy
from rollbook.trainer.algorithms.base import Algorithm
from rollbook.trainer.dist_context import DistContext, MicroBatches
from rollbook.utils.token_arrays import after_zeros

T = TypeVar("T")

_BLANK = Experience(tokens=np.zeros(1, np.int32), action_mask=np.zeros(1, np.bool_), finish_reason="stop")


class _RecordOutline(NamedTuple):
    length: int
    trained_length: int
    reward: float | None
    episode_id: str | None
    turn: int
    logprobs: np.ndarray | None  # the sampler's, of the trained tokens

    @classmethod
    def of(cls, record: Experience, with_logprobs: bool) -> Self:
        mask = record.action_mask
        logprobs = record.logprobs[mask] if with_logprobs and record.logprobs is not None else None
        return cls(len(mask), int(np.count_nonzero(mask)), record.reward, record.episode_id, record.turn, logprobs)

    def placeholder(self) -> Experience:
        """Return a record without content, whose last tokens are the trained ones."""
        untrained = self.length - self.trained_length
        fields = {
            "tokens": after_zeros(self.length, np.zeros(0, np.int32)),
            "action_mask": after_zeros(untrained, np.broadcast_to(True, self.trained_length)),
            "logprobs": None if self.logprobs is None else after_zeros(untrained, self.logprobs),
            "reward": self.reward,
            "episode_id": self.episode_id,
            "turn": self.turn,
        }
        return construct_unchecked(Experience, vars(_BLANK) | fields)


def distribute(groups: Sequence[Group], algorithm: Algorithm, dist: DistContext) -> Sequence[Group]:
    """Return rank 0's groups there, and on the other ranks the same groups with placeholders for their records."""
    if not dist.is_sharded or _is_stateful(algorithm):
        return dist.broadcast_object(groups)
    outlines = []
    for group in groups if dist.rank == 0 else ():
        # Every rank computes a coupled loss over the whole batch, and so needs all of the sampler's logprobs.
        records = [_RecordOutline.of(record, algorithm.coupled) for record in group.experiences]
        outlines.append((type(group), group.id, records))
    outlines = dist.broadcast_object(outlines)
    if dist.rank == 0:
        return groups
    return [
        group_class(id=group_id, experiences=[record.placeholder() for record in records])
        for group_class, group_id, records in outlines
    ]


def from_whole_batch(compute: Callable[[], T], algorithm: Algorithm, dist: DistContext) -> T:
    """Return, on every rank, the result of a call to the algorithm that reads whole records."""
    if _is_stateful(algorithm):
        return compute()
    return cast(T, dist.broadcast_object(compute() if dist.rank == 0 else None))


def _is_stateful(algorithm: Algorithm) -> bool:
    """Such an algorithm's loss may read what its `credit` has noted, so every rank runs that on the whole batch."""
    return bool(algorithm.__private_attributes__)


def deal(records: list[Experience], policy: Policy, max_tokens: int, dist: DistContext) -> MicroBatches:
    """Return this rank's micro-batches, and put their records into `records`, in place of any placeholders.

    Records without a trained token are left out. A rank with an empty micro-batch gets the shortest record, as padding.
    """
    shares = []
    if dist.rank == 0:
        positions = [position for position, record in enumerate(records) if record.action_mask.any()]
        trained = [records[position] for position in positions]
        micro_batches = dist.balance_tokens(lambda size: policy.micro_batches(trained, size), max_tokens)
        if dist.is_sharded:  # Sequences longer than a micro-batch should run on different ranks at the same time.
            micro_batches.sort(key=lambda indices: -max(token_count(trained[index]) for index in indices))
        padding = sorted(positions, key=lambda position: token_count(records[position]))[:1]
        for share in dist.shards([[positions[index] for index in indices] for indices in micro_batches]):
            needed = {position: records[position] for micro_batch in share for position in micro_batch or padding}
            shares.append((share, needed))
    share, needed = dist.scatter_objects(shares)
    for position, record in needed.items():
        records[position] = record
    return share
