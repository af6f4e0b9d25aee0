"""The adapters, on the real TextWorld and ALFWorld packages."""

import json
from importlib import resources

import pytest

from rollbook import Task, plugins
from rollbook.envs import text_games
from rollbook.errors import ConfigError
from tests.explorer import hosted, stage
from tests.records import read_tasks

pytestmark = pytest.mark.slow

APPLE, TABLE, SHELF = "Apple_bar_1", "DiningTable_bar_1", "Shelf_bar_1"
PROBLEM = f"""(define (problem apple) (:domain alfred)
(:objects agent1 - agent {APPLE} - object {TABLE} {SHELF} - receptacle AppleType - otype
    DiningTableType ShelfType - rtype loc_bar_0 loc_bar_1 loc_bar_2 - location)
(:init (atLocation agent1 loc_bar_0) (objectType {APPLE} AppleType) (pickupable {APPLE}) (inReceptacle {APPLE} {TABLE})
    (receptacleType {TABLE} DiningTableType) (receptacleType {SHELF} ShelfType) (objectAtLocation {APPLE} loc_bar_1)
    (receptacleAtLocation {TABLE} loc_bar_1) (receptacleAtLocation {SHELF} loc_bar_2)
    (canContain DiningTableType AppleType) (canContain ShelfType AppleType))
(:goal (and (exists (?r - receptacle) (exists (?o - object)
    (and (inReceptacle ?o ?r) (objectType ?o AppleType) (receptacleType ?r ShelfType)))))))"""
WALKTHROUGH = ["go to diningtable 1", "take apple 1 from diningtable 1", "go to shelf 1", "Put apple 1 in/on shelf 1."]


@pytest.fixture(autouse=True)
def fresh_workers():
    yield
    for worker in text_games._workers.values():
        worker.close()


def test_textworld_makes_a_game_that_its_walkthrough_wins(tmp_path, monkeypatch):
    import textworld

    monkeypatch.chdir(tmp_path)
    env = {"name": "textworld", "folder": str(tmp_path / "games"), "quest_length": 2}
    game = plugins.build("env", env)
    opening, _ = game.reset(seed=3)
    for odd in ("save", "look. script", "", "\\n \0 é", "x" * 999, "quit"):
        assert game.step(odd)[1:3] == (0, False)
    game.close()
    assert "$$" not in opening and "Commands: " in opening
    assert [path.name for path in tmp_path.iterdir()] == ["games"]

    [description] = tmp_path.glob("games/*/game.json")
    walkthrough = textworld.Game.load(str(description)).walkthrough
    turns = stage.records({"name": "environment", "env": env}, ["sing", *walkthrough], Task(row={"seed": 3}), size=4)
    for episode in stage.by_episode(turns):
        assert episode[0].prompt == opening
        assert (episode[-1].reward, episode[-1].info["env_done"], len(episode)) == (1, True, 3)


def test_alfworld_plays_the_games_in_its_data_folder_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    with pytest.raises(ConfigError, match="alfworld-download"):
        read_tasks({"name": "alfworld"}, "environment")
    data = resources.files("alfworld") / "data"
    grammar = (data / "alfred.twl2").read_text().replace("UNKNOWN GOAL", "put an apple on the shelf")
    grammar = grammar.replace("move {o} to {r}", "put {o} in/on {r}")
    for name in ("solvable", "other"):
        (folder := tmp_path / "json_2.1.1/train" / name / "trial").mkdir(parents=True)
        game = {"pddl_domain": (data / "alfred.pddl").read_text(), "grammar": grammar, "pddl_problem": PROBLEM}
        (folder / "game.tw-pddl").write_text(json.dumps(game | {"solvable": name == "solvable"}))
    [task] = read_tasks({"name": "alfworld"}, "environment")

    workflow = {"name": "environment", "env": {"name": "alfworld", "processes": 1}, "max_env_steps": 5}
    for script, reward, stop_reason in ((["go", *WALKTHROUGH], 1, "eos"), (WALKTHROUGH[:3], 0, "max_env_steps")):
        for episode in stage.by_episode(stage.records(workflow, script, task, size=3)):
            assert "Your task is to: put an apple on the shelf" in episode[0].prompt
            assert (episode[-1].reward, episode[-1].stop_reason, len(episode)) == (reward, stop_reason, 5)
    assert text_games._workers[0].run(60, hosted.idle_games) == 3  # The second group reused the first's games.
