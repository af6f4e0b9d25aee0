"""The `agent` workflow, with real child processes."""

import json
import os
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest

from rollbook import Task
from rollbook.config import Config, load_config
from rollbook.errors import ConfigError
from rollbook.explorer.workflows import agent
from rollbook.utils import process_tree
from tests.explorer import stage
from tests.manual import ROOT, blocks

pytestmark = pytest.mark.slow

PRELUDE = """
import json, os, subprocess, sys, time, urllib.request
task = json.load(sys.stdin)
def ask():
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    body = json.dumps({"messages": task["messages"]}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
def leave_a_daemon(path):
    subprocess.run(f"sleep 600 & echo $! > {path}", shell=True, start_new_session=True)
"""
seen = []


def remember(response, task, messages):
    seen.append((response, messages[-1]["content"]))
    return 1.0


def launch(code, script=("Two\nlines.",), pass_env=(), **options):
    workflow = {"name": "agent", "command": ["python", "-S", "-c", PRELUDE + code], "pass_env": pass_env}
    return stage.play(workflow, list(script), reward=f"{__name__}:remember", **options)


def wait_until_gone(pid):
    deadline = time.monotonic() + 20
    while psutil.pid_exists(pid):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_each_launch_is_one_episode_and_rewards_see_what_it_printed_last():
    seen.clear()
    rollout = launch("print('A log line.'); ask(); print(ask().upper().split()[0])", size=3)
    assert [len(episode) for episode in stage.by_episode(rollout.group.experiences)] == [2, 2, 2]
    assert seen == [("TWO", "TWO")] * 3 and {record.reward for record in rollout.group.experiences} == {1}


@pytest.mark.parametrize(
    ("output", "response"),
    [
        ("log\nTwo\nlines.", "Two\nlines."),
        ("log\nAnswer: Two\nlines.", "Answer: Two\nlines."),
        ("Three\nlines.", "lines."),
        ('log\n"a\\nb"', "a\nb"),
        ('"a', '"a'),
    ],
)
def test_the_last_output_may_have_several_lines(output, response):
    assert agent._printed_last(output, ["", "Two\nlines."]) == response


def test_an_agent_inherits_no_credentials(monkeypatch):
    withheld = ["OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GEMINI_API_KEY", "PGPASSWORD", "HF_TOKEN", "OPENAI_ORG_ID"]
    for name in (*withheld, "SEARCH_API_KEY", "TOKENIZERS_PARALLELISM"):
        monkeypatch.setenv(name, "real")
    code = "ask(); print(*sorted(name for name, value in os.environ.items() if value == 'real'))"
    launch(code, pass_env=["SEARCH_API_KEY", "OPENAI_API_KEY"])
    assert seen[-1][0] == "SEARCH_API_KEY TOKENIZERS_PARALLELISM"


def test_a_crash_fails_the_episode_with_its_error_and_without_its_key(tmp_path):
    rollout = launch(f"ask(); leave_a_daemon('{tmp_path}/pid'); raise KeyError(os.environ['OPENAI_API_KEY'])")
    [failure], [record] = rollout.failures, rollout.group.experiences
    assert "exited with code 1: KeyError: '***'" in failure.error and "rollbook-" not in failure.traceback
    assert (record.finish_reason, record.reward) == ("error", None)
    wait_until_gone(int((tmp_path / "pid").read_text()))


def test_an_agent_that_hangs_is_ended_with_its_children(tmp_path):
    [failure] = launch(f"leave_a_daemon('{tmp_path}/pid'); time.sleep(600)", timeout=4).failures
    assert "no result after 4 s" in failure.error
    wait_until_gone(int((tmp_path / "pid").read_text()))


def test_an_agent_ends_when_its_explorer_is_killed():
    lifeline, lifeline_end = os.pipe()
    command = process_tree.guarded(["sh", "-c", "sleep 600 & echo $!; wait"], lifeline)
    with (
        subprocess.Popen(["sleep", "600"], pass_fds=[lifeline_end]) as explorer,
        subprocess.Popen(command, pass_fds=[lifeline], stdout=subprocess.PIPE) as guard,
    ):
        os.close(lifeline), os.close(lifeline_end)
        pid = int(guard.stdout.readline())
        explorer.kill()
        assert guard.wait(20) == 128 + signal.SIGKILL and not psutil.pid_exists(pid)


def test_an_agent_that_cannot_start_or_never_calls_the_model_is_reported():
    assert "got no response from the model" in launch("print(42)").failures[0].error
    with pytest.raises(ConfigError, match="'no-such-agent' is not an executable"):
        stage.play({"name": "agent", "command": ["no-such-agent"]}, ["Unused."])


def test_an_agent_that_shows_the_model_the_answer_fails():
    code = "task['messages'] = [{'role': 'user', 'content': json.dumps(task)}]; ask()"
    [failure] = launch(code, task=Task(id="t", prompt="Well?", answer="42")).failures
    assert "holds the task's answer" in failure.error


def test_few_agents_run_at_once_unless_the_config_says_otherwise():
    def concurrency(**explorer):
        return Config(run_dir="unused", model={"path": "none"}, explorer=explorer).explorer.concurrency

    workflow = {"name": "agent", "command": ["python"]}
    assert (concurrency(), concurrency(workflow=workflow), concurrency(workflow=workflow, concurrency=256)) == (
        256,
        16,
        256,
    )


def test_a_tasks_images_reach_the_agent_as_data_urls():
    prompt = [{"role": "user", "content": [np.zeros((2, 2, 3), np.uint8), "What?"]}]
    [message] = json.loads(agent._task_json(Task(prompt=prompt, row={"bytes": b"\0"})))["messages"]
    assert message["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")


def test_the_example_runs_on_the_openai_agents_sdk():
    def script(prompt):
        call = '<tool_call>{"name":"calculator","arguments":{"expression":"6 * 7"}}</tool_call>'
        return "It is 42." if "<tool_response>42" in prompt else call

    policy, config = stage.policy(), load_config(ROOT / "examples/calculator_agent.yaml")
    task = Task(id="t", prompt="What is 6 * 7?", answer=42)
    first, second = stage.records(config.explorer.workflow, script, task, on=policy, reward="math")
    assert second.reward == 1 and np.array_equal(second.tokens[: len(first.tokens)], first.tokens)
    assert stage.gap(policy, [first, second]) < 1e-4


@pytest.mark.parametrize(("workflow", "calls"), [("with_sdk", 1), ("with_second_opinion", 2)])
def test_the_workflows_in_the_docs_run(workflow, calls, tmp_path):
    (path := tmp_path / "workflows.py").write_text("\n".join(blocks("docs/agents.md", "python")))
    assert [record.response for record in stage.records(f"{path}:{workflow}", ["Yes."])] == ["Yes."] * calls
