"""A program written for a release must keep working, so a line of public.txt may be extended but never removed."""

import pytest

from tests.surface import listing


@pytest.fixture(scope="module")
def facts():
    return listing.facts()


def test_nothing_public_is_gone_or_changed(facts):
    assert sorted(listing.pinned() - facts) == [], "Put it back. For a new optional argument, edit the line instead."


def test_nothing_has_become_public_by_accident(facts):
    assert sorted(facts - listing.pinned()) == [], "Make it private, or run: python -m tests.surface.listing"


def test_a_run_has_the_public_metrics_and_values_and_a_strategy_its_columns(project):
    (project.folder / "mine.py").write_text(
        "class Own:\n    order = 'priority, use_count, last_used, born, policy_version, seq'"
    )
    project.run("operators=[drop_truncated]", f"buffer.strategy={project.folder}/mine.py:Own")
    metrics = {
        "rollout": "reward truncated response_tokens entropy",
        "eval": "reward judged reward_se truncated pass@1",
        "train": "loss grad_norm learning_rate tokens logprob_gap staleness"
        " importance_weight importance_capped clipped",
        "time": "step train publish load_weights",
        "operator": "drop_truncated/dropped",
        "buffer": "waiting",
    }
    logged = {row["name"] for row in project.query("SELECT name FROM metrics")}
    assert {f"{kind}/{name}" for kind, names in metrics.items() for name in names.split()} <= logged
    endings = project.query("SELECT DISTINCT status, dropped_by, stop_reason FROM experiences WHERE split = 'train'")
    expected = {("trained", None, "eos"), ("dropped", "drop_truncated", "max_response_tokens")}
    assert {tuple(row.values()) for row in endings} == expected
