"""The environment loop, and users' own workflows."""

import asyncio
import contextlib
import itertools
import sqlite3
import threading
import time

import gymnasium
import pytest

from rollbook import Task
from rollbook.config import Config
from rollbook.experience import DatasetTask
from rollbook.explorer.rollout import resolve_workflow
from tests.explorer import stage
from tests.explorer.stage import play, records
from tests.project import until
from tests.records import column

HERE = "tests.explorer.workflows.test_workflows"


class Corridor(gymnasium.Env):
    """Each `go` is a step nearer to the end. Its database belongs to the thread that made it."""

    closed = 0

    def __init__(self, length=3, scenery=""):
        self._length, self._scenery, self._database = length, scenery, sqlite3.connect(":memory:")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._position = 0
        return f"{self._scenery}{self.np_random.integers(1000)}", {}

    def step(self, action):
        self._database.execute("SELECT 1")
        self._position += action == "go"
        done = self._position == self._length
        return f"{self._scenery}{self._position}", 1.0 if done else -0.25, done, action == "give up", {}

    def close(self):
        self._database.close()
        Corridor.closed += 1


def corridor(env=None, **options):
    return {"name": "environment", "env": {"name": f"{HERE}:Corridor", **(env or {})}, **options}


def test_an_environments_rewards_and_facts_reach_the_records():
    closed, on = Corridor.closed, stage.policy()
    turns = records(corridor(), ["go", "I think <action>stay</action> no, <action> go </action>", " go\n"], on=on)
    assert [(r.turn, r.reward, r.stop_reason, r.step_rewards.sum()) for r in turns] == [
        (0, 0.5, "eos", -0.25),
        (1, 0.5, "eos", -0.25),
        (2, 0.5, "eos", 1.0),
    ]
    assert turns[2].info == {"step_reward": 1.0, "env_done": True, "env_rounds": 3}
    assert [r.prompt for r in turns[1:]] == ["1", "2"]
    assert all(b.tokens[: len(a.tokens)].tolist() == a.tokens.tolist() for a, b in itertools.pairwise(turns))
    assert stage.gap(on, turns) < 1e-4
    assert Corridor.closed == closed + 1


@pytest.mark.parametrize(("response", "rounds"), [("wait", 4), ("give up", 1)])
def test_running_out_of_steps_is_a_normal_scored_ending(response, rounds):
    last = records(corridor(max_env_steps=4, judged=True), [response])[-1]
    assert (last.finish_reason, last.truncate_status, last.stop_reason) == ("stop", None, "max_env_steps")
    assert (last.info["env_done"], last.info["env_rounds"], last.reward) == (False, rounds, 1 - 0.25 * rounds)
    assert last.info["rewards"] == {"constant": 1.0, "steps": -0.25 * rounds}


def test_a_groups_members_meet_one_problem_and_another_task_meets_another():
    first, other = (records(corridor({"length": 1}), ["go"], Task(id=name), size=3) for name in "ab")
    assert len({r.prompt for r in first}) == 1 and first[0].prompt != other[0].prompt


def test_an_actions_closing_tag_may_be_the_stop_string():
    [only] = records(corridor({"length": 1}), ["So <action>go</action> and more"], stop=["</action>"])
    assert only.reward == 1


def test_without_history_each_turn_stands_alone():
    on = stage.policy()
    turns = records(corridor(history=False, system_prompt="Walk."), ["go"], on=on)
    context = on.tokenizer.decode(turns[2].tokens[~turns[2].action_mask])
    assert context == "<|im_start|>system\nWalk.<|im_end|>\n<|im_start|>user\n2<|im_end|>\n<|im_start|>assistant\n"


def test_a_history_that_fills_the_context_ends_the_episode_marked_and_unscored():
    """The context has space for "go" and no more, which the environment would have taken for a whole command."""
    on = stage.policy(max_model_len=348)
    turns = records(corridor({"length": 30, "scenery": "a hall " * 3}), ["go on east"], Task(row={"seed": 1}), on=on)
    *earlier, last = turns
    assert (last.response, last.truncate_status, last.stop_reason) == ("go", "response_truncated", "max_model_len")
    assert last.info["env_rounds"] == len(earlier) > 3
    assert {r.reward for r in turns} == {None} and last.step_rewards is None


def test_an_episode_that_fills_its_context_gives_no_gradient(project):
    project.write_tasks([{}] * 6)
    scenery = {"length": 30, "scenery": "12345"}
    settings = ["explorer.truncated_reward=null", "model.max_model_len=160", "model.max_response_tokens=60"]
    settings += ["model.max_prompt_tokens=150", "explorer.group_size=16", "tasks.epochs=1", "tasks.eval_path=null"]
    project.run(*settings, f"explorer.workflow={corridor(scenery, max_env_steps=8)}")
    truncated = "episode_id IN (SELECT episode_id FROM experiences WHERE finish_reason = 'length')"
    marks = project.query(
        "SELECT DISTINCT truncate_status, stop_reason FROM experiences WHERE finish_reason = 'length'"
    )
    assert {("response_truncated", "max_model_len"), ("prompt_truncated", "max_prompt_tokens")} <= {
        tuple(row.values()) for row in marks
    }
    outcomes = project.query(f"SELECT DISTINCT raw_reward, trainable_tokens, status FROM experiences WHERE {truncated}")
    assert outcomes == [{"raw_reward": None, "trainable_tokens": 0, "status": "dropped"}]
    later = "SELECT 1 FROM experiences a JOIN experiences b USING (episode_id) WHERE a.finish_reason = 'length'"
    assert project.query(f"{later} AND b.turn > a.turn") == []
    whole = column(project, f"SELECT sum(response_tokens) FROM experiences WHERE NOT {truncated}")
    assert [sum(project.metric("train/tokens").values())] == whole != [0]


def test_old_turns_are_dropped_only_on_request_and_that_is_recorded():
    on, env = stage.policy(max_model_len=300), {"length": 12, "scenery": "room "}
    turns = records(corridor(env), ["go"], on=on, model={"max_response_tokens": 20}, drop_old_turns=True)
    assert turns[-1].info["env_done"] and max(len(r.tokens) for r in turns) <= 300
    dropped = [r.info.get("dropped_turns", 0) for r in turns]
    context = on.tokenizer.decode(turns[-1].tokens)
    assert dropped[0] == 0 < dropped[-1] == 12 - context.count("<|im_start|>assistant")
    assert turns[0].prompt in context and "room 11<" in context and "room 1<" not in context
    assert stage.gap(on, turns) < 1e-4


async def three_turns(task, chat):
    for _ in range(3):
        await chat.send("And?")


@pytest.mark.parametrize("written", ["message.content | trim", "' ' + message.content"])
def test_ids_are_extended_under_a_template_that_trims_or_pads_responses(written):
    template = stage.TEMPLATE.replace("'\\n' + message.content -", f"'\\n' + ({written}) -")
    turns = records(f"{HERE}:three_turns", [" so \n"], on=stage.policy(template))
    assert template != stage.TEMPLATE
    assert all(b.tokens[: len(a.tokens)].tolist() == a.tokens.tolist() for a, b in itertools.pairwise(turns))


async def penalised(task, chat):
    await chat.send("And?")
    chat.reward_step(-3)
    await chat.send("And?")


def test_a_truncated_episodes_reward_is_the_truncated_reward_without_its_step_rewards():
    turns = records(f"{HERE}:penalised", ["so", "x" * 20], model={"max_response_tokens": 8}, truncated_reward=-0.5)
    assert [(turn.finish_reason, turn.reward) for turn in turns] == [("stop", -0.5), ("length", -0.5)]


def test_ids_are_extended_past_a_stop_string():
    on = stage.policy()
    first, second, _ = records(f"{HERE}:three_turns", ["so. more"], on=on, stop=["."])
    assert first.response == "so."
    assert on.tokenizer.decode(second.tokens[len(first.tokens) - 3 :]).startswith("so.<|im_end|>\n<|im_start|>user")


async def swallows_everything(task, chat):
    try:
        response = await chat.send("And?")
    except BaseException:
        response = None
    return len(response)


async def in_a_task_group(task, chat):
    async with asyncio.TaskGroup() as group:
        group.create_task(chat.send("And?"))
    return 1.0


async def retries_for_ever(task, chat):
    while True:
        with contextlib.suppress(BaseException):
            return len(await chat.send("And?"))


@pytest.mark.parametrize("workflow", ["swallows_everything", "retries_for_ever", "in_a_task_group"])
def test_no_way_of_calling_hides_a_truncation(workflow):
    [truncated] = records(f"{HERE}:{workflow}", ["a long response"], model={"max_response_tokens": 2})
    assert (truncated.finish_reason, truncated.truncate_status, truncated.reward) == (
        "length",
        "response_truncated",
        None,
    )


everyone = threading.Barrier(200)


async def blocks_until_all_have_come(task, chat):
    await chat.send("1")
    everyone.wait(60)
    return 1.0


def test_hundreds_of_episodes_run_at_once_though_each_blocks():
    threads = threading.active_count()
    assert [r.reward for r in records(f"{HERE}:blocks_until_all_have_come", ["a"], size=200)] == [1.0] * 200
    until(lambda: threading.active_count() < threads + 10)


async def first_member_hangs(task, chat):
    await chat.send("1")
    time.sleep(4 if chat.episode_id == "g/0" else 0)
    await chat.send("2")


def test_a_workflow_that_blocks_times_out_alone():
    rollout = play(f"{HERE}:first_member_hangs", ["a"], size=2, timeout=2)
    assert [(r.finish_reason, r.reward) for r in rollout.group.experiences] == [
        ("error", None),
        ("stop", 1),
        ("stop", 1),
    ]


async def names_its_loop(task, chat):
    await chat.send("1")
    chat.info["loop"] = id(asyncio.get_running_loop())


def test_episodes_can_share_one_loop():
    assert len({r.info["loop"] for r in records(f"{HERE}:names_its_loop", ["a"], size=4, shared_loop=True)}) == 1


def not_async(task, chat):
    return 1.0


async def sends_a_number(task, chat):
    await chat.send(7)


async def awaits_what_was_cancelled(task, chat):
    (future := asyncio.Future()).cancel()
    await future


@pytest.mark.parametrize(
    ("workflow", "cause"),
    [("not_async", "async def"), ("sends_a_number", "takes text"), ("awaits_what_was_cancelled", "was cancelled")],
)
def test_a_mistaken_workflow_is_a_failure_that_names_the_mistake(workflow, cause):
    assert cause in play(f"{HERE}:{workflow}", ["a"]).failures[0].error


def test_a_row_may_name_its_workflow(project):
    (project.folder / "mine.py").write_text(
        "async def twice(task, chat):\n    await chat.send('1'), await chat.send('2')"
    )
    project.write_tasks([{"workflow": "mine.py:twice"}, {}])
    project.run("trainer.steps=1", "model.max_response_tokens=99", "tasks.workflow_key=workflow")
    assert column(project, "SELECT max(turn) FROM experiences WHERE split = 'train' GROUP BY task_id") == [1, 0]


def test_a_task_gets_its_rows_workflow_or_else_its_datasets_or_else_the_explorers():
    configured = {"name": "single_turn", "system_prompt": "Be brief."}
    sources = [{"name": "talk", "path": "unused", "workflow": f"{HERE}:three_turns"}]
    config = Config(
        run_dir="unused", model={"path": "unused"}, tasks={"sources": sources}, explorer={"workflow": configured}
    )
    assert resolve_workflow(config, DatasetTask(source="talk")) == ("talk", f"{HERE}:three_turns")
    assert resolve_workflow(config, DatasetTask(source="talk", workflow="single_turn")) == ("talk", "single_turn")
    assert resolve_workflow(config, Task(id="talk:0")) == (None, configured)
    assert resolve_workflow(config, Task(workflow="single_turn")) == (None, configured)


def test_a_long_episode_is_computed_once_whatever_the_budget():
    on, embedded = stage.policy(), []
    turns = records(corridor({"length": 30}), ["go"], on=on)
    turns = [*turns, *records(corridor({"length": 30}), [" go"], on=on)]
    on.module.get_input_embeddings().register_forward_hook(lambda _, x, __: embedded.append(x[0].numel()))
    for part in on.micro_batches(turns, 100):
        on.score([turns[position] for position in part])
    assert sorted(embedded) == [len(turns[29].tokens) - 1, len(turns[59].tokens) - 1]
