"""Start-up checks that compare a faster way of running the model with the model's own forward pass in float32."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from transformers import PreTrainedModel

from rollbook.media import MediaItem
from rollbook.policy import architecture, prefix_tree, sharded_loading, tree_recurrence
from rollbook.policy.head import logits_of
from rollbook.policy.torch_fallbacks import without_kernels
from rollbook.policy.vision.encoder import MediaSpans, VisionEncoder

# A small prefix tree, the media in each of its sequences, and the model's own logits for them: [tokens, vocab_size].
_Probe = tuple[list[prefix_tree.Branch], list[MediaSpans], torch.Tensor]


def enable_tree(model: PreTrainedModel, vision: VisionEncoder | None) -> str | None:
    """Switch the model to the prefix tree if that reproduces its logits. Otherwise leave it alone and return why."""
    decoder = prefix_tree.decoder_of(model)
    model_attention, delta_nets = decoder.config._attn_implementation, architecture.delta_nets(decoder)
    with in_float32(model):
        branches, spans, expected = _image_probe(model, vision) if vision else _text_probe(model)
        decoder.set_attn_implementation(prefix_tree.IMPLEMENTATION)
        for module in delta_nets:
            tree_recurrence.patch_module(module)
        try:
            inputs = vision.decoder_inputs(branches, spans) if vision else None
            recurrence = tree_recurrence.TreeRecurrence(branches, None, model.device) if delta_nets else None
            logits = logits_of(model, prefix_tree.hidden_states(model, branches, inputs=inputs, recurrence=recurrence))
            logits = logits[np.concatenate([branch.path for branch in branches])]
            obstacle = None if logits_agree(logits, expected) else "its logits differ on a prefix tree"
        except prefix_tree.UnsupportedAttention as error:
            obstacle = str(error)
        except Exception as error:  # The model can be of any architecture, and need not accept the tree's arguments.
            obstacle = f"it fails on a prefix tree ({error!r})"
    if obstacle:
        decoder.set_attn_implementation(model_attention)
    return obstacle


def logits_agree(logits: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether float32 logits differ by no more than rounding."""
    return bool((logits - expected).abs().max() <= 1e-4 * expected.abs().max())


def _text_probe(model: PreTrainedModel) -> _Probe:
    """Return a probe of two random sequences with a common prefix."""
    tokens = np.random.default_rng(0).integers(len(model.get_input_embeddings().weight), size=(2, 8))
    tokens[1, :3] = tokens[0, :3]
    return prefix_tree.merge(list(tokens)), [], _hf_logits(model, tokens).flatten(0, 1)


def _image_probe(model: PreTrainedModel, vision: VisionEncoder) -> _Probe:
    """Return a probe of two sequences: text with an image in the middle, and the same text without the image."""
    image = MediaItem(np.random.default_rng(0).integers(256, size=(64, 256, 3), dtype=np.uint8))
    text = np.array([token for token in range(5, 16) if token not in vision.processor.placeholders])
    tokens = np.concatenate((text[:5], vision.processor.token_ids(image), text[5:]))
    spans = vision.processor.locate(tokens, [image])
    logits_with_image = model(**vision.forward_kwargs(tokens, [image]), use_cache=False).logits[0]
    logits = torch.cat([logits_with_image, _hf_logits(model, text[None])[0]])
    return prefix_tree.merge([vision.prefix_keys(tokens, spans), text]), [spans, []], logits


class ParityError(Exception):
    """A fast path gives different results from the model's own forward pass."""


def summarize_error(error: Exception) -> str:
    """Summarise an exception in one line for the log, since a compiler's message can fill pages."""
    message = " ".join(str(error).split())[:300]
    return message if isinstance(error, ParityError) else f"{type(error).__name__}: {message}"


class ReferenceLogprobs:
    """Holds the model's own logprobs of the last `counts[i]` tokens of each sequence, to check a fast path against.

    Rounding error varies widely between models. So a fast path may be up to three times as far from the float32 result
    as the model's own forward pass is in the compute precision.
    """

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, sequences: list[list[int]], counts: list[int]) -> None:
        def hf_logprobs(tokens: list[int], count: int) -> torch.Tensor:
            logits = _hf_logits(model, np.array([tokens[:-1]]))[0, -count:]
            targets = torch.tensor(tokens[-count:], device=model.device)
            return logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]

        rounded = torch.cat(list(map(hf_logprobs, sequences, counts)))
        with in_float32(model):
            self._exact = torch.cat(list(map(hf_logprobs, sequences, counts)))
        self._tolerance = 3 * (rounded - self._exact).abs().mean().item() + 1e-3

    def check(self, logprobs: torch.Tensor) -> None:
        error = (logprobs.to(self._exact.device) - self._exact).abs().mean().item()
        if not error <= self._tolerance:  # Written this way, NaN fails too.
            raise ParityError(f"its logprobs are off by {error:.3g}, and rounding explains only {self._tolerance:.3g}")


def _hf_logits(model: PreTrainedModel, tokens: np.ndarray) -> torch.Tensor:
    return model(input_ids=torch.from_numpy(tokens).to(model.device), use_cache=False).logits


@contextmanager
def in_float32(model: PreTrainedModel) -> Iterator[None]:
    """Make the model compute in float32 and without gradients, whatever the dtype of its weights.

    A float32 copy of a large model may not fit in memory, so each decoder layer is upcast only while it runs. If the
    weights are spread over several ranks, that is also when they are gathered.
    """
    layers = prefix_tree.layers_of(model)
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    with torch.no_grad(), without_kernels(model), ExitStack() as stack, ExitStack() as running_layer:

        def upcast_layer(layer: torch.nn.Module, _: object) -> None:
            running_layer.enter_context(_upcast(layer.parameters()))

        stack.enter_context(_upcast(parameter for parameter in model.parameters() if parameter not in in_layers))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(upcast_layer))
            stack.enter_context(layer.register_forward_hook(lambda *_: running_layer.close()))
        yield


@contextmanager
def _upcast(parameters: Iterable[torch.nn.Parameter]) -> Iterator[None]:
    originals = [(parameter, parameter.data) for parameter in parameters]
    try:
        for parameter, _ in originals:
            parameter.data = sharded_loading.whole(parameter).float()
        yield
    finally:
        for parameter, original in originals:
            parameter.data = original
