"""The torch engine, with a log of when each request starts and ends."""

import json
import time
from pathlib import Path

from rollbook.config import Config
from rollbook.engines import TorchEngineConfig
from rollbook.engines.base import Engine, Generation, Request

LOG = "requests.jsonl"


class TimedEngineConfig(TorchEngineConfig):
    def start(self, config: Config) -> Engine:
        engine = super().start(config)
        generate, log = engine.generate, (config.run_dir / LOG).open("w", buffering=1)

        async def timed(request: Request) -> Generation:
            began = time.time()
            generation = await generate(request)
            print(json.dumps([generation.versions[0], began, time.time()]), file=log)
            return generation

        engine.generate = timed
        return engine


def seconds_by_version(run_dir: Path) -> dict[int, float]:
    """Return the seconds from the start of each policy version's first request to the end of its last."""
    times: dict[int, list[float]] = {}
    for version, *timestamps in map(json.loads, (run_dir / LOG).read_text().splitlines()):
        times.setdefault(version, []).extend(timestamps)
    return {version: max(timestamps) - min(timestamps) for version, timestamps in times.items()}
