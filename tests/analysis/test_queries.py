"""The queries of docs/queries.md, on a real run."""

import pytest

from rollbook.buffer import write
from rollbook.experience import WrittenGroup
from tests.analysis import stories
from tests.analysis.stories import query
from tests.conftest import POSTGRESQL
from tests.plugins import ones
from tests.records import record
from tests.test_docs import blocks


def in_parts(response, task):
    return {"format": float(response[:1].isdigit()), "ones": ones(response, task)}


@pytest.mark.parametrize("storage", ["sqlite", POSTGRESQL])
def test_each_query_has_rows_and_their_totals_are_the_runs(project, url):
    settings = (f"explorer.reward={__name__}:in_parts", "operators=[length_penalty]", "trainer.learning_rate=0.01")
    project.write_tasks([{"level": number % 2} for number in range(4)])
    project.run(f"buffer.url={url}", "evaluation.samples=3", *settings)
    calls = [{"name": "add", "error": error, "seconds": seconds} for error, seconds in ((None, 1), ("Timeout", 3))]
    example = WrittenGroup(id="example", experiences=[record(info={"tool_calls": calls})])
    stories.write(url, write.put, [write.GroupInsert(example, parent_id="train:0:0", added_by="relabel")])
    results = [query(url, sql) for sql in blocks("docs/queries.md", "sql")]
    assert [bool(rows) for rows in results] == [True] * 19
    versions, _, _, pushed, batch, _, truncated, staleness, tokens, *_ = results
    hardest, held_out, levels, forgotten, sources, [added], [tool], [failed_call] = results[11:]
    records = query(url, "SELECT * FROM experiences WHERE split = 'train'")
    assert sum(row["records"] for row in versions) == len(records)
    assert pushed[0]["advantage"] == max(row["advantage"] for row in project.history())
    assert {row["step"] for row in batch} == {max((norms := project.metric("train/grad_norm")), key=norms.get)}
    assert len(truncated) == sum(bool(row["truncate_status"] and row["use_count"]) for row in records)
    assert staleness == [{"staleness": 0, "records": len(project.history())}]
    assert sum(row["generated"] for row in tokens) == sum(row["response_tokens"] for row in records)
    assert [row["visits"] for row in hardest] == [2] * len(forgotten) == [2] * 4
    assert all(row["answer"] == str(int(row["prompt"].removesuffix("+1")) + 1) for row in held_out)
    assert [(int(row["level"]), row["tasks"], row["visits"]) for row in levels] == [(0, 2, 4), (1, 2, 4)]
    assert [(row["source"], bool(row["explorer"]), row["records"]) for row in sources] == [("train", True, 48)]
    parent_rewards = [row["raw_reward"] for row in records if row["group_id"] == "train:0:0"]
    assert added["parent_reward"] == pytest.approx(sum(parent_rewards) / 6)
    assert tool == {"name": "add", "calls": 2, "error_rate": 0.5, "seconds": 2, "slowest": 3}
    assert failed_call["error"] == "Timeout"
