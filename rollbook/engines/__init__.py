"""Engines turn token ids into sampled tokens, or observations into actions. This module has their options.

It does not import torch, so that checking a config is fast.
"""

from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from rollbook import plugins
from rollbook.config import Config
from rollbook.engines.base import Engine
from rollbook.errors import ConfigError, require_extra
from rollbook.plugins import Options
from rollbook.policy.cpu.malloc import keep_freed_memory

_Url = Annotated[str, Field(pattern=r"^https?://[^/@\s]+(/\S*)?$")]
# Rollbook sets these vLLM arguments itself. They must agree with the trainer, or they have config keys of their own.
_RESERVED_VLLM_ARGUMENTS = (
    "model",
    "dtype",
    "max_model_len",
    "logprobs_mode",
    "weight_transfer_config",
    "mm_processor_kwargs",
    "tensor_parallel_size",
    "gpu_memory_utilization",
    "worker_extension_cls",
)


@asynccontextmanager
async def open_engine(config: Config) -> AsyncIterator[Engine]:
    """Start the configured engine with the weights of `model.path`, and close it when the block ends."""
    engine: Engine = plugins.build("engine", config.explorer.engine).start(config)
    try:
        await engine.open()
        yield engine
    finally:
        await engine.close()


class TorchEngineConfig(Options):
    """The built-in engine, for a CPU or CUDA. On a GPU, a limit that is not set is derived from the free memory."""

    max_batch: int | None = Field(None, ge=1)  # the most sequences that decode together
    cache_tokens: int | None = Field(None, ge=1)  # The KV cache's capacity. One longer request still runs.

    def start(self, config: Config) -> Engine:
        """Load the model in a temporary thread, so that its OpenMP pool is freed. A second pool slows matmuls."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._start, config).result()

    def _start(self, config: Config) -> Engine:
        from rollbook.policy.game import GamePolicy
        from rollbook.policy.loader import choose_device, load_policy

        policy = load_policy(config, choose_device(config.explorer.device))
        if isinstance(policy, GamePolicy):
            from rollbook.engines.game import GameEngine

            if config.explorer.top_k or config.explorer.top_p < 1:
                raise ConfigError("A game policy samples by temperature alone. Remove explorer.top_k and top_p.")
            return GameEngine(policy)
        from rollbook.engines.torch.engine import TorchEngine  # This imports transformers, which is slow.
        from rollbook.engines.torch.scheduler import Sizing
        from rollbook.policy.sampling import SamplingParams
        from rollbook.sync import colocation

        concurrent_trainer = colocation.share_a_gpu(config) and not colocation.is_colocated(config)
        sizing = Sizing(self.max_batch, self.cache_tokens, config.explorer.concurrency, concurrent_trainer)
        samplings = [SamplingParams(**config.sampling(evaluating=evaluating)) for evaluating in (False, True)]
        engine = TorchEngine(policy, sizing, list(dict.fromkeys(samplings)))
        if policy.module.device.type == "cpu":
            keep_freed_memory()
        return engine


class VllmEngineConfig(Options):
    """vLLM, either inside the explorer or as one or more servers at `url`. Explorers cannot share a server."""

    url: _Url | Annotated[list[_Url], Field(min_length=1)] | None = None
    api_key_env: str = "VLLM_API_KEY"  # the environment variable with the server's API key, if it has one
    tensor_parallel_size: int = Field(1, ge=1)
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)  # vLLM's default applies unless the GPU is shared.
    arguments: dict[str, Any] = {}  # noqa: RUF012  # further vLLM engine arguments

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.url and (self.arguments or self.gpu_memory_utilization or self.tensor_parallel_size > 1):
            raise ValueError("with a url, the engine's settings belong on the server's command line.")
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("url names one server twice.")
        for name in _RESERVED_VLLM_ARGUMENTS:
            if name in self.arguments:
                raise ValueError(f"'{name}' cannot be among the arguments: Rollbook sets it from other config keys.")
        return self

    @property
    def urls(self) -> list[str]:
        urls = [self.url] if isinstance(self.url, str) else self.url or []
        return [url.rstrip("/").removesuffix("/v1") for url in urls]

    def start(self, config: Config) -> Engine:
        if plugins.split("policy", config.model.policy)[0] != "language":
            raise ConfigError("vLLM only serves language models. Set explorer.engine to torch.")
        from rollbook.engines.vllm.engine import VllmEngine, check_temperature

        try:
            check_temperature(config.explorer.temperature)
            check_temperature(config.evaluation.temperature)
        except ValueError as error:
            raise ConfigError(str(error)) from error
        require_extra("aiohttp" if self.url else "vllm", "vllm")
        from rollbook.engines.vllm.in_process import InProcessVllm

        if not self.url:
            return VllmEngine(config, lambda max_model_len: [InProcessVllm(config, self, max_model_len)])
        from rollbook.engines.vllm.http_client import VllmClient

        return VllmEngine(
            config,
            lambda max_model_len: [VllmClient(config, url, self.api_key_env, max_model_len) for url in self.urls],
        )
