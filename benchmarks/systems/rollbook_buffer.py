"""Rollbook's buffer, through its public API: put, lease and ack."""

import itertools

import numpy as np

from benchmarks.systems.round_trip import serve
from benchmarks.workload import BATCH_GROUPS, Batch, Sample
from rollbook import Experience, Group, open_buffer


def groups_of(batch: Batch) -> list[Group]:
    return [
        Group(id=group[0].task_id, experiences=[_experience(sample) for sample in group], priority=group[0].reward)
        for group in batch
    ]


def _experience(sample: Sample) -> Experience:
    return Experience(
        tokens=sample.tokens,
        action_mask=np.arange(len(sample.tokens)) >= sample.prompt_length,
        logprobs=np.concatenate([np.zeros(sample.prompt_length, np.float32), sample.logprobs]),
        finish_reason="stop",
        prompt=sample.prompt,
        response=sample.response,
        reward=sample.reward,
        policy_version=sample.policy_version,
        task_id=sample.task_id,
        episode_id=f"{sample.task_id}/{sample.member}",
    )


class RollbookBuffer:
    build = staticmethod(groups_of)

    def __init__(self, url: str) -> None:
        self._buffer, self._steps = open_buffer(url), itertools.count(1)

    def write(self, built: list[Group]) -> None:
        self._buffer.put(built, timeout=0)

    def read(self) -> list[Experience]:
        lease = self._buffer.lease(BATCH_GROUPS)
        lease.ack(step=next(self._steps))
        return [record for group in lease.groups for record in group.experiences]

    def sample(self, record: Experience) -> Sample:
        task_id, member = record.episode_id.split("/")
        arrays = record.tokens, record.logprobs[record.action_mask]
        rest = record.prompt, record.response, record.reward, record.policy_version
        return Sample(task_id, int(member), int(record.action_mask.argmax()), *arrays, *rest)

    def close(self) -> None:
        self._buffer.close()


if __name__ == "__main__":
    serve(RollbookBuffer)
