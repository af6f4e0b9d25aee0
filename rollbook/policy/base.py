"""What the trainer and weight sync need of a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from rollbook.experience import Experience

if TYPE_CHECKING:
    import torch


class PolicyOutput(NamedTuple):
    """For each token on some records' masks, one record after another."""

    logprobs: "torch.Tensor"
    entropy: "torch.Tensor | None" = None
    distribution: "torch.Tensor | None" = None  # the logprobs of all actions, where those are few
    hidden: "torch.Tensor | None" = None  # a language model's state before each token, if asked for with `hidden=True`


class Policy(Protocol):
    """What the trainer and weight sync need of a model, whether it reads text, images or a game's state.

    They also use what a language model has beyond this: `dtype`, `hidden_size` for a value head, `layers` for sharding,
    `enable_gradient_checkpointing`, `apply_cpu_kernels`, and `vocabulary` for written examples.
    """

    module: "torch.nn.Module"

    def validate_record(self, record: Experience) -> str | None:
        """Why this record cannot be scored, in a word or two, or None if it can."""

    def micro_batches(self, records: Sequence[Experience], budget: int) -> list[list[int]]:
        """The records' positions, split so that each part computes about `budget` tokens at most."""

    def score(self, records: Sequence[Experience], entropy: bool = False) -> PolicyOutput:
        """One micro-batch under the current weights."""

    def save(self, folder: Path) -> None:
        """Write the model in the form that its users load."""
