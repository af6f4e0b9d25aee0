"""The model's own forward pass in float32. Every faster way to run the model is checked against it at start-up."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from rollbook.policy import prefix_tree


@contextmanager
def in_float32(model: Any) -> Iterator[None]:
    """Compute in float32 whatever the weights' dtype, without gradients.

    A float32 copy of a large model may not fit, so each decoder layer is converted only while it runs.
    """
    layers = prefix_tree.layers_of(model)
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    with torch.no_grad(), ExitStack() as whole, ExitStack() as running_layer:

        def convert(layer: torch.nn.Module, _: object) -> None:
            running_layer.enter_context(_converted(layer.parameters()))

        whole.enter_context(_converted(parameter for parameter in model.parameters() if parameter not in in_layers))
        for layer in layers:
            whole.enter_context(layer.register_forward_pre_hook(convert))
            whole.enter_context(layer.register_forward_hook(lambda *_: running_layer.close()))
        yield


def plain_logprobs(model: Any, tokens: list[int], count: int) -> torch.Tensor:
    """Return the logprobs of a sequence's last `count` tokens at temperature 1, by the model's own forward pass."""
    ids = torch.tensor(tokens, device=model.device)
    logits: torch.Tensor = model(input_ids=ids[None, :-1], use_cache=False).logits[0, -count:]
    return logits.float().log_softmax(-1).gather(1, ids[-count:, None])[:, 0]


class Disagreement(Exception):
    """A fast path computes something other than the plain model."""


def describe(error: Exception) -> str:
    """Return one line for the log. A compiler's message can fill pages."""
    message = " ".join(str(error).split())[:300]
    return message if isinstance(error, Disagreement) else f"{type(error).__name__}: {message}"


class Logprobs:
    """The model's own logprobs of each sequence's last tokens, to check a fast path against.

    Rounding differs much from model to model. So a fast path may be three times as far from the float32 result as the
    model's own forward pass is in the compute precision, and no further.
    """

    @torch.no_grad()
    def __init__(self, model: Any, sequences: list[list[int]], counts: list[int]) -> None:
        def own_logprobs() -> torch.Tensor:
            return torch.cat([plain_logprobs(model, *pair) for pair in zip(sequences, counts, strict=True)])

        rounded = own_logprobs()
        with in_float32(model):
            self._exact = own_logprobs()
        self._allowed = 3 * (rounded - self._exact).abs().mean().item() + 1e-3

    def check(self, logprobs: torch.Tensor) -> None:
        error = (logprobs.to(self._exact.device) - self._exact).abs().mean().item()
        if not error <= self._allowed:
            raise Disagreement(
                f"its logprobs are {error:.3g} from the model's own, and rounding explains {self._allowed:.3g}"
            )


@contextmanager
def _converted(parameters: Iterable[torch.nn.Parameter]) -> Iterator[None]:
    originals = [(parameter, parameter.data) for parameter in parameters]
    try:
        for parameter, original in originals:
            parameter.data = original.float()
        yield
    finally:
        for parameter, original in originals:
            parameter.data = original
