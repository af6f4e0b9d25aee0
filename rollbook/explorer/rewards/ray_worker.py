"""A judge's worker as a Ray actor, with resources of its own. It has the interface of `hosting.Host`."""

import os
import pickle
import threading
from collections.abc import Callable
from typing import Any

import ray

from rollbook.config import Config, plugin_files
from rollbook.utils.polling import Poller
from rollbook.utils.subprocess_worker import RAY_ADDRESS, outcome_of

_connecting = threading.Lock()


class RayWorker:
    """The actor belongs to the explorer's process, and ends with it."""

    def __init__(self, config: Config) -> None:
        self._config, self._actor = config, None

    def run(self, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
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
        with _connecting:
            if not ray.is_initialized():
                ray.init(os.environ[RAY_ADDRESS], logging_level="ERROR")
        asked = self._config.launcher.judge
        actor = ray.remote(_Judge).options(num_cpus=asked.cpus, num_gpus=asked.gpus).remote()
        ready, wait = actor.unpack.remote(plugin_files.collect(self._config)), Poller()
        while not ray.wait([ready], timeout=wait.pause(f"Ray to place a judge, with {asked}"))[0]:
            pass
        ray.get(ready)
        return actor


class _Judge:
    def unpack(self, files: plugin_files.Files) -> None:
        os.environ.update(plugin_files.unpack(files))

    def run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
        return outcome_of(function, arguments)
