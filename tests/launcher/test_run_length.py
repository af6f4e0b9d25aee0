"""`tasks.epochs` ends a run, unless `trainer.steps` is set and ends it first."""

import json

import pytest

from rollbook import open_buffer
from rollbook.analysis.status import status
from rollbook.config.loader import make_config
from rollbook.launcher import run_dir
from tests.formats import archive

UNSET = "trainer.steps=null"


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        (["tasks.path=a.csv"], 100),
        (["tasks.path=a.csv", "tasks.epochs=1"], None),
        (["tasks.path=a.csv", "tasks.epochs=1", "trainer.steps=100"], 100),
        ([], None),
        (["trainer.schedule=cosine"], 100),
    ],
)
def test_the_default_of_100_steps_applies_only_where_nothing_else_ends_the_run(overrides, limit):
    assert make_config({"run_dir": "/run", "model": {"path": "a/model"}}, overrides).step_limit == limit


def test_sft_trains_a_whole_epoch_of_more_than_100_steps(project):
    (project.folder / "chats.jsonl").write_text(
        "\n".join(json.dumps({"prompt": f"{n}+1", "completion": str(n + 1)}) for n in range(103))
    )
    settings = ["trainer={algorithm: sft, groups_per_step: 1, schedule: linear}", "tasks.eval_path=null"]
    project.finish(project.start("train", *settings, f"tasks.path={project.folder}/chats.jsonl", "tasks.epochs=1"))
    assert len(project.batches()) == 103 and "step 103/103" in project.output()
    assert project.metric("train/learning_rate")[103] == pytest.approx(1e-6 / 103)


def test_rl_decays_over_all_sources_and_resumes_from_its_own_config(project):
    project.write_tasks([{}] * 3, "a.jsonl")
    project.write_tasks([{}] * 2, "b.jsonl")
    sources = ", ".join(f"{{name: {name}, path: {project.folder}/{name}.jsonl}}" for name in "ab")
    project.run(f"tasks={{epochs: 1, sources: [{sources}]}}", UNSET, "trainer.schedule=linear")
    assert list(project.metric("train/learning_rate").values()) == pytest.approx([1e-3, 2e-3 / 3, 1e-3 / 3])
    assert "step 3/3" in project.output() and "trainer.steps" not in project.output()
    with run_dir.open_readonly(str(project.run_dir)) as storage:
        assert storage.read(status)["steps"] == 3
    project.config = project.run_dir / "config.yaml"
    project.run("tasks.epochs=2")
    assert sum(map(len, project.batches())) == 10 and "step 6/6" in project.output()


def test_a_run_whose_steps_end_before_its_epochs_says_so(project):
    project.run("tasks.epochs=1", "trainer.steps=1", "tasks.eval_path=null")
    assert "tasks.epochs needs about 20 steps" in project.output()
    assert "with 38 group(s) of tasks.epochs not trained on" in project.output()


def test_a_filled_buffer_is_used_up(project):
    with open_buffer(archive.url_of("sqlite", project.run_dir)) as buffer:
        buffer.put(archive.games())
    project.finish(project.start("train", *archive.SETTINGS, UNSET, "buffer.max_uses=21", "trainer.save_every=200"))
    assert project.step() == 105
