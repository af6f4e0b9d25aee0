"""A backend for vLLM's weight-transfer API. It runs in each of vLLM's workers, and reads from any transport.

vLLM rebuilds a layer from all of its tensors at once, under the names that they have on disk. So what the trainer
does not send is added from `model.path`, LoRA's adapters are merged, and the names are translated.
"""

import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader import reload

from rollbook.policy.pretrained import auto_model_class
from rollbook.policy.state_dict import WeightLoadError, trainable_state_dict
from rollbook.sync import VLLM_BACKEND, rendezvous, vllm_sampling
from rollbook.sync.lora_merge import AdapterMerger
from rollbook.sync.weights import NamedTensors, WeightsRef

T = TypeVar("T")

_PERMANENT_ERRORS = (ValueError, LookupError, AssertionError)  # A retry cannot fix these, unlike a lack of memory.

# vLLM 0.35 has a pair of calls that choose how to reload, and 0.32 has one way.
_start_reload = getattr(reload, "start_reload", reload.initialize_layerwise_reload)
_finish_reload = getattr(
    reload, "finish_reload", lambda model, config, _: reload.finalize_layerwise_reload(model, config)
)

# vLLM would warn at every sync about each layer that has only buffers. `receive_weights` checks the parameters itself.
logging.getLogger(f"{reload.__name__}.layerwise").addFilter(lambda record: "Failed to load" not in record.msg)


@dataclass
class TransferInitInfo:
    """What an explorer requires of the vLLM engine. The backend checks it when the explorer connects."""

    architecture: dict[str, object]
    max_model_len: int
    lora_scale: float
    colocated: bool  # whether the engine shares its GPU with the trainer
    seed: int  # for requests that have none


class Extension:
    """Methods that vLLM adds to its worker class, so that an explorer can call them by `collective_rpc`."""

    weight_transfer_engine: "WeightTransferBackend"

    def rollbook_outcome(self) -> dict[str, object]:
        return self.weight_transfer_engine.outcome

    def rollbook_seeds_are_cheap(self: Any) -> bool:
        """On a GPU, vLLM's older model runner launches a kernel for each seeded request at every token.

        The newer one samples all requests in one kernel. FlashInfer's sampler, which a seed would also rule out, is
        never used with processed logprobs.
        """
        return bool(self.device.type == "cpu" or self.vllm_config.use_v2_model_runner)

    def rollbook_abandon_update(self: Any) -> None:
        """Close a weight update that a dead explorer left open. Otherwise vLLM would refuse every later one."""
        if self._weight_update_active:
            self.finish_weight_update()


class WeightTransferBackend(WeightTransferEngine):
    """Loads weights into one vLLM worker's model.

    A failure is stored in `outcome` instead of being raised. Raising it in several workers would put vLLM's later
    calls out of step.
    """

    init_info_cls = TransferInitInfo
    update_info_cls = WeightsRef

    def init_transfer_engine(self, init_info: TransferInitInfo) -> None:
        self._attempt(self._check_engine, init_info)
        self._lora_scale = init_info.lora_scale
        torch.manual_seed(init_info.seed)  # Otherwise every server, and every restart, would draw the same noise.

    def _attempt(self, function: Callable[[T], None], argument: T) -> None:
        self.outcome: dict[str, object] = {}
        self._is_intact = True
        try:
            function(argument)
        except Exception as error:
            kind = "unsuited" if isinstance(error, _PERMANENT_ERRORS) else ""
            if isinstance(error, WeightLoadError):
                kind = "damaged"
            self.outcome = {"failure": str(error) or repr(error), "kind": kind, "intact": self._is_intact}

    def _check_engine(self, init_info: TransferInitInfo) -> None:
        model = self.model_config
        text_config = model.hf_config.get_text_config()
        if model.logprobs_mode != "processed_logprobs":
            raise ValueError("its logprobs are not those of the sampled distribution")
        if getattr(model.hf_config, "quantization_config", None):
            raise ValueError("it serves a quantized checkpoint, whose layout the trainer's weights do not have")
        if model.max_model_len < init_info.max_model_len:
            raise ValueError(f"its context of {model.max_model_len} tokens is less than model.max_model_len")
        if init_info.colocated and self.device.type == "cuda" and not model.enable_sleep_mode:
            raise ValueError("it cannot give up its memory, as sync.take_turns asks")
        if any(getattr(text_config, key, None) != value for key, value in init_info.architecture.items()):
            raise ValueError(f"it serves {model.model}, which is another model than model.path")

    def start_weight_update(self) -> None:
        """Do nothing. `update_weights` does it all, so that an interrupted transfer leaves vLLM ready for the next."""

    def finish_weight_update(self) -> None: ...

    def shutdown(self) -> None: ...

    def update_weights(self, update_info: dict[str, object]) -> None:
        self._attempt(self.receive_weights, self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    @torch.no_grad()
    def receive_weights(self, weights: WeightsRef) -> None:
        sent = weights.read(self.device, self.parallel_config.world_size_across_dp)
        # The first tensor is read now, so that the model stays untouched if the weights cannot be read at all.
        sent = itertools.chain(list(itertools.islice(sent, 1)), sent)
        self._is_intact = False
        expected = {name for name, _ in self.model.named_parameters()}
        if self.device.type == "cpu":
            _discard_expert_kernels(self.model)
        _start_reload(self.model)
        try:
            loaded = self.model.load_weights(self._as_on_disk(self._with_base_weights(sent)))
        except _PERMANENT_ERRORS:
            for _ in sent:  # The checksum comes last, and tells whether the cause is damage to a name or a shape.
                pass
            raise
        finally:
            _finish_reload(self.model, self.model_config, self.device)
        if loaded is not None and not self.model_config.quantization and (missing := expected - loaded):
            raise ValueError(f"nothing was loaded into {', '.join(sorted(missing)[:3])}")

    def _with_base_weights(self, sent: NamedTensors) -> NamedTensors:
        """Yield the tensors that were sent, and then the base model's others, with any LoRA adapters merged in."""
        missing = dict.fromkeys(trainable_state_dict(self._skeleton, frozen=True))
        adapter = AdapterMerger(self._skeleton, self._lora_scale, self.model_config.dtype)
        for name, tensor in sent:
            if not adapter.take(name, tensor):
                del missing[name]
                yield name, tensor
        for name in missing:
            yield name, adapter.merge(name, self._base_weights[name], self.device)
        adapter.check_all_merged()

    def _as_on_disk(self, tensors: NamedTensors) -> NamedTensors:
        """Rename tensors as in a checkpoint. A tied output head gets both its names, or vLLM would keep the old one."""
        has_head = any(name.endswith("lm_head") for name, _ in self.model.named_modules())
        state = self._skeleton.state_dict(keep_vars=True)
        aliases = defaultdict(list)
        for name, parameter in state.items():
            aliases[id(parameter)].append(name)
        for name, tensor in tensors:
            for alias in aliases[id(state[name])] if has_head else [name]:
                yield from revert_weight_conversion(self._skeleton, {alias: tensor}).items()

    @functools.cached_property
    def _skeleton(self) -> transformers.PreTrainedModel:
        """The Hugging Face model on the meta device, which gives the names and shapes without using memory."""
        is_trusted = self.model_config.trust_remote_code
        config = transformers.AutoConfig.from_pretrained(self.model_config.model, trust_remote_code=is_trusted)
        with torch.device("meta"):
            return auto_model_class(config).from_config(config, trust_remote_code=is_trusted)

    @functools.cached_property
    def _base_weights(self) -> dict[str, torch.Tensor]:
        """The weights of `model.path`. They are loaded in the file's own dtype, so that they stay memory-mapped."""
        model = type(self._skeleton).from_pretrained(self.model_config.model, dtype="auto")
        return trainable_state_dict(model, frozen=True)


def _discard_expert_kernels(model: torch.nn.Module) -> None:
    """Make vLLM's CPU build pack the new expert weights for its kernel, which it does only when it builds one."""
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if isinstance(method, UnquantizedFusedMoEMethod):
            method.moe_kernel = None


WeightTransferEngineFactory.register_engine(VLLM_BACKEND, WeightTransferBackend)
vllm_sampling.install()  # A worker imports this module before it measures how much memory sampling takes.
rendezvous.survive_nccl_failures()  # It does so before it creates its process groups, too, also in a server.
