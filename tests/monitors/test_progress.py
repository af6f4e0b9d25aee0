"""What the terminal and a notebook show of a run's progress."""

import contextlib
import dataclasses
import os
import pty
import shutil
import sqlite3
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from rollbook.buffer.schema import records
from rollbook.launcher.watching import try_read
from rollbook.monitors import notebook
from rollbook.monitors.progress import Progress, Sample, read_progress

ON_A_TERMINAL = r"""
import subprocess
from rollbook.monitors.progress import LiveWorker, Progress, Sample
from rollbook.monitors.terminal import terminal_display

workers = [LiveWorker("id", "explorer", 1, "host", "loading the model: 1/4 tensors")]
sample = Sample("[bold]question", "\x1b]0;title\x07", 1.0, False)
with terminal_display() as display, display.relaying_children():
    display.update(Progress(3, 10, 20.0, {"rollout/reward": 0.5}, workers, None, sample))
    subprocess.run(["echo", "from a worker"])
"""


def test_progress_is_that_of_the_last_step(finished):
    progress = try_read(finished.run_dir, read_progress)
    assert progress.steps_text() == "6 of 6 steps"
    assert f"reward {finished.metric('rollout/reward')[6]:.3f}, length " in progress.metrics_text()
    assert all(word in progress.metrics_text() for word in ("truncated", "grad norm", "tokens/s"))
    stored = finished.query("SELECT prompt, response FROM experiences WHERE split = 'train'")
    assert {"prompt": progress.sample.prompt, "response": progress.sample.response} in stored
    assert dataclasses.replace(progress, total_steps=106, seconds_per_step=1.5).steps_text().endswith("0:02:30 left")


def test_an_empty_response_is_shown_with_its_prompt(finished, tmp_path):
    run_dir = shutil.copytree(finished.run_dir, tmp_path / "copy")
    with contextlib.closing(sqlite3.connect(run_dir / "book.db", isolation_level=None)) as book:
        book.execute(f"UPDATE {records.name} SET response = ''")
    sample = try_read(finished.run_dir, read_progress).sample
    assert try_read(run_dir, read_progress).sample == dataclasses.replace(sample, response="")


def test_a_notebook_gets_a_short_curve_and_a_response_as_text():
    progress = Progress(5000, 5000, sample=Sample("<b>", "<script>alert(1)</script>", None, True))
    curves = {"rollout/reward": [(step, step / 5000) for step in range(1, 5001)], "eval/reward": [(0, 0.0)]}
    page = ElementTree.fromstring(f"<div>{notebook.render(progress, curves)}</div>")
    assert [code.text for code in page.iter("code")] == ["<b>", "<script>alert(1)</script>"]
    heights = [float(point.split(",")[1]) for point in next(page.iter("polyline")).get("points").split()]
    assert len(heights) == notebook.MAX_POINTS and heights == sorted(heights, reverse=True)


@pytest.mark.slow
def test_a_terminal_gets_a_bar_below_the_workers_lines():
    controller, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "80", "PYTHONIOENCODING": "utf-8"}
    subprocess.run([sys.executable, "-c", ON_A_TERMINAL], stdout=terminal, stderr=terminal, env=env, check=True)
    os.write(terminal, b"END")
    output = b""
    while not output.endswith(b"END"):
        output += os.read(controller, 2**16)
    os.close(controller), os.close(terminal)
    before, _, after = output.decode().partition("from a worker")
    assert "[bold]question" in before and "\x07" not in before
    assert before.endswith("\x1b[2K")  # The bar was erased first, and is then drawn again.
    assert all(text in after for text in ("━", "3 of 10 steps, 0:02:20 left", "reward 0.500", "1/4 tensors"))
