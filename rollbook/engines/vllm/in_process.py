"""Run vLLM's asynchronous engine inside the explorer. Its scheduler and workers are the explorer's child processes."""

import contextlib
import gc
import importlib
import logging
import os
import uuid
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from rollbook import plugins
from rollbook.config import Config
from rollbook.engines.vllm.engine import HF_FORMAT_ARGUMENTS, Outcomes, RequestRejected, StreamChunk, raise_worker_error
from rollbook.errors import ConfigError, EngineLost, suggest
from rollbook.policy.loader import choose_device, compute_dtype
from rollbook.sync import VLLM_BACKEND, VLLM_EXTENSION, colocation
from rollbook.utils.concurrency import in_thread

if TYPE_CHECKING:
    from rollbook.engines import VllmEngineConfig

log = logging.getLogger(__name__)

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # vLLM's workers listen for each other at this address.
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # Forking is unsafe, because this process has threads.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The CPU build then runs a single worker in the scheduler's process.
}


class InProcessVllm:
    def __init__(self, config: Config, options: "VllmEngineConfig", max_model_len: int) -> None:
        self._config = config
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self._vllm = vllm = importlib.import_module("vllm")  # vLLM reads the environment when it is imported.
        known_names = vllm.AsyncEngineArgs.__dataclass_fields__.keys()
        for name in options.arguments.keys() - known_names:
            raise ConfigError(f"vLLM has no argument '{name}'. {suggest(name, known_names)[:200]}")
        arguments = _engine_arguments(config, options, max_model_len)
        log.info("Starting vLLM %s.", vllm.__version__)
        try:
            with colocation.changing_gpu_memory(config):
                self._engine = vllm.AsyncLLMEngine.from_engine_args(vllm.AsyncEngineArgs(**arguments))
        except Exception as error:
            raise ConfigError(f"vLLM did not start; its own log is above. {error}") from error

    async def open(self, init_info: dict[str, Any]) -> None:
        await self._engine.collective_rpc("init_weight_transfer_engine", kwargs={"init_info": init_info})
        raise_worker_error(await self.call_workers("rollbook_outcome"))

    async def stream(
        self, tokens: list[int], images: list[np.ndarray], sampling: dict[str, Any]
    ) -> AsyncGenerator[StreamChunk, None]:
        prompt: dict[str, Any] = {"prompt_token_ids": tokens}
        if images:
            prompt["multi_modal_data"] = {"image": list(map(Image.fromarray, images))}
        parameters = self._vllm.SamplingParams(
            **sampling, output_kind=self._vllm.sampling_params.RequestOutputKind.DELTA
        )
        try:
            [rendered] = await self._engine.renderer.render_cmpl_async([prompt])
            async with contextlib.aclosing(self._engine.generate(rendered, parameters, uuid.uuid4().hex)) as results:
                async for result in results:
                    [delta] = result.outputs
                    logprobs = [top[delta.token_ids[index]].logprob for index, top in enumerate(delta.logprobs or ())]
                    yield StreamChunk(delta.token_ids, logprobs, result.prompt_token_ids)
        except (ValueError, self._vllm.exceptions.VLLMClientError) as error:  # A server answers these with 4xx.
            if images:
                raise RequestRejected(f"vLLM refused the request: {error}") from error
            raise

    async def update(self, weights: dict[str, Any]) -> Outcomes:
        engine = self._engine
        await engine.pause_generation(mode="abort", clear_cache=True)
        await engine.start_weight_update()
        await engine.collective_rpc("update_weights", kwargs={"update_info": weights})
        await engine.finish_weight_update()
        await engine.resume_generation()
        return await self.call_workers("rollbook_outcome")

    async def call_workers(self, method: str) -> list[Any]:
        return list(await self._engine.collective_rpc(method))

    async def check(self) -> None:
        if self._engine.errored:
            raise EngineLost("vLLM has died; its own log is above.")

    async def sleep(self, level: int) -> None:
        with await in_thread(lambda: colocation.changing_gpu_memory(self._config)):
            await self._engine.sleep(level=level)

    async def wake(self) -> None:
        with await in_thread(lambda: colocation.changing_gpu_memory(self._config)):
            await self._engine.wake_up()

    async def close(self) -> None:
        self._engine.shutdown(timeout=0)
        del self._engine  # Its finalizer must run now, because it would fail at interpreter exit.
        gc.collect()


def _engine_arguments(config: Config, options: "VllmEngineConfig", max_model_len: int) -> dict[str, Any]:
    device = choose_device(config.explorer.device)
    on_gpu = device.type == "cuda"
    if not on_gpu and torch.cuda.device_count():
        raise ConfigError("vLLM runs on the device that it was built for. Leave explorer.device at auto.")
    if device.index:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[device.index :])
    arguments = {
        "model": config.model.path,
        "trust_remote_code": config.model.trust_remote_code,
        **dict.fromkeys(HF_FORMAT_ARGUMENTS, "hf"),
        "dtype": str(compute_dtype(config.model, device)).removeprefix("torch."),
        "max_model_len": max_model_len,
        "logprobs_mode": "processed_logprobs",
        "weight_transfer_config": {"backend": VLLM_BACKEND},
        "worker_extension_cls": VLLM_EXTENSION,
        "mm_processor_kwargs": plugins.build("policy", config.model.policy).processor or None,
        "tensor_parallel_size": options.tensor_parallel_size,
        "seed": config.seed,
        "generation_config": "vllm",
        "disable_log_stats": True,
        "enable_sleep_mode": on_gpu and colocation.is_colocated(config),
    }
    if not on_gpu:
        # The CPU build would compile for minutes, take most of the memory, and crash when it chunks a seeded prompt.
        arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "enable_chunked_prefill": False}
    if share := options.gpu_memory_utilization or (colocation.default_vllm_share(config) if on_gpu else None):
        arguments["gpu_memory_utilization"] = share
    return arguments | options.arguments
