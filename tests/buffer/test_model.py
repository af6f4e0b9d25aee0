"""Compare every storage with a model of the buffer that is simple enough to be obviously right."""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from rollbook import Group, open_buffer
from tests.records import group, ids


@dataclass
class Stored:
    group: Group
    arrival: int
    born: int
    priority: float
    uses: int = 0
    last_used: int = 0
    leased: bool = False


DECAYING = {"name": "priority", "use_decay": 0.5, "age_decay": 0.25}
ORDERS = {
    "fifo": lambda s, now: s.arrival,
    "lru": lambda s, now: (s.last_used, s.arrival),
    "lfu": lambda s, now: (s.uses, -s.arrival),
    "priority": lambda s, now: (-s.priority, s.arrival),
    "decaying": lambda s, now: (-(s.priority - 0.5 * s.uses - 0.25 * (now - s.born)), s.arrival),
}
priorities = st.sampled_from([-1.0, 0.0, 0.5, 2.0])


class Machine(RuleBasedStateMachine):
    def __init__(self, url):
        super().__init__()
        self.url, self.buffer = url, open_buffer(url)
        self.stored, self.leases, self.log, self.clock = {}, [], [], 0

    @rule(new=st.lists(st.tuples(st.integers(0, 25), st.lists(st.integers(0, 2), min_size=1, max_size=3), priorities)))
    def put(self, new):
        groups = [group(*arguments) for arguments in new]
        self.buffer.put(groups)
        for added in groups:
            self.stored.setdefault(added.id, Stored(added, len(self.stored), self.clock, added.priority))

    @rule(
        count=st.integers(1, 4),
        strategy=st.sampled_from([*ORDERS, "random"]),
        max_uses=st.integers(1, 3),
        min_reward=st.sampled_from([None, None, 2]),
    )
    def lease(self, count, strategy, max_uses, min_reward):
        where = min_reward and f"reward >= {min_reward}"
        spec = DECAYING if strategy == "decaying" else strategy
        lease = self.buffer.lease(count, strategy=spec, max_uses=max_uses, where=where)
        free = [s for s in self.stored.values() if not s.leased and s.uses < max_uses]
        free = [s for s in free if max(record.reward for record in s.group.experiences) >= (min_reward or 0)]
        if strategy == "random":
            assert len(set(ids(lease)) & {s.group.id for s in free}) == len(lease.groups) == min(count, len(free))
        else:
            assert (
                ids(lease) == [s.group.id for s in sorted(free, key=lambda s: ORDERS[strategy](s, self.clock))][:count]
            )
        for leased in lease.groups:
            stored = self.stored[leased.id]
            assert (leased.experiences, leased.priority) == (stored.group.experiences, stored.priority)
            stored.leased = True
        if lease.groups:
            self.leases.append(lease)

    @precondition(lambda self: self.leases)
    @rule(index=st.integers(0, 9), priority=st.none() | priorities)
    def ack(self, index, priority):
        lease = self.leases.pop(index % len(self.leases))
        self.clock += 1
        updates = {} if priority is None else {lease.groups[0].id: priority}
        lease.ack(step=self.clock, priorities=updates)
        for name in ids(lease):
            stored = self.stored[name]
            stored.uses, stored.last_used, stored.leased = stored.uses + 1, self.clock, False
            stored.priority = updates.get(name, stored.priority)
            self.log += [(self.clock, name)] * len(stored.group.experiences)

    @precondition(lambda self: self.leases)
    @rule(index=st.integers(0, 9))
    def release(self, index):
        lease = self.leases.pop(index % len(self.leases))
        lease.release()
        for name in ids(lease):
            self.stored[name].leased = False

    @precondition(lambda self: not self.leases)
    @rule()
    def reopen(self):
        self.buffer.close()
        self.buffer = open_buffer(self.url)

    @invariant()
    def the_views_agree(self):
        rows = self.buffer.query("SELECT group_id, status, use_count, priority FROM experiences ORDER BY id")
        assert [tuple(row.values()) for row in rows] == [
            (name, "leased" if s.leased else "trained" if s.uses else "ready", s.uses, s.priority)
            for name, s in self.stored.items()
            for _ in s.group.experiences
        ]
        logged = self.buffer.query("SELECT step, group_id FROM training_log")
        assert sorted(tuple(row.values()) for row in logged) == sorted(self.log)

    def teardown(self):
        self.buffer.close()


def test_a_storage_behaves_as_the_model_does(new_url):
    run_state_machine_as_test(lambda: Machine(new_url()), settings=settings(max_examples=25, stateful_step_count=40))
