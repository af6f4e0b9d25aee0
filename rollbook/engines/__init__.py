"""The built-in engines' options. This module imports no torch, so that a config is checked quickly."""

from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, Self

from pydantic import Field, model_validator

from rollbook import plugins
from rollbook.config import Config
from rollbook.engines.base import Engine
from rollbook.errors import ConfigError, require_extra
from rollbook.plugins import Options
from rollbook.policy.cpu.malloc import keep_freed_memory

# Arguments of vLLM's on which the agreement with the trainer rests, or which have keys of their own.
_OURS = (
    *("model", "dtype", "max_model_len", "logprobs_mode", "weight_transfer_config", "mm_processor_kwargs"),
    *("tensor_parallel_size", "gpu_memory_utilization", "worker_extension_cls"),
)


@asynccontextmanager
async def open_engine(config: Config) -> AsyncIterator[Engine]:
    """The configured engine, with the weights of `model.path`."""
    engine: Engine = plugins.build("engine", config.explorer.engine).start(config)
    try:
        await engine.open()
        yield engine
    finally:
        await engine.close()


class TorchEngineConfig(Options):
    """The built-in engine, on CPU or CUDA."""

    # On a GPU, both follow the free memory unless they are set.
    max_batch: int | None = Field(None, ge=1)  # sequences that decode together
    cache_tokens: int | None = Field(None, ge=1)  # tokens in the KV cache; one longer request still runs

    def start(self, config: Config) -> Engine:
        """In a thread that ends. One that lives on would keep its OpenMP team, and two teams sleep between products."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._start, config).result()

    def _start(self, config: Config) -> Engine:
        from rollbook.policy.game import GamePolicy
        from rollbook.policy.loader import choose_device, load_policy

        if isinstance(policy := load_policy(config, choose_device(config.explorer.device)), GamePolicy):
            from rollbook.engines.game import GameEngine

            if config.explorer.top_k or config.explorer.top_p < 1:
                raise ConfigError("A game policy samples by temperature alone. Remove explorer.top_k and top_p.")
            return GameEngine(policy)
        from rollbook.engines.torch.engine import TorchEngine  # transformers is slow to import
        from rollbook.engines.torch.sizing import Sizing
        from rollbook.policy.sampling import SamplingParams
        from rollbook.sync import colocation

        beside_trainer = colocation.share_a_gpu(config) and not colocation.is_colocated(config)
        sizing = Sizing(self.max_batch, self.cache_tokens, config.explorer.concurrency, beside_trainer)
        used = config.sampling(evaluating=False), config.sampling(evaluating=True)
        samplings = dict.fromkeys(SamplingParams(**settings) for settings in used)
        engine = TorchEngine(policy, sizing, list(samplings))
        if policy.module.device.type == "cpu":
            keep_freed_memory()
        return engine


class VllmEngineConfig(Options):
    """vLLM, inside the explorer or as a server."""

    url: str | None = Field(None, pattern=r"^https?://[^/@\s]+(/\S*)?$")  # of a server that this explorer has to itself
    api_key_env: str = "VLLM_API_KEY"  # the variable that holds the server's key, if it has one
    tensor_parallel_size: int = Field(1, ge=1)
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)  # by default vLLM's, unless the GPU is shared
    arguments: dict[str, Any] = {}  # noqa: RUF012  # further ones of vLLM's engine

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.url and (self.arguments or self.gpu_memory_utilization or self.tensor_parallel_size > 1):
            raise ValueError("with a url, the engine's settings belong on the server's command line.")
        if taken := [name for name in _OURS if name in self.arguments]:
            raise ValueError(f"'{taken[0]}' cannot be among the arguments: it follows from the rest of the config.")
        return self

    def start(self, config: Config) -> Engine:
        if plugins.split("policy", config.model.policy)[0] != "language":
            raise ConfigError("vLLM serves language models alone. Set explorer.engine to torch.")
        if any(each.temperature and not 0.01 <= each.temperature <= 2 for each in (config.explorer, config.evaluation)):
            raise ConfigError("vLLM takes a temperature of 0, or from 0.01 to 2.")
        require_extra("aiohttp" if self.url else "vllm", "vllm")
        from rollbook.engines.vllm.engine import VllmEngine
        from rollbook.engines.vllm.in_process import InProcessVllm

        if not self.url:
            return VllmEngine(config, lambda context: InProcessVllm(config, self, context))
        from rollbook.engines.vllm.http_client import VllmClient

        return VllmEngine(config, lambda context: VllmClient(config, self, context))
