"""What must hold in a run's buffer at any moment. Each check reads with a single query, so a worker may be running."""

import json
from collections import defaultdict

import pytest


def _from_json(value):
    """PostgreSQL's views give JSON as objects, and SQLite's give it as text."""
    return json.loads(value) if isinstance(value, str) else value


class Ledger:
    """Remembers every rollout, use and draw that it has seen in the buffer. None may vanish or change later."""

    QUERY = """
        SELECT 'rollout' AS kind, id AS number, episode_id AS name, response AS text, raw_reward AS value
        FROM experiences
        UNION ALL SELECT 'use', experience_id, CAST(step AS TEXT), NULL, advantage FROM training_log
        UNION ALL SELECT 'draw', number, task_id, NULL, NULL FROM task_history
    """

    def __init__(self):
        self._seen = set()

    def check(self, project):
        rows = {tuple(row.values()) for row in project.query(self.QUERY)}
        assert not self._seen - rows, f"These rows were stored, and are now lost or changed: {self._seen - rows}"
        self._seen = rows


# A stale group's task is run again, and the new group replaces the old one's visit and its writes to the state.
_IS_LATEST_ATTEMPT = (
    "g.attempt >= 0 AND NOT EXISTS "
    "(SELECT 1 FROM groups later WHERE later.task_number = g.task_number AND later.attempt > g.attempt)"
)


def check_draws(project):
    """Check that each task number has one draw, that its group is of that task, and that its visit has its rewards."""
    rows = project.query(
        "SELECT h.number, h.task_id, h.rewards, e.task_id AS stored_task_id, e.raw_reward FROM task_history h "
        f"LEFT JOIN groups g ON g.task_number = h.number AND {_IS_LATEST_ATTEMPT} "
        "LEFT JOIN experiences e ON e.group_id = g.id ORDER BY h.number, e.id"
    )
    visits = defaultdict(list)
    for row in rows:
        visits[row["number"]].append(row)
    assert list(visits) == list(range(len(visits))), "A task number has no draw."
    for records in visits.values():
        visit = records[0]
        if visit["stored_task_id"] is None:
            assert visit["rewards"] is None, f"The visit {visit} counts, but its group is not stored."
        else:
            assert {record["stored_task_id"] for record in records} == {visit["task_id"]}, records
            assert _from_json(visit["rewards"]) == pytest.approx([record["raw_reward"] for record in records]), records


def check_counted_once(project):
    """Check that the counting operator's saved state has one write for each group, with that group's own number."""
    rows = project.query(
        "SELECT id AS position, group_id, value, NULL AS dropped_by FROM operator_state WHERE key = '\"count\"' "
        "UNION ALL SELECT NULL, g.id, (SELECT min(info) FROM records WHERE group_seq = g.seq), g.dropped_by "
        f"FROM groups g WHERE {_IS_LATEST_ATTEMPT} "
        "UNION ALL SELECT NULL, NULL, NULL, dropped_by FROM groups WHERE dropped_by = 'stale'"
    )
    writes = sorted((row["position"], row["group_id"], int(row["value"])) for row in rows if row["position"])
    groups = {row["group_id"]: json.loads(row["value"]) for row in rows if row["group_id"] and not row["position"]}
    assert sorted(group_id for _, group_id, _ in writes) == sorted(groups), "A group is counted twice, or not at all."
    for _, group_id, number in writes:
        assert groups[group_id]["number"] == number, f"{group_id} has another number than the state."
    numbers = [number for _, _, number in writes]
    assert numbers == sorted(set(numbers)), f"Two groups have the same number: {writes}"
    replaced_count = sum(row["group_id"] is None for row in rows)
    assert max(numbers, default=0) <= len(numbers) + replaced_count, f"A number was skipped: {writes}"


def check_added_once(project):
    """Check that `add_answers` has added two groups to each odd task's group, which train in the same step."""
    rows = project.query(
        "SELECT e.group_id, e.parent_id, e.task_id, min(t.step) AS step FROM experiences e "
        "LEFT JOIN training_log t ON t.experience_id = e.id WHERE e.split = 'train' "
        "GROUP BY e.group_id, e.parent_id, e.task_id"
    )
    children = defaultdict(dict)
    for row in rows:
        children[row["parent_id"]][row["group_id"]] = row
    parents = children.pop(None, {})
    assert children.keys() <= parents.keys(), "An added group has no parent."
    for group_id, parent in parents.items():
        answer = int(parent["task_id"].partition(":")[2]) + 1
        assert children[group_id].keys() == ({f"{group_id}+1", f"{group_id}+2"} if answer % 2 else set()), group_id
        if parent["step"]:
            assert all(child["step"] == parent["step"] for child in children[group_id].values()), group_id
