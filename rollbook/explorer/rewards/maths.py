"""The `math` reward.

math-verify runs in a process of its own. Its time limits need the main thread, and a reply such as 9^9^9^9 can hold
the interpreter's lock for hours, so only a process can be stopped.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from rollbook.task import Task

_lock = threading.Lock()
_verifiers: dict[int, subprocess.Popen[str]] = {}  # by the id of the process that owns it, so a fork starts its own


def math(response: str, task: Task, timeout: float = 5.0) -> float:
    r"""1 if the response's final answer equals the task's, else 0. Raises TimeoutError after `timeout` seconds.

    The task's answer may be a number, LaTeX, a solution with `\boxed{}`, or GSM8K's text with the answer after `####`.
    """
    if task.answer is None or not str(task.answer).strip():
        raise ValueError("the math reward needs an answer, and this task has none; set tasks.answer_key")
    with _lock:
        verifier = _verifiers.get(os.getpid())
        if verifier is None or verifier.poll() is not None:
            verifier = _verifiers[os.getpid()] = _start()
        assert verifier.stdin and verifier.stdout
        print(json.dumps([task.answer, response, timeout], default=str), file=verifier.stdin, flush=True)
        if not (line := verifier.stdout.readline()):
            with verifier:
                if verifier.wait() == -signal.SIGALRM:
                    raise TimeoutError(f"math-verify was stopped after {timeout:g} s")
            raise RuntimeError(f"math-verify ended with exit code {verifier.returncode}")
    if (verdict := json.loads(line)) is None:
        raise ValueError(f"math-verify finds no value in the task's answer {task.answer!r:.80}")
    return float(verdict)


def _start() -> subprocess.Popen[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("verifier.py"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
