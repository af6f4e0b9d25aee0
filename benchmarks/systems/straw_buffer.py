"""straw-queue's durable queue, with a task, and so a lease, for each batch.

straw stores bytes and leaves the format to its user. It gets the cheapest arrangement that we found: one record per
batch, raw arrays, a group's prompt once, arrays decoded without a copy, and no garbage collection.
"""

import itertools
import json

import numpy as np
from straw import Coordinator, Record, SharedFilesystemStore, TaskSpec

from benchmarks.systems.round_trip import serve
from benchmarks.workload import Batch, Sample

Masked = tuple[Sample, np.ndarray]  # a sample and its action mask, which the other buffers also store and return


def encode(batch: list[list[Masked]]) -> bytes:
    header, parts = [], []
    for group in batch:
        first = group[0][0]
        parts += [first.tokens[: first.prompt_length], first.prompt.encode()]
        header.append([(sample.member, sample.reward, sample.policy_version, sample.task_id) for sample, _ in group])
        for sample, mask in group:
            parts += [
                sample.tokens[sample.prompt_length :],
                sample.logprobs,
                np.packbits(mask),
                sample.response.encode(),
            ]
    sizes = [len(part) if isinstance(part, bytes) else part.nbytes for part in parts]
    return b"".join([json.dumps([header, sizes]).encode(), b"\n", *parts])


def decode(payload: bytes) -> list[Masked]:
    start = payload.index(b"\n") + 1
    header, sizes = json.loads(payload[:start])
    view, records = memoryview(payload), []
    parts = (view[low:high] for low, high in itertools.pairwise(itertools.accumulate(sizes, initial=start)))
    for group in header:
        context, prompt = np.frombuffer(next(parts), np.int32), str(next(parts), "utf-8")
        for member, reward, version, task_id in group:
            tokens = np.concatenate([context, np.frombuffer(next(parts), np.int32)])
            logprobs = np.frombuffer(next(parts), np.float32)
            mask = np.unpackbits(np.frombuffer(next(parts), np.uint8), count=len(logprobs)).view(np.bool_)
            response = str(next(parts), "utf-8")
            sample = Sample(task_id, member, len(context), tokens, logprobs, prompt, response, reward, version)
            records.append((sample, mask))
    return records


class StrawBuffer:
    def __init__(self, folder: str) -> None:
        self._store = SharedFilesystemStore(folder, "bench")
        self._queue = Coordinator(self._store, exclusive_owner="this process")
        self._numbers = itertools.count()
        self._empty_result = self._store.publish([], submission_id="nothing")  # Every ack needs a result.

    def build(self, batch: Batch) -> list[list[Masked]]:
        return [[(sample, np.ones(len(sample.logprobs), np.bool_)) for sample in group] for group in batch]

    def write(self, built: list[list[Masked]]) -> None:
        name = f"batch-{next(self._numbers)}"
        stored = self._store.publish([Record(name, encode(built))], submission_id=name)
        self._queue.submit_tasks(name, [TaskSpec(name, input_ref=stored, allow_empty=True)])

    def read(self) -> list[Masked]:
        (assignment,) = self._queue.acquire("trainer").assignments
        (record,) = self._store.read(assignment.task.input_ref)
        records = decode(record.payload)
        result = {"result_ref": self._empty_result, "result_digest": self._empty_result.digest}
        self._queue.complete_task(assignment.lease, submission_id=f"ack-{assignment.task.task_id}", **result)
        return records

    def sample(self, record: Masked) -> Sample:
        return record[0]

    def close(self) -> None:
        self._queue.close()
        self._store.close()


if __name__ == "__main__":
    serve(StrawBuffer)
