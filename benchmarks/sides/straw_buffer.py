"""straw-queue's durable queue, with a task, and so a lease, for each batch.

straw stores bytes and leaves the format to its user. It gets the cheapest arrangement that we found: one record a
batch, raw arrays, a group's prompt once, arrays decoded without a copy, and no garbage collection.
"""

import itertools
import json

import numpy as np
from straw import Coordinator, Record, SharedFilesystemStore, TaskSpec

from benchmarks.sides.round_trip import serve
from benchmarks.workload import Batch, Sample

Masked = tuple[Sample, np.ndarray]  # with its action mask, which the other buffers also store and return


def encode(batch: list[list[Masked]]) -> bytes:
    header, parts = [], []
    for group in batch:
        first = group[0][0]
        parts += [first.tokens[: first.prompt_length], first.prompt.encode()]
        header.append([(each.member, each.reward, each.policy_version, each.task_id) for each, _ in group])
        for each, mask in group:
            parts += [each.tokens[each.prompt_length :], each.logprobs, np.packbits(mask), each.response.encode()]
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


class StrawSide:
    def __init__(self, folder: str) -> None:
        self._store = SharedFilesystemStore(folder, "bench")
        self._queue = Coordinator(self._store, exclusive_owner="this process")
        self._numbers = itertools.count()
        self._nothing = self._store.publish([], submission_id="nothing")  # an ack needs a result; all share this one

    def build(self, batch: Batch) -> list[list[Masked]]:
        return [[(sample, np.ones(len(sample.logprobs), np.bool_)) for sample in group] for group in batch]

    def write(self, built: list[list[Masked]]) -> None:
        name = f"batch-{next(self._numbers)}"
        stored = self._store.publish([Record(name, encode(built))], submission_id=name)
        self._queue.submit_tasks(name, [TaskSpec(name, input_ref=stored, allow_empty=True)])

    def read(self) -> list[Masked]:
        (taken,) = self._queue.acquire("trainer").assignments
        (record,) = self._store.read(taken.task.input_ref)
        records = decode(record.payload)
        result = {"result_ref": self._nothing, "result_digest": self._nothing.digest}
        self._queue.complete_task(taken.lease, submission_id=f"ack-{taken.task.task_id}", **result)
        return records

    def sample(self, record: Masked) -> Sample:
        return record[0]

    def close(self) -> None:
        self._queue.close()
        self._store.close()


if __name__ == "__main__":
    serve(StrawSide)
