"""Run a reward in a Ray actor, which has the CPUs and GPUs that `launcher.judge` asks for."""

import os
import pickle
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import ray

from rollbook.config import Config, plugin_files
from rollbook.utils.polling import Poller
from rollbook.utils.subprocess_worker import RAY_ADDRESS_VARIABLE, ProcessWorker, call_and_pickle

T = TypeVar("T")

_ray_init_lock = threading.Lock()


class RayWorker(ProcessWorker):
    """A `ProcessWorker` whose process is a Ray actor. The actor belongs to the explorer's process, and ends with it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._actor = None

    def run(self, timeout: float | None, function: Callable[..., T], *arguments: object) -> T:
        result: T
        try:
            actor = self._actor = self._actor or self._start()
            result, failure = pickle.loads(ray.get(actor.run.remote(function, arguments), timeout=timeout))
        except ray.exceptions.GetTimeoutError:
            self.close()
            raise TimeoutError(f"no result after {timeout:g} s, so its actor was ended") from None
        except ray.exceptions.RayError as error:
            self.close()
            raise RuntimeError(f"Ray has lost its actor: {str(error).strip().splitlines()[-1]}") from None
        if failure:
            raise failure
        return result

    def close(self) -> None:
        if self._actor:
            ray.kill(self._actor)
        self._actor = None

    def _start(self) -> Any:
        with _ray_init_lock:
            if not ray.is_initialized():
                ray.init(os.environ[RAY_ADDRESS_VARIABLE], logging_level="ERROR")
        resources = self._config.launcher.judge
        actor = ray.remote(_RewardActor).options(num_cpus=resources.cpus, num_gpus=resources.gpus).remote()
        ready = actor.unpack.remote(plugin_files.collect(self._config))
        poller = Poller()
        while not ray.wait([ready], timeout=poller.next_delay(f"Ray to place a reward worker with {resources}"))[0]:
            pass
        ray.get(ready)
        return actor


class _RewardActor:
    def unpack(self, files: plugin_files.PluginFiles) -> None:
        os.environ.update(plugin_files.unpack(files))

    def run(self, function: Callable[..., object], arguments: tuple[object, ...]) -> bytes:
        return call_and_pickle(function, arguments)
