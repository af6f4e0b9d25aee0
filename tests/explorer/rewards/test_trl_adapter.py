"""Rewards written for TRL: naming them directly, the form of their completions, and null columns."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from rollbook import Task, plugins
from rollbook.config.loader import make_config
from rollbook.errors import ConfigError
from rollbook.explorer.rewards import Trl
from tests.explorer import stage
from tests.explorer.rewards.test_runner import rewards, scored
from tests.records import read_tasks, record

HERE = __name__


def of_text(completions, scale=1, **kwargs):
    return [scale * float(completion.count("a")) for completion in completions]


def of_messages(prompts, completions, **kwargs):
    return [float(completion[0]["content"].count("a")) for completion in completions]


async def of_messages_later(completions, **kwargs):
    return [float(completion[-1].get("content").count("a")) for completion in completions]


def of_declared_text(completions: list[str], **kwargs):
    return [float(completion.count("a")) for completion in completions]


def with_a_task_column(completions, task, **kwargs):
    return [float(completion.count(letter)) for completion, letter in zip(completions, task, strict=True)]


def without_kwargs(task, completions):
    return with_a_task_column(completions, task)


def of_kwargs_alone(**kwargs):
    return of_text(**kwargs)


class AsClass:
    def __init__(self, letter):
        self.letter = letter

    def __call__(self, completions, **kwargs):
        return [float(completion.count(self.letter)) for completion in completions]


def rollbooks_own(completions, task, **options):
    return [float(completion.count(task.row["task"])) for completion in completions]


def with_an_option_named_prompts(response, task, prompts, **options):
    return float(response.count(prompts))


def takes_tests(completions, tests, **kwargs):
    return tests


def reads_kwargs(completions, **kwargs):
    return kwargs["tests"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("of_text", "of_messages", "of_messages_later", "with_a_task_column")),
        *((name, {}) for name in ("without_kwargs", "of_kwargs_alone")),
        ("with_an_option_named_prompts", {"prompts": "a"}),
        ("of_text", {"scale": 2, "weight": 0.5, "conversational": False}),
        ("AsClass", {"letter": "a"}),
        ("rollbooks_own", {"batch": True}),
    ],
)
def test_a_reward_is_called_as_its_signature_asks(name, options):
    reward = {"name": f"{HERE}:{name}", **options}
    make_config({"run_dir": "unused", "model": {"path": "unused"}, "explorer": {"reward": reward}}, [])
    assert rewards(scored(reward, ["b", "aa"], Task(prompt="Well?", row={"task": "a"}))) == [0, 2]


def test_a_function_that_declares_text_gets_text_under_a_system_prompt():
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Well?"}]
    assert rewards(scored(f"{HERE}:of_declared_text", ["b", "aa"], Task(prompt=prompt))) == [0, 2]


def test_trls_own_rewards_can_be_named_directly():
    assert rewards(scored("trl.rewards:think_format_reward", ["4", "<think></think>5"])) == [0, 1]


def test_a_wrong_option_is_refused_with_the_config():
    with pytest.raises(ConfigError, match="Unknown key 'leter'"):
        plugins.check("reward", {"name": f"{HERE}:AsClass", "leter": "a"})


def test_a_parameter_that_is_no_column_is_named():
    rollout = scored(f"{HERE}:takes_tests", ["a"], Task(prompt="Well?", row={"test": 1}))
    assert "takes 'tests', but no task has that column" in rollout.failures[0].error


@pytest.mark.parametrize("function", ["takes_tests", "reads_kwargs"])
@pytest.mark.parametrize("kind", ["parquet", "all-null parquet", "null in jsonl", "absent in jsonl", "csv"])
def test_a_null_column_is_passed_as_none(tmp_path, function, kind):
    last = None if kind == "all-null parquet" else "assert"
    rows = [{"prompt": "Add.", "tests": None}, {"prompt": "Code.", "tests": last}]
    path = tmp_path / f"tasks.{kind.split()[-1]}"
    if "parquet" in kind:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif kind == "csv":
        path.write_text("prompt,tests\nAdd.,\nCode.,assert\n")
    else:
        path.write_text("\n".join(map(json.dumps, [{"prompt": "Add."} if "absent" in kind else rows[0], rows[1]])))
    reward = Trl(function=f"{HERE}:{function}")
    assert [reward(["a"], task, [[]], [[record()]]) for task in read_tasks(path)] == [[None], [last]]


@pytest.mark.parametrize("origin", ["parquet", "huggingface"])
@pytest.mark.parametrize("values", [[None, None], [{"code": None, "cases": [{"input": "1", "output": None}]}] * 2])
def test_nulls_in_a_struct_and_in_a_whole_column_are_passed_as_none(tmp_path, origin, values):
    columns = {"prompt": ["Add.", "Code."], "tests": values}
    if origin == "parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "tasks.parquet")
    else:
        pytest.importorskip("datasets").Dataset.from_dict(columns).save_to_disk(tmp_path)
        path = {"name": "huggingface", "path": str(tmp_path)}
    tasks, reward = read_tasks(path), Trl(function=f"{HERE}:takes_tests")
    assert [reward(["a"], task, [[]], [[record()]])[0] for task in tasks] == values
    assert "null" not in json.dumps(tasks[0].row)


def sees_an_open_tag(response, task):
    return float(response.startswith("<think>"))


@pytest.mark.parametrize(("response", "reward"), [("4 or 5", 1), ("4 or 5</think>4", 0)])
def test_a_reward_can_tell_that_thinking_which_the_prompt_opened_never_ended(response, reward):
    thinker = stage.policy("{{ messages[0].content }}<|im_start|>assistant\n<think>\n")
    [only] = stage.records("single_turn", [response], on=thinker, reward=f"{HERE}:sees_an_open_tag")
    assert (only.response, only.reward) == (response, reward)
