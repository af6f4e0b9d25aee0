"""What a buffer stores about where a group came from, its messages and its tool calls."""

import json

import pytest

from rollbook import Group, RollbookError
from rollbook.buffer import conversation, metrics, write
from rollbook.buffer.filter_result import FilterResult
from rollbook.buffer.storages.sandboxed_sql import sandboxed_queries
from rollbook.coordinator import batches, run_state
from rollbook.experience import WrittenGroup
from tests.records import column, group, record


def test_a_group_keeps_its_origin_and_its_records_their_layouts(buffer):
    laid_out = record().replace(message_layout=conversation.layout_of([user("\0 \ud83d")], [], "", None))
    sampled, written = Group(id="a", experiences=[record(), laid_out]), WrittenGroup(id="b", experiences=[record()])
    inserts = [
        write.GroupInsert(sampled, source="sums", explorer="host:1"),
        write.GroupInsert(written, parent_id="a", added_by="relabel"),
    ]
    buffer._storage.write(write.put, inserts)
    leased = buffer.lease(2).groups
    assert leased == [sampled, written]
    assert [stored.message_layout for stored in leased[0].experiences] == [None, laid_out.message_layout]
    rows = buffer.query("SELECT DISTINCT group_id, source, explorer, written, parent_id, added_by FROM experiences")
    assert sorted(tuple(row.values()) for row in rows) == [
        ("a", "sums", "host:1", False, None, None),
        ("b", None, None, True, "a", "relabel"),
    ]


def test_an_outside_ack_is_logged_but_is_no_step_of_the_trainer(buffer):
    buffer.put([group("a")])
    buffer.lease(1).ack(step=5)
    assert column(buffer, "SELECT step FROM training_log") == [5, 5]
    assert buffer._storage.read(run_state.last_step) == 0


def test_the_tool_calls_view_has_a_row_for_each_call_and_skips_other_info(buffer):
    calls = [
        {"name": "add", "arguments": {"a": 1}, "result": "1", "error": None, "seconds": 0.5},
        {"name": None, "arguments": None, "result": "Error: bad JSON", "error": "bad JSON", "seconds": "soon"},
    ]
    others = [3, "text", {"one": calls[0]}, ["text", 1, None, [calls[0]]]]
    buffer.put([group(f"other {index}", [0], info={"tool_calls": value}) for index, value in enumerate(others)])
    buffer.put([group("a", [0], info={"tool_calls": calls}, task_id="t", episode_id="e", turn=1), group("none")])
    first, second = buffer.query("SELECT * FROM tool_calls ORDER BY position")
    ids = {"experience_id": 500000, "group_id": "a", "task_id": "t", "episode_id": "e", "turn": 1}
    assert first | {"arguments": json.loads(first["arguments"])} == ids | calls[0] | {"position": 0}
    assert second == ids | calls[1] | {"position": 1, "seconds": None}
    assert column(buffer, "SELECT name FROM tool_calls WHERE CAST(arguments ->> 'a' AS INTEGER) = 1") == ["add"]


@pytest.mark.parametrize(
    "sql",
    [
        'SELECT avg("rewrd") FROM experiences',
        "SELECT 'it''s', /* ' */ 1 FROM experiences -- '\n WHERE \"rewrd\" > 0",
        'WITH e AS (SELECT reward FROM experiences) SELECT 1 FROM e ORDER BY"rewrd"',
    ],
)
def test_a_typo_in_double_quotes_is_an_error(buffer, sql):
    with pytest.raises(RollbookError, match="rewrd"):
        buffer.query(sql)
    with pytest.raises(Exception, match="rewrd"), sandboxed_queries(buffer._storage, 10, 100) as select:
        select(sql, 1)


def test_double_quotes_still_name_columns(buffer):
    buffer.put([group("a")])
    sql = """SELECT "a""`b", '"text"' AS text FROM (SELECT avg("reward") AS "a""`b" FROM "experiences") e -- "typo\""""
    assert buffer.query(sql) == [{'a"`b': 0.5, "text": '"text"'}]
    with pytest.raises(RollbookError, match="rewrd"):
        buffer.lease(1, where='"rewrd" > 0')


def test_reward_parts_and_sources_get_metrics():
    def sums(*parts):
        return metrics.metric_sums([[record(reward=1.0, info={"rewards": {"format": part}})] for part in parts])

    means = metrics.rollout_metrics([("easy", sums(1.0, None)), ("hard", sums(0.0, 0.5)), (None, sums(0.5))])
    assert {name: value for name, value in means.items() if name.endswith("/format")} == {
        "rollout/reward/format": 0.5,
        "rollout/easy/reward/format": 1.0,
        "rollout/hard/reward/format": 0.25,
    }
    assert means["rollout/easy/reward"] == 1.0


@pytest.mark.parametrize("storage", ["sqlite"])
@pytest.mark.parametrize("sources", [[], [{"name": "train"}, {"name": "rare"}]])
def test_a_source_named_train_has_metrics_unless_it_is_tasks_path(buffer, sources):
    rollouts = group("a")
    sums = metrics.metric_sums([rollouts.experiences])
    result = FilterResult(rollouts.experiences, [None, None], None, 0.0, sums, "signature")
    buffer._storage.write(run_state.put, "explorer_settings", {"tasks.sources": sources})
    group_pks = buffer._storage.write(write.put, [write.GroupInsert(rollouts, result, source="train")])
    means = buffer._storage.read(batches._rollout_metrics, group_pks)
    assert means.get("rollout/train/reward") == (means["rollout/reward"] if sources else None)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def test_conversations_are_rebuilt_however_the_history_was_rewritten():
    system, tools = {"role": "system", "content": "Be brief."}, [{"name": "add"}]
    result = {"role": "tool", "name": "add", "content": "2"}
    picture = user([{"type": "text", "text": "Look."}, {"type": "image"}])
    calls = [  # Each has its messages, its tools and its record's `prompt`.
        ([system, user("1+1")], tools, "Be brief.\n\n1+1"),
        ([system, user("1+1"), assistant("r0"), result, result], tools, "2\n\n2"),
        ([system, user("1+1"), assistant("r1"), user("")], tools, ""),
        ([user("A summary."), assistant("r2, edited"), picture], [], "Look.<image>"),
    ]
    records, parent = [], None
    for turn, (messages, offered, prompt) in enumerate(calls):
        layout = conversation.layout_of(messages, offered, prompt, parent)
        records.append(record(turn=turn, prompt=prompt, response=f"r{turn}").replace(message_layout=layout))
        parent = conversation.conversation_of(records[-1], parent)
    assert [(rebuilt.messages, rebuilt.tools) for rebuilt in conversation.conversations(records)] == [
        ([*messages, assistant(f"r{turn}")], offered) for turn, (messages, offered, _) in enumerate(calls)
    ]
    assert not any("1+1" in laid_out.message_layout for laid_out in records)
    assert conversation.conversations(records[1:]) is conversation.conversations([record()]) is None
    with pytest.raises(ValueError, match="malformed"):
        conversation.conversations([record().replace(message_layout="[]")])
