"""The queries of docs/queries.md, on a real run."""

import pytest

from tests.analysis.stories import query
from tests.conftest import POSTGRESQL
from tests.plugins import ones
from tests.test_docs import blocks


def in_parts(response, task):
    return {"format": float(response[:1].isdigit()), "ones": ones(response, task)}


@pytest.mark.parametrize("storage", ["sqlite", POSTGRESQL])
def test_each_query_has_rows_and_their_totals_are_the_runs(project, url):
    settings = (f"explorer.reward={__name__}:in_parts", "operators=[length_penalty]", "trainer.learning_rate=0.01")
    project.run(f"buffer.url={url}", "evaluation.samples=3", *settings)
    results = [query(url, sql) for sql in blocks("docs/queries.md", "sql")]
    assert [bool(rows) for rows in results] == [True] * 12
    versions, _, _, pushed, batch, _, truncated, staleness, tokens, *_ = results
    records = query(url, "SELECT * FROM experiences WHERE split = 'train'")
    assert sum(row["records"] for row in versions) == len(records)
    assert pushed[0]["advantage"] == max(row["advantage"] for row in project.history())
    assert {row["step"] for row in batch} == {max((norms := project.metric("train/grad_norm")), key=norms.get)}
    assert len(truncated) == sum(bool(row["truncate_status"] and row["use_count"]) for row in records)
    assert staleness == [{"staleness": 0, "records": len(project.history())}]
    assert sum(row["generated"] for row in tokens) == sum(row["response_tokens"] for row in records)
