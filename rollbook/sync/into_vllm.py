"""A backend for vLLM's weight-transfer API. It runs in each of vLLM's workers, and serves both sync methods.

vLLM rebuilds a layer from all of its tensors at once, under the names that they have on disk. So what the trainer
does not send is added from `model.path`, LoRA's adapters are merged, and the names are translated.
"""

import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.model_executor.model_loader import reload

from rollbook.policy.pretrained import class_for
from rollbook.policy.state_dict import WeightLoadError, trainable_state_dict
from rollbook.sync import VLLM_BACKEND, vllm_sampling
from rollbook.sync.weights import WeightsRef

Named = Iterator[tuple[str, torch.Tensor]]

_UNSUITED = (ValueError, LookupError, AssertionError)  # which another try would not mend, unlike a lack of memory

# vLLM 0.35 has a pair of calls that choose how to reload, and 0.32 has one way.
_start = getattr(reload, "start_reload", reload.initialize_layerwise_reload)
_finish = getattr(reload, "finish_reload", lambda model, config, _: reload.finalize_layerwise_reload(model, config))

# It would warn at every sync of each layer that has only buffers. Parameters that get nothing are an error here.
logging.getLogger(f"{reload.__name__}.layerwise").addFilter(lambda record: "Failed to load" not in record.msg)


@dataclass
class TransferInitInfo:
    """What an explorer expects of the engine."""

    architecture: dict[str, Any]
    max_model_len: int
    lora_scale: float
    takes_turns: bool


class Extension:
    """vLLM mixes this into its worker."""

    weight_transfer_engine: "WeightTransferBackend"

    def rollbook_outcome(self) -> dict[str, Any]:
        return self.weight_transfer_engine.outcome

    def rollbook_abandon_update(self: Any) -> None:
        """An explorer that has ended amid a sync leaves it open, and vLLM would refuse every later one."""
        if self._weight_update_active:
            self.finish_weight_update()


class WeightTransferBackend(WeightTransferEngine):
    """A failure is kept in `outcome`. Raised in several workers, it would put vLLM's later calls out of step."""

    init_info_cls, update_info_cls = TransferInitInfo, WeightsRef

    def init_transfer_engine(self, opening: TransferInitInfo) -> None:
        self._attempt(self._check, opening)
        self._lora_scale = opening.lora_scale

    def _attempt(self, function: Callable[[Any], None], argument: Any) -> None:
        self.outcome: dict[str, Any] = {}
        self._is_intact = True
        try:
            function(argument)
        except Exception as error:
            kind = (
                "damaged" if isinstance(error, WeightLoadError) else "unsuited" if isinstance(error, _UNSUITED) else ""
            )
            self.outcome = {"failure": str(error) or repr(error), "kind": kind, "intact": self._is_intact}

    def _check(self, opening: TransferInitInfo) -> None:
        model, text = self.model_config, self.model_config.hf_config.get_text_config()
        if model.logprobs_mode != "processed_logprobs":
            raise ValueError("its logprobs are not those of the sampled distribution")
        if model.max_model_len < opening.max_model_len:
            raise ValueError(f"its context of {model.max_model_len} tokens is less than model.max_model_len")
        if opening.takes_turns and self.device.type == "cuda" and not model.enable_sleep_mode:
            raise ValueError("it cannot give up its memory, as sync.take_turns asks")
        if any(getattr(text, key, None) != value for key, value in opening.architecture.items()):
            raise ValueError(f"it serves {model.model}, which is another model than model.path")

    def start_weight_update(self) -> None:
        """All is done in one call, so that a transfer that breaks off leaves an engine that can take the next."""

    def finish_weight_update(self) -> None: ...

    def shutdown(self) -> None: ...

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._attempt(self.receive_weights, self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    @torch.no_grad()
    def receive_weights(self, weights: WeightsRef) -> None:
        parallel = self.parallel_config
        worker = parallel.data_parallel_index * parallel.world_size + parallel.rank
        sent = weights.read(self.device, worker, parallel.world_size_across_dp)
        sent = itertools.chain(list(itertools.islice(sent, 1)), sent)  # if none can be had, the model is not touched
        self._is_intact = False
        expected = {name for name, _ in self.model.named_parameters()}
        _start(self.model)
        try:
            loaded = self.model.load_weights(self._as_on_disk(self._completed(sent)))
        except _UNSUITED:
            for _ in sent:  # The checksum comes last, and tells whether the cause is damage to a name or a shape.
                pass
            raise
        finally:
            _finish(self.model, self.model_config, self.device)
        if loaded is not None and not self.model_config.quantization and (left := expected - loaded):
            raise ValueError(f"nothing was loaded into {', '.join(sorted(left)[:3])}")

    def _completed(self, sent: Named) -> Named:
        missing = dict.fromkeys(trainable_state_dict(self._skeleton, frozen=True))
        adapters: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in sent:
            layer, is_adapter, part = name.partition(".lora_")
            if is_adapter:
                adapters[f"{layer}.weight"][part.partition(".")[0]] = tensor
            else:
                del missing[name]
                yield name, tensor
        for name in missing:
            tensor = self._first_weights[name]
            if adapter := adapters.pop(name, None):
                tensor = tensor.to(self.device).float() + self._lora_scale * self._change(name, adapter)
            yield name, tensor
        if adapters:
            raise ValueError(f"the adapters of {', '.join(adapters)} fit no layer")

    def _change(self, name: str, adapter: dict[str, torch.Tensor]) -> torch.Tensor:
        down, up = (adapter[part].to(self.device).float() for part in sorted(adapter))
        layer = self._skeleton.get_submodule(name.removesuffix(".weight"))
        change = up.flatten(1) @ down.flatten(1)
        transposed = isinstance(layer, torch.nn.Embedding | transformers.Conv1D)
        return (change.T if transposed else change).reshape(layer.weight.shape)

    def _as_on_disk(self, tensors: Named) -> Named:
        """A tied output head goes under both its names, or vLLM would keep the old one."""
        has_head = any(name.endswith("lm_head") for name, _ in self.model.named_modules())
        names = defaultdict(list)
        for name, parameter in (state := self._skeleton.state_dict(keep_vars=True)).items():
            names[id(parameter)].append(name)
        for name, tensor in tensors:
            for alias in names[id(state[name])] if has_head else [name]:
                yield from revert_weight_conversion(self._skeleton, {alias: tensor}).items()

    @functools.cached_property
    def _skeleton(self) -> Any:
        config = transformers.AutoConfig.from_pretrained(self.model_config.model)
        with torch.device("meta"):
            return class_for(config).from_config(config)

    @functools.cached_property
    def _first_weights(self) -> dict[str, torch.Tensor]:
        """In the file's own dtype, so that they stay mapped from it."""
        model = type(self._skeleton).from_pretrained(self.model_config.model, dtype="auto")
        return trainable_state_dict(model, frozen=True)


WeightTransferEngineFactory.register_engine(VLLM_BACKEND, WeightTransferBackend)
vllm_sampling.install()  # A worker imports this module before it measures how much memory sampling takes.
