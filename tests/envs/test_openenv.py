"""The `openenv` environment, against servers that the real `openenv` package builds."""

import json
import random
import runpy

import pytest

from rollbook import Task
from rollbook.errors import ConfigError
from tests.envs.servers import serving
from tests.explorer.stage import by_episode, play, records
from tests.manual import ROOT, Reader, With

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def guessing_url():
    with serving(runpy.run_path(ROOT / "configs/guess_server.py")["app"]) as url:
        yield url


@pytest.fixture(scope="module")
def walking_url():
    """A server with several fields to an action and an observation, which holds only one session at a time."""
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Move(Action):
        steps: int
        remark: str = ""

    class Place(Observation):
        position: int
        goal: int

    class Walk(Environment):
        state = State()

        def reset(self, goal):
            self.position, self.goal = 0, goal
            return Place(position=0, goal=goal, metadata={"solution": "secret"})

        def step(self, action):
            self.position += action.steps
            reward = 1 / self.position
            return Place(position=self.position, goal=self.goal, reward=reward, done=self.position == self.goal)

    with serving(create_fastapi_app(Walk, Move, Place)) as url:
        yield url


def workflow(url, **options):
    return {"name": "environment", "env": {"name": "openenv", "url": url, **options}, "max_env_steps": 4}


WALK = Task(id="walk", row={"goal": 4})


def test_an_action_with_one_field_is_plain_text_and_the_seed_sets_the_game(guessing_url):
    secret = random.Random(5).randint(1, 9)
    turns = records(workflow(guessing_url), ["0", f"It is {secret}"], Task(row={"seed": 5}), size=2)
    for first, second in by_episode(turns):
        assert first.prompt.startswith("Guess my number") and second.prompt == "Higher."
        assert (second.reward, second.info["env_done"]) == (1, True)


def test_episodes_take_turns_on_a_full_server_and_invalid_actions_go_back_to_the_model(walking_url):
    script = ["north", '{"steps": "far"}', '{"steps": 2}']
    episodes = by_episode(records(workflow(walking_url, invalid_action_reward=-1), script, WALK, size=3))
    assert len(episodes) == 3
    for start, not_json, mistyped, halfway in episodes:
        assert [json.loads(turn.prompt) for turn in (start, halfway)] == [{"position": n, "goal": 4} for n in (0, 2)]
        assert "JSON object" in not_json.prompt and "steps: Input should be a valid integer" in mistyped.prompt
        assert halfway.reward == -1 - 1 + 1 / 2 + 1 / 4


def test_keys_choose_the_fields_and_a_wrong_key_stops_the_run(walking_url):
    turns = records(workflow(walking_url, action_key="steps", observation_key="position"), ["2"], WALK)
    assert [turn.prompt for turn in turns] == ["0", "2"]
    for options, meant in (({"action_key": "step"}, "steps"), ({"observation_key": "goals"}, "goal")):
        with pytest.raises(ConfigError, match=f"Did you mean '{meant}'"):
            play(workflow(walking_url, **options), ["2"], WALK)


def test_an_error_of_the_server_fails_the_episode(walking_url):
    [crashed] = play(workflow(walking_url), ['{"steps": 0}'], WALK).failures
    [misplaced] = play(workflow(f"{walking_url}/elsewhere"), ["so"], WALK).failures
    assert "division by zero" in crashed.error and "no OpenEnv server answers" in misplaced.error


def test_the_config_runs(guessing_url, tmp_path, tiny_model):
    small = ("trainer.groups_per_step=1", "explorer.group_size=2", "tasks.eval_path.count=1", "model.max_model_len=512")
    with Reader(tmp_path, tiny_model) as reader:
        overrides = reader.prepare(With(*small, f"explorer.workflow.env.url={guessing_url}", model="bytes"))
        reader.run_small(ROOT / "configs/openenv.yaml", f"run_dir={reader.run_dir}", *overrides)
        assert reader.query("SELECT 1 FROM experiences WHERE prompt = 'Reply with one digit.'")
