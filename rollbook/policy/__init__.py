"""The models that both sides run. This module imports no torch, so that a config is checked quickly."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from rollbook.experience import Experience
from rollbook.plugins import Options

if TYPE_CHECKING:
    import torch

    from rollbook.config.sections import Model


class Policy(Protocol):
    """All that the trainer and weight sync know of a model, whether it reads text, images or a game's state."""

    module: "torch.nn.Module"

    def refusal(self, record: Experience) -> str | None:
        """Why this record cannot be scored, in a word or two, or None if it can."""

    def micro_batches(self, records: Sequence[Experience], budget: int) -> list[list[int]]:
        """The records' positions, split so that each part computes about `budget` tokens at most."""

    def logprobs(self, records: Sequence[Experience]) -> "torch.Tensor":
        """Under the current weights, the logprob of each token on the records' masks, one record after another."""

    def save(self, folder: Path) -> None:
        """Write the model in the form that its users load."""


class Language(Options):
    """A transformers model that predicts the next token."""

    share_prefixes: bool = True  # false takes the plain padded path
    freeze_vision: bool = False  # train the text decoder and the output head alone
    processor: dict[str, Any] = {}  # noqa: RUF012  # settings for a vision-language model's processor

    def load(self, model: "Model", device: "torch.device") -> Policy:
        from rollbook.policy.pretrained import load_language

        return load_language(model, self, device)
