"""What a sampler sees, what it draws, and what the `tasks` and `task_history` views then hold."""

import asyncio
import json
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from rollbook import Experience, Group, RollbookError, Task
from rollbook.buffer.storages import SqliteStorage, connect
from rollbook.config.loader import make_config
from rollbook.coordinator import task_history
from rollbook.coordinator.rollout_scheduler import EpisodeFailure
from rollbook.coordinator.task_history import TaskRow
from rollbook.coordinator.workers import Identity, Worker, register, unregister
from rollbook.data.curriculum import Curriculum, History, fill_missing
from rollbook.data.task_sampler import RunDatasets
from rollbook.explorer.rollout import Rollout
from rollbook.explorer.task_draws import TaskDrawer
from rollbook.launcher.run_length import run_limits

SEEN = []


class Watching:
    by = "level"

    def __call__(self, task, history, rng):
        SEEN.append((task.id, history))
        return rng.random()


def forgetful(task, history, rng):
    pass


def rollout(*rewards):
    """A reward of None stands for a truncated response."""
    truncated = {"finish_reason": "length", "truncate_status": "response_truncated"}
    endings = [truncated if reward is None else {"finish_reason": "stop", "reward": reward} for reward in rewards]
    records = [Experience(tokens=[1, 2], action_mask=[False, True], **ending) for ending in endings]
    return Rollout(Group(id="g", experiences=records), [], True)


class Drawing:
    def __init__(self, storage, folder, rows, *overrides):
        (folder / "tasks.jsonl").write_text(
            "".join(json.dumps({"question": "q", "answer": 1} | row) + "\n" for row in rows)
        )
        settings = {"run_dir": str(folder), "model": {"path": "m"}, "tasks": {"path": str(folder / "tasks.jsonl")}}
        config = make_config(settings, overrides)
        worker = Worker(storage, "explorer", run_limits(config), {})
        self.storage, self._drawer = storage, TaskDrawer(config, worker, RunDatasets.read(config).train)

    def draw(self, numbers, version):
        return asyncio.run(self._drawer.draw(numbers, version))

    def finish(self, draw, *rewards):
        self.storage.write(task_history.put_visit, draw.visit(rollout(*rewards)), durable=False)

    def query(self, sql):
        with self.storage.query(sql) as (_, rows):
            return list(map(tuple, rows))


@pytest.fixture
def drawing(tmp_path):
    with closing(SqliteStorage(tmp_path / "book.db")) as storage:
        yield lambda rows, *overrides: Drawing(storage, tmp_path, rows, *overrides)


def test_without_a_sampler_tasks_come_in_order_and_visits_count_in_number_order(drawing):
    run = drawing([{}, {}])
    draws = run.draw(range(3), 0)
    assert [draw.group_id for draw in draws] == ["train:0:0", "train:1:0", "train:0:1"]
    run.finish(draws[2], 1, None, -1, 1)
    run.finish(draws[0], 1, 1)
    assert run.query("SELECT * FROM task_history ORDER BY number") == [
        (0, "train:0", 0, 0, "[1.0, 1.0]", 1.0),
        (2, "train:0", 1, 0, "[1.0, null, -1.0, 1.0]", 0.0),
    ]
    assert run.query("SELECT * FROM tasks") == [
        ("train:0", "train", "train", "q", "1", '{"question": "q", "answer": 1}', 2, 0.5)
    ]


def test_a_rerun_replaces_its_visit_and_an_episode_without_records_is_a_miss(drawing):
    run = drawing([{}])
    [first], [rerun] = run.draw([0], 0), run.draw([0], 2)
    for draw, reward in ((first, 0), (rerun, 1), (first, 0.5)):
        run.finish(draw, reward)
    assert run.query("SELECT policy_version, mean_reward FROM task_history") == [(2, 1.0)]
    failure = EpisodeFailure("g/0", "g", "train:0", "workflow", 1, "error", "")
    assert first.visit(Rollout(None, [failure], False)).rewards == [None]


def test_a_sampler_sees_only_the_visits_of_older_weights(url, tmp_path):
    with closing(connect(url)) as storage:
        run = Drawing(storage, tmp_path, [{"level": 1}], f"tasks.sampler={__name__}:Watching")
        first, second, _unfinished = run.draw(range(3), 0)
        run.finish(second, 1, None)
        run.finish(first, 0.5, 0.5)
        SEEN.clear()
        run.draw([3], 0)
        run.draw([4], 1)
    assert SEEN == [("train:0", []), ("train:0", [[0.5, 0.5], [1, 0]])]


def test_the_first_draw_of_a_number_stands(drawing):
    run = drawing([{}] * 50, f"tasks.sampler={__name__}:Watching")
    draws = run.draw(range(4), 0)
    other = drawing([{}] * 50, "tasks.sampler=curriculum", "seed=1")
    assert [draw.group_id for draw in other.draw(range(4), 3)] == [draw.group_id for draw in draws]
    late = replace(draws[1].visit(rollout(1)), number=0)
    assert run.storage.write(task_history.put_draws, [late]) == {0: draws[0].task.id} != {0: late.task.id}


def test_a_run_without_groups_forgets_its_tasks_if_it_restarts_with_others(drawing):
    def restart(fingerprint):
        settings = {"explorer": {"tasks.path": fingerprint}}
        run.storage.write(register, Identity.of_this_process("id", "explorer"), settings)
        run.storage.write(unregister, "id")

    run = drawing([{}] * 50, "tasks.sampler=curriculum")
    restart("50 tasks")
    run.draw(range(4), 0)
    restart("50 tasks")
    assert run.query("SELECT count(*) FROM task_history") == [(4,)]
    restart("1 task")
    drawing([{"answer": 2}], "tasks.sampler=curriculum").draw(range(4), 0)
    assert run.query("SELECT id, answer, visits FROM tasks") == [("train:0", "2", 4)]


def test_a_corrected_row_replaces_the_stored_task(drawing):
    for answer in (1, 2):
        run = drawing([{"answer": answer}])
        run.finish(run.draw([answer], 0)[0], 1)
    assert run.query("SELECT answer FROM tasks") == [("2",)]


def test_sources_keep_their_weights_under_a_sampler(drawing, tmp_path):
    path = tmp_path / "tasks.jsonl"
    sources = f"tasks.sources=[{{name: a, path: {path}, weight: 3}}, {{name: b, path: {path}}}]"
    run = drawing([{}] * 3, "tasks.path=null", sources, "tasks.sampler=curriculum")
    draws = run.draw(range(20), 0)
    assert Counter(draw.task.source for draw in draws) == {"a": 15, "b": 5}
    assert len({draw.group_id for draw in draws}) == 20


def test_the_curriculum_finds_the_level_with_signal_among_tasks_that_it_has_never_seen(drawing):
    levels = ["always", "never", "always or never", "sometimes"]
    rows = [{"info": {"level": levels[row % 4]}, "solved": row % 8 < 4} for row in range(4000)]
    run, rng = drawing(rows, "tasks.sampler={name: curriculum, by: info.level}"), np.random.default_rng(0)
    drawn = []
    for version in range(12):
        for draw in run.draw(range(8 * version, 8 * version + 8), version):
            drawn.append(level := draw.task.row["info"]["level"])
            rate = {"always": 1, "never": 0, "sometimes": 0.4}.get(level, draw.task.row["solved"])
            run.finish(draw, *map(float, rng.random(8) < rate))
    assert drawn[-48:].count("sometimes") >= 32  # Uniform sampling gives 12.


def test_the_posterior_is_that_of_mopps():
    history, decay, (alpha, beta) = [[1, 0, 0], [1, 1, 0.5], [0, 0, 0]], 0.7, (1, 1)
    for rewards in history:
        alpha = decay * alpha + (1 - decay) + rewards.count(1)
        beta = decay * beta + (1 - decay) + len(rewards) - rewards.count(1)
    assert Curriculum(decay=decay).posterior(history) == pytest.approx((alpha, beta))
    assert Curriculum(pass_reward=0).posterior([fill_missing([0, None, None])]) == (2, 3)


def test_the_prior_of_a_cohort_recovers_the_distribution_of_its_pass_rates():
    rng = np.random.default_rng(0)
    peers = [list(rng.random(8) < rate) for rate in rng.beta(2, 5, 3000)]
    assert Curriculum().posterior(History([], peers)) == pytest.approx((2, 5), rel=0.15)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tasks.sampler={name: curriculum, by: levl}"], "column 'levl'.*Did you mean 'level'"),
        (["tasks.sampler={name: curriculum, target: 2}"], "target"),
        (["tasks.sampler=curriculum", "trainer.algorithm=sft"], "needs an algorithm with rollouts"),
        ([f"tasks.sampler={__name__}:forgetful"], "forgetful failed on train:0: .*must return a number, not None"),
    ],
)
def test_a_mistake_is_named(drawing, overrides, message):
    with pytest.raises(RollbookError, match=message):
        drawing([{"level": 1}], *overrides).draw([0], 0)


def test_a_row_is_stored_as_valid_json_without_media():
    prompt = [{"role": "user", "content": [{"type": "image", "image": "data:image/png;base64,AAAA"}]}]
    row = {"images": ["data:;base64,AAAA", "cat.png"], "note": "data:a,b\0", "score": float("nan")}
    stored = TaskRow.of(Task(id="a:0", prompt=prompt, row=row), "eval")
    assert json.loads(stored.data) == {"images": ["[media]", "cat.png"], "note": "data:a,b\ufffd", "score": None}
    assert "AAAA" not in stored.prompt and stored.answer is None
