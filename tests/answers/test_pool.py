"""A response that is costly to read scores 0 and holds up no other."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rollbook import Task
from rollbook.answers import comparison, pool
from rollbook.explorer.rewards import math
from tests.launcher.test_supervisor import all_ended
from tests.project import until

STALL = r"\boxed{\sum_{n=1}^{10^{12}} n}"


def test_more_stalls_than_slots_score_zero_and_let_a_later_response_pass(monkeypatch):
    monkeypatch.setattr(pool, "MAX_ACTIVE_WORKERS", 2)
    small_pool = pool.Pool()
    monkeypatch.setattr(comparison, "shared_pool", lambda: small_pool)
    small_pool.evaluate("x", 5)
    with ThreadPoolExecutor(3) as threads:
        stalls = [threads.submit(math, STALL, Task(answer="7"), timeout=2) for _ in range(3)]
        time.sleep(0.2)
        assert math(r"\boxed{\sqrt{7^2}}", Task(answer="7")) == 1
        assert not all(stall.done() for stall in stalls)
        assert [stall.result() for stall in stalls] == [0, 0, 0]


def test_an_expression_that_stalls_still_gets_its_value_and_leaves_no_process(monkeypatch):
    monkeypatch.setattr(pool, "STALL_SECONDS", 0.001)
    slow_pool = pool.Pool()
    assert slow_pool.evaluate(r"\sum_{n=1}^{3000} n", 100) == {"real": [["4501500.0", "0.0"]]}
    with pytest.raises(TimeoutError):
        slow_pool.evaluate(r"\sum_{n=1}^{10^{12}} n", 0.1)
    template = psutil.Process(slow_pool._template.run(5, os.getpid))
    until(lambda: not template.children(), 30)


def test_the_pool_works_when_user_code_sets_a_default_socket_timeout():
    socket.setdefaulttimeout(1e-6)
    try:
        assert pool.Pool().evaluate("1+1", 5) == {"real": [["2.0", "0.0"]]}
    finally:
        socket.setdefaulttimeout(None)


def test_plain_numbers_and_words_need_no_process(monkeypatch):
    monkeypatch.setattr(comparison, "shared_pool", None)
    for answer, response in [("1,200", "It is $1200."), ("0.75", r"\boxed{\frac34}"), ("yes", "Yes."), ("1,2", "2, 1")]:
        assert (math(response, Task(answer=answer)), math("It is 8.", Task(answer=answer))) == (1, 0)


@pytest.mark.parametrize(
    "answer", ["9^{9^{9^{9}}}", "(10^{9})!", r"\binom{10^{12}}{10^{11}}", "e^{e^{e^{9}}}", "1e99999"]
)
def test_a_huge_value_is_wrong_without_a_timeout(answer, caplog):
    assert math(rf"\boxed{{{answer}}}", Task(answer="7")) == 0
    assert not caplog.records


@pytest.mark.parametrize(
    "piece",
    ["9", "(", "{", " ", "\n", "1,", "1 ", "$", "*", "a ", "is 1 ", "1=", r"\boxed{", r"\[", "Answer: is ", "#### "],
)
def test_a_long_degenerate_response_is_read_quickly(piece):
    started = time.process_time()
    for response in (piece * 50_000, rf"\boxed{{{piece * (1900 // len(piece))}}}", "Answer: " + piece * 900):
        assert [math(response, Task(answer=answer), timeout=0.2) for answer in ("7", "B", "odd")] == [0, 0, 0]
    assert time.process_time() - started < 5


def test_the_processes_end_when_their_owner_is_killed():
    script = "from rollbook.answers.pool import shared_pool; print(shared_pool().evaluate('x', 5), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        children = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert len(children) == 2  # the template and one worker
    until(lambda: all_ended(children), 10)
