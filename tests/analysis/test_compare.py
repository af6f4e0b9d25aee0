"""`rollbook compare`, and `rollbook sql` over several runs."""

import json
import math
import random

import mpmath
import numpy as np
import pytest

from rollbook.analysis.compare import paired_interval
from rollbook.analysis.held_out import read_evaluation
from rollbook.coordinator import run_state
from tests.analysis import stories
from tests.conftest import POSTGRESQL
from tests.records import group


@pytest.mark.parametrize("size", [2, 3, 4, 10, 200])
def test_the_interval_holds_95_percent_of_students_distribution(size):
    rng = random.Random(size)
    differences = np.array([rng.gauss(0.2, 1) for _ in range(size)])
    low, high = paired_interval(differences.tolist())
    t = (high - differences.mean()) / (differences.std(ddof=1) / math.sqrt(size))
    outside = mpmath.betainc((size - 1) / 2, 0.5, 0, (size - 1) / (size - 1 + t**2), regularized=True)
    assert float(outside) == pytest.approx(0.05, abs=2e-4)
    assert (low + high) / 2 == pytest.approx(differences.mean())


@pytest.mark.parametrize("storage", ["sqlite", POSTGRESQL])
def test_only_the_same_tasks_are_paired_and_every_episode_counts(url, tmp_path, rollbook):
    other = f"sqlite:///{tmp_path}/other.db"
    stories.evaluate(url, 0, [0.0] * 4)
    stories.evaluate(url, 9, [1.0, 0.0, 1.0, 1.0, 1.0])
    stories.evaluate(other, 7, [None, 1.0, 1.0, 1.0], ["question 0", "question 1", "question 2", "another question"])
    stories.fail(other, "eval:4@7", "eval:4")
    stories.write(other, run_state.put_metrics, 7, {"eval/lowest_reward": -1.0})
    held_out = json.loads(rollbook("compare", url, other, "--json").out)["held_out"]
    assert (held_out["steps"], held_out["tasks"], held_out["unpaired"]) == ([9, 7], 4, [1, 1])
    assert (held_out["reward"], held_out["difference"], held_out["solved_only"]) == ([0.75, 0.0], -0.75, [2, 1])
    out = rollbook("compare", url, other).out
    assert "A        | [reward 1, stop] worth 1.0\n    B        | [reward -1, truncated] worth None" in out
    assert "[reward -1, KeyError]" in out
    assert "B has 4 episode(s): 1 truncated, 1 failed or without a reward." in out
    assert (
        "no evaluation at step 0. Its evaluated steps: 7." in rollbook("compare", url, other, "--step", 0, expect=2).err
    )


def test_an_unscored_episode_never_beats_a_wrong_one_if_no_lowest_reward_was_logged(tmp_path):
    stories.evaluate(url := f"sqlite:///{tmp_path}/book.db", 0, [None, -1.0])
    assert stories.write(url, read_evaluation, 0, 1.0)["eval:0"].reward == -1


def test_a_real_run_compares_as_it_was_logged(finished, copy, rollbook):
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace("group_size: 6", "group_size: 7"))
    report = json.loads(rollbook("compare", finished.run_dir, copy, "--step", 2, "--json").out)
    assert report["settings"] == {"explorer.group_size": ["6", "7"]}
    assert report["held_out"]["reward"] == pytest.approx([finished.metric("eval/reward")[2]] * 2)
    assert report["held_out"]["interval"] is None


@pytest.mark.parametrize("storage", ["sqlite", POSTGRESQL])
def test_several_runs_are_queried_at_once(url, tmp_path, rollbook):
    stories.train(url, 1, stories.store(url, [group("x", info={"k": 5})]))
    for name, count in (("a", 1), ("b", 2)):
        stories.store(f"sqlite:///{tmp_path}/runs/{name}/book.db", [group(n) for n in range(count)])

    def rows(sql):
        out = rollbook("sql", tmp_path / "runs", url, sql, "--format", "json").out
        return [tuple(row.values()) for row in json.loads(out)]

    counts = rows("SELECT run, count(*) FROM experiences GROUP BY run ORDER BY run")
    assert counts[:2] == [(f"{tmp_path}/runs/a", 2), (f"{tmp_path}/runs/b", 4)]
    assert rows("SELECT count(*) FROM Experiences") == [(8,)]
    assert rows("SELECT DISTINCT info ->> 'k' FROM experiences JOIN training_log USING (run, group_id)") == [(5,)]
    assert rows("SELECT count(*) FROM experiences NATURAL JOIN training_log") == [(4,)]
    assert len(rows("SELECT * FROM experiences")) == 8
    assert rows("SELECT count(*) FROM experiences WHERE group_id = 1 AND turn = '0'") == [(2,)]  # as in one run
    assert "read-only" in rollbook("sql", tmp_path / "runs", "DELETE FROM metrics", expect=2).err
    assert "no such column" in rollbook("sql", tmp_path / "runs", 'SELECT "rewrd" FROM experiences', expect=2).err
