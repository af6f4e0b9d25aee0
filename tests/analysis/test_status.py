import functools
import json
import signal
import subprocess
import sys

import pytest

from rollbook import open_buffer
from rollbook.buffer import retention
from tests.analysis import stories
from tests.project import PLUGINS, until
from tests.records import group


def test_groups_are_counted_by_state_and_drops_by_reason(url, rollbook):
    groups = [group(n, (1.0, 1.0) if n in (2, 3) else (0.0, 1.0)) for n in range(7)]
    group_pks = stories.store(url, groups, ["drop_equal_rewards"])
    stories.store(url, [group("held out")], evaluation=True)
    stories.train(url, 1, group_pks[:2], {"train/tokens": 30, "time/step": 2})
    with open_buffer(url) as buffer:
        buffer.lease(1)
        status = json.loads(rollbook("status", url, "--json").out)
    counts = {"ready": 2, "leased": 1, "trained": 2, "dropped": 2, "outside_where": 0, "eval": 1, "pruned": 0}
    assert (status["step"], status["groups"], status["drops"]) == (1, counts, {"drop_equal_rewards": 2})
    assert status["tokens_per_second"]["trained"] == 15

    stories.write(url, retention.prune, 0)
    text = rollbook("status", url).out
    assert "4 pruned" in text
    assert "2 by drop_equal_rewards" in text


def test_an_empty_buffer_has_a_status_and_no_findings(buffer, url, rollbook):
    assert "step      0, stopped" in rollbook("status", url).out
    assert "Nothing was checked" in rollbook("doctor", url).out


def test_a_finished_run(finished, rollbook):
    status = json.loads(rollbook("status", finished.run_dir, "--json").out)
    assert (status["state"], status["step"], status["steps"], status["workers"]) == ("finished", 6, 6, [])
    assert status["versions"] == {"published": 6, "sampled": 6, "evaluated": 6}
    assert min(status["tokens_per_second"].values()) > 0


def test_it_says_what_a_worker_waits_for_and_notices_its_death(project, rollbook):
    def workers():
        return json.loads(rollbook("status", project.run_dir, "--json", expect=None).out or "{}").get("workers", [])

    trainer = project.start("train")
    until(lambda: [worker for worker in workers() if "waiting" in worker["doing"]])
    assert f"process {trainer.pid} on" in (text := rollbook("status", project.run_dir).out)
    assert "waiting for 2 more group(s) for step 1" in text
    trainer.kill()
    trainer.join()
    assert "dead; it was waiting" in (text := rollbook("status", project.run_dir).out)
    assert "0 of 4, stopped" in text


@pytest.mark.slow
def test_watch_follows_a_queue_to_the_end_of_its_run(project, rollbook):
    slow = f"trainer.algorithm={{name: '{PLUGINS}:SlowGRPO', seconds: 1}}"
    launcher = project.launch("buffer.storage=queue", slow)
    until(project.step)
    command = [sys.executable, "-m", "rollbook.cli", "status", project.run_dir, "--watch", "--json"]
    # A shell starts background jobs, and so perhaps these tests, with SIGINT ignored.
    heed_interrupts = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heed_interrupts) as watcher:
        try:
            assert "Passed: " in rollbook("doctor", project.run_dir, expect=None).out
            assert launcher.wait(90) == 0
            assert any(json.loads(line)["state"] == "finished" for line in watcher.stdout)
        finally:
            watcher.send_signal(signal.SIGINT)
    assert watcher.returncode == 0


def test_status_show_and_doctor_import_nothing_heavy(finished):
    for arguments in (["status"], ["show", "train:0:0"], ["doctor"]):
        command = [sys.executable, "-X", "importtime", "-m", "rollbook.cli", arguments[0], finished.run_dir]
        result = subprocess.run([*command, *arguments[1:]], capture_output=True, text=True)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.stdout
        assert not imported & {"torch", "transformers", "ray", "pyarrow", "fastapi", "sqlalchemy.dialects.postgresql"}
