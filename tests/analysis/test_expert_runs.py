"""The inspecting commands on a run that also trains on examples from `trainer.expert`."""

import json

import pytest
import torch

from rollbook import open_buffer
from rollbook.analysis import doctor
from tests.project import PLUGINS, Project

CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "1234", strict=True)]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    with Project(tmp_path_factory.mktemp("expert"), tiny_model) as project:
        (project.folder / "expert.json").write_text(
            json.dumps([{"messages": CHAT[: 2 + n % 2 * 2]} for n in range(20)])
        )
        expert = f"trainer.expert={{path: {project.folder}/expert.json, warmup_steps: 1, groups_per_step: 3}}"
        project.run(expert, f"explorer.reward={PLUGINS}:constant", "explorer.truncated_reward=1")
        yield project


def command(project, config, name, *arguments, expect=0):
    project.config = config
    project.finish(project.start(name, *map(str, arguments)), expect=expect)
    return (project.folder / f"{name}.out").read_text()


@pytest.mark.slow
def test_a_replay_leaves_the_examples_alone_and_a_short_one_continues_with_the_next(run, project):
    arguments = ["--into", project.run_dir, "operators=[]", f"explorer.reward={PLUGINS}:constant", "trainer.steps=2"]
    command(project, run.run_dir, "replay", *arguments)
    project.config = project.run_dir / "config.yaml"
    project.run("trainer.steps=4")
    assert project.batches() == run.batches()
    torch.testing.assert_close(project.weights(), run.weights())
    refused = command(project, run.run_dir, "replay", "--into", project.folder / "x", "trainer.expert=null", expect=2)
    assert "trainer.expert cannot" in refused


def test_apply_and_doctor_count_the_rollouts_alone(run, project):
    assert "Groups that can train: 6 before, 6 after." in command(project, run.run_dir, "apply")
    with open_buffer(f"sqlite:///{run.run_dir}/book.db") as buffer:
        assert "no_reward_spread" in [
            result.check for result in doctor.run_checks(buffer._storage) if result.finding and result.finding.serious
        ]


def test_an_export_never_passes_a_users_turn_off_as_the_assistants(run, project):
    command(
        project, run.run_dir, "export", project.folder / "a.jsonl", "--as", "sft", "--where", "group_id LIKE 'expert%'"
    )
    rows = [json.loads(line) for line in (project.folder / "a.jsonl").read_text().splitlines()]
    assert sorted(rows, key=lambda row: len(row["messages"])) == [{"messages": CHAT[:2]}] * 6 + [{"messages": CHAT}] * 5
