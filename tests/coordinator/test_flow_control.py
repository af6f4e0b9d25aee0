"""The decisions of flow control, on a buffer with no model or worker process."""

import pytest

from rollbook.buffer import effects, leases, read, sampling, write
from rollbook.coordinator import batches, rollout_scheduler
from rollbook.coordinator.flow_control import RunLimits
from rollbook.coordinator.workers import Worker
from rollbook.operators.pipeline import Pipeline
from tests.operators.test_operators import apply_operators
from tests.records import group


@pytest.mark.parametrize("storage", ["sqlite"])
def test_the_example_in_the_modules_docstring(buffer):
    storage, limits = buffer._storage, RunLimits(steps=10, groups_per_step=4, max_staleness=1)

    def claims(version):
        return storage.write(rollout_scheduler.reserve_tasks, explorer.id, limits, version, 100).held

    def store(claim, is_dropped=False):
        generated = group(str(claim.task_number), policy_version=0)
        result = Pipeline([], None, True, 5).drop(generated, "test") if is_dropped else apply_operators(generated)
        entry = write.GroupInsert(generated, result, False, claim.task_number, claim.attempt)
        storage.write(
            rollout_scheduler.store_rollouts, [rollout_scheduler.FinishedTask(claim, effects.Entry(entry))], limits
        )

    def lease():
        return storage.write(batches.lease_batch, trainer.id, limits, sampling.Selection(sampling.Order("seq")), 1)

    with Worker(storage, "trainer", limits, {}) as trainer, Worker(storage, "explorer", limits, {}) as explorer:
        first_claims = claims(version=0)
        assert len(first_claims) == 8
        store(first_claims[0], is_dropped=True)
        assert [claim.task_number for claim in claims(version=0)] == list(range(1, 9))
        for claim in first_claims[1:4]:
            store(claim)
        assert lease().waiting_for == "1 more group(s)"
        store(first_claims[4])
        group_pks = lease().batch
        ack = leases.Ack(trainer.id, group_pks, storage.read(read.load_groups, group_pks).record_ids, 1, 1)
        storage.write(batches.commit_step, limits, ack, {}, [], 0)
        assert len(claims(version=0)) == 4
        assert len(claims(version=1)) == 8
