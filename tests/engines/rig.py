"""Run any engine on an event loop of its own, and start a real vLLM server for the tests that need one."""

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess
import sys

import torch
import transformers

from rollbook import engines
from rollbook.config import Config
from rollbook.launcher.local import free_port
from rollbook.policy.loader import load_policy
from tests import tiny

CONTEXT = 400
# vLLM has kernels for these sizes.
SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
ARGUMENTS = {"kv_cache_memory_bytes": 2**26, "max_num_batched_tokens": 1024}


def save_model(folder):
    """Save a model with tied embeddings, and with a generation config that an engine must ignore."""
    config = tiny.config()
    config.update(SIZES | {"initializer_range": 0.04})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config = tiny.model().generation_config
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def config_for(model, engine, **settings):
    model = {"path": str(model), "max_model_len": CONTEXT, "dtype": "float32"} | settings
    return Config(run_dir="unused", model=model, explorer={"engine": engine})


class Rig:
    def __init__(self, config):
        self.config, self._runner, self._stack = config, asyncio.Runner(), contextlib.AsyncExitStack()

    def __enter__(self):
        self.engine = self.run(self._stack.enter_async_context(engines.open_engine(self.config)))
        return self

    def __exit__(self, *_):
        self.run(self._stack.aclose())
        self._runner.close()

    def run(self, coroutine):
        return self._runner.run(coroutine)

    def generate(self, requests):
        async def together():
            return await asyncio.gather(*map(self.engine.generate, requests))

        return self.run(together())

    def trained(self, seed):
        """Return the trainer's policy, with random noise added to every trainable parameter."""
        policy = load_policy(self.config, torch.device("cpu"))
        torch.manual_seed(seed)
        for parameter in policy.module.parameters():
            parameter.data += parameter.requires_grad * 0.03 * torch.randn_like(parameter)
        return policy


@contextlib.contextmanager
def server(config, log, *flags):
    """Start a server with the command that Rollbook prints. The CPU build lacks `vllm serve`, so run its module."""
    from rollbook.engines.vllm.http_client import server_command

    variable, _, _, *words = shlex.split(server_command(config, config.model.max_model_len))
    words = [word for word in words if word != "--enable-sleep-mode"]  # The CPU build rejects it.
    port = free_port("127.0.0.1")
    words += [
        "--port",
        str(port),
        "--enforce-eager",
        "--no-enable-chunked-prefill",
        *(f"--{name}={value}" for name, value in ARGUMENTS.items()),
    ]
    env = os.environ | dict([variable.split("=")]) | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    start = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", *words, *flags]
    with log.open("w") as file, subprocess.Popen(start, env=env, stdout=file, stderr=file, start_new_session=True) as p:
        try:
            p.url = f"http://127.0.0.1:{port}"
            yield p
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(p.pid, signal.SIGKILL)
