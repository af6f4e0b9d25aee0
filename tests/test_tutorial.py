"""docs/tutorial.md, run from top to bottom on the real model, with fewer steps and held-out tasks."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rollbook import open_run
from tests.manual import examples

HELD_OUT_TASKS = 3


def shorten(text):
    """Train for one step at first, and for one more under the better reward."""
    return re.sub(r"steps: \d+", "steps: 1", re.sub(r"steps=\d+", "steps=2", text))


def run_command(words):
    program = {"python": [sys.executable], "rollbook": [sys.executable, "-m", "rollbook"]}[words[0]]
    result = subprocess.run([*program, *map(shorten, words[1:])], capture_output=True, text=True)
    # After a single step, so many responses are truncated that `doctor` calls it serious.
    assert result.returncode == int("SERIOUS" in result.stdout), result.stdout + result.stderr
    return result.stdout


def first_step(folder):
    return open_run(folder).sql(
        "SELECT e.response, e.raw_reward, e.reward, l.advantage, json_extract(t.data, '$.origin') AS origin "
        "FROM experiences e JOIN tasks t ON t.id = e.task_id JOIN training_log l ON l.experience_id = e.id "
        "WHERE l.step = 1 ORDER BY e.episode_id"
    )


@pytest.mark.slow
def test_the_tutorial_runs_and_its_operator_removes_the_hacks_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = {}
    for example in examples("docs/tutorial.md"):
        if example.language == "shell":
            printed[example.text] = run_command(example.words)
        else:  # The first line of such a block is a comment with its file's name.
            Path(re.match(r"# (\S+)\n", example.text)[1]).write_text(shorten(example.text))
        if example.text == "python make_tasks.py":
            held_out = Path("eval.jsonl").read_text().splitlines(keepends=True)
            Path("eval.jsonl").write_text("".join(held_out[:HELD_OUT_TASKS]))

    def output_of(text):
        [output] = [output for command, output in printed.items() if text in command]
        return output

    advice = output_of("rollbook doctor")  # It must not recommend a setting that the config already has.
    assert "Raise model.max_response_tokens." in advice and "truncated_reward" not in advice

    first, fixed = (first_step(folder).to_pylist() for folder in ("runs/first", "runs/fixed"))
    assert [record["response"] for record in fixed] == [record["response"] for record in first]
    is_hack = [record["raw_reward"] == 1 and record["origin"] in record["response"] for record in first]

    responses, total_reward, advantage = output_of("AS total_reward").splitlines()[1].split()
    assert int(responses) == float(total_reward) == sum(is_hack) > 0 and float(advantage) > 0
    assert f" {sum(is_hack)} rescored" in output_of("rollbook apply")
    for before, after, hacks in zip(first, fixed, is_hack, strict=True):
        assert after["reward"] == (0 if hacks else before["reward"])
        assert after["advantage"] <= 0 or not hacks
    assert any(record["reward"] == 1 and record["advantage"] > 0 for record in fixed)

    assert re.search(r"To evaluate it: \S*rollbook run runs/fixed/config.yaml\n", output_of("rollbook replay"))
    assert [line.split()[:2] for line in output_of("AS right_answers").splitlines()[1:]] == [
        [run, step] for run in ("runs/first", "runs/fixed") for step in "01"
    ]
    assert open_run("runs/fixed").status()["step"] == 2
    assert "Miami" in output_of("ask.py")
    shutil.rmtree("runs")  # pytest would keep these gigabytes of checkpoints.
