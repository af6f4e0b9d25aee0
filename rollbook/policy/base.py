"""The interface that the trainer and weight sync need of a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeGuard

from rollbook.experience import Experience, Group

if TYPE_CHECKING:
    import torch

    from rollbook.policy.causal_lm import LanguagePolicy


class PolicyOutput(NamedTuple):
    """A policy's results, with one row for each token on the records' action masks, one record after another."""

    logprobs: "torch.Tensor"
    entropy: "torch.Tensor | None" = None
    distribution: "torch.Tensor | None" = None  # the logprobs of all actions, if there are few
    hidden: "torch.Tensor | None" = None  # a language model's last hidden state before each token


class Policy(Protocol):
    """A model that can be trained, whether it reads text, images or a game's state.

    The features that only a `LanguagePolicy` has, such as SFT data and a value head, are behind `is_language_model`.
    """

    module: "torch.nn.Module"
    dtype: "torch.dtype"  # the compute precision

    @property
    def tokenizer(self) -> object | None:
        """The tokenizer of a language model. Any other policy has None."""

    def validate_record(self, record: Experience) -> str | None:
        """Return None if the record can be scored, or else a short reason, which is stored as `dropped_by`."""

    def micro_batches(self, records: Sequence[Experience], max_tokens: int, /) -> list[list[int]]:
        """Split the records' positions into micro-batches that each compute about `max_tokens` tokens at most."""

    def score(self, records: Sequence[Experience], entropy: bool = False, hidden: bool = False) -> PolicyOutput:
        """Run one micro-batch forward. The flags ask for the optional outputs of the same names."""

    def save(self, folder: Path) -> None:
        """Write the trained model in the format that its users load."""


def is_language_model(policy: Policy) -> TypeGuard["LanguagePolicy"]:
    """Return whether this is a `LanguagePolicy`, without importing that class and transformers for a game run."""
    return policy.tokenizer is not None


def rejection_reason(policy: Policy, group: Group) -> str | None:
    """Return the reason why the policy cannot score one of the group's records, or None if it can score them all."""
    return next(filter(None, map(policy.validate_record, group.experiences)), None)
