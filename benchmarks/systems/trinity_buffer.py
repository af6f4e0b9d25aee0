"""Trinity-RFT's SQL buffer, in process, which spares it a call to a Ray actor. Its read marks records as consumed."""

import asyncio
import itertools
import os
import warnings
from typing import Any, NoReturn

import ray
import torch
from sqlalchemy.exc import SAWarning
from trinity.buffer import get_buffer_reader, get_buffer_writer
from trinity.common.config import StorageConfig
from trinity.common.experience import EID, Experience

from benchmarks.systems.round_trip import serve
from benchmarks.workload import BATCH_RECORDS, Batch, Sample


class TrinityBuffer:
    def __init__(self, url: str) -> None:
        config = StorageConfig(
            name="bench",
            storage_type="sql",
            path=url,
            schema_type="experience",
            batch_size=BATCH_RECORDS,
            wrap_in_ray=False,
        )
        self._writer, self._reader = get_buffer_writer(config), get_buffer_reader(config)
        self._loop = asyncio.new_event_loop()

    def build(self, batch: Batch) -> list[Experience]:
        return [
            Experience(
                eid=EID(task=sample.task_id, run=sample.member),
                tokens=torch.from_numpy(sample.tokens),
                prompt_length=sample.prompt_length,
                logprobs=torch.from_numpy(sample.logprobs),
                prompt_text=sample.prompt,
                response_text=sample.response,
                reward=sample.reward,
                info={"model_version": sample.policy_version},
            )
            for sample in itertools.chain(*batch)
        ]

    def write(self, built: list[Experience]) -> None:
        self._loop.run_until_complete(self._writer.write(built))

    def read(self) -> list[Experience]:
        return self._loop.run_until_complete(self._reader.read())

    def sample(self, record: Experience) -> Sample:
        arrays = record.tokens.numpy(), record.logprobs.numpy()
        rest = record.prompt_text, record.response_text, record.reward, record.info["model_version"]
        return Sample(record.eid.task, record.eid.run, record.prompt_length, *arrays, *rest)

    def close(self) -> None:
        for client in (self._writer, self._reader):  # Neither has a public way to close its connections.
            if client._async_storage:
                self._loop.run_until_complete(client._async_storage.engine.dispose())
        self._loop.close()


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("This benchmark must not start Ray.")


if __name__ == "__main__":
    ray.init = _refuse  # A remote call would start Ray through this name too.
    os.environ["TRINITY_LOG_LEVEL"] = "WARNING"  # Otherwise it would log a line per write.
    warnings.simplefilter("ignore", SAWarning)  # Its reader and its writer declare the same tables.
    serve(TrinityBuffer)
