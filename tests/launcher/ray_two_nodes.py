"""Run by test_ray.py, as root, in a network namespace of its own.

The head is in that namespace. The other node has its own network, process ids and host name, is joined to the head by a
virtual cable, and does not see the folder `private`.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import ray

from tests import postgres
from tests.launcher.test_ray import begin_scenario
from tests.project import Project, until

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{HEAD}:6379"
START = [str(Path(sys.executable).with_name("ray")), "start", "--block", "--object-store-memory=100000000"]
QUICK_TO_NOTICE = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "4000"}
REWARD = """
import ray
from scoring import count_ones


def reward(response, task):
    assert ray.get_runtime_context().get_actor_id()
    return count_ones(response)
"""
SIBLING_MODULE = """
def count_ones(text):
    return text.count("1") - 0.01 * len(text)


def keep(experiences):
    return experiences
"""


@contextlib.contextmanager
def running(command, log):
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | QUICK_TO_NOTICE) as process,
    ):
        try:
            yield process
        finally:
            kill_tree(process)


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for descendant in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.send_signal(signal.SIGKILL)


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@contextlib.contextmanager
def cluster(folder):
    for words in ("link add bridge0 type bridge", f"addr add {HEAD}/24 dev bridge0", "link set bridge0 up"):
        ip(words)
    script = (
        f"hostname other && mount -t tmpfs none {folder}/private && ip link set lo up && "
        "until ip link set far up 2>/dev/null; do sleep 0.1; done && "
        f"ip addr add {OTHER}/24 dev far && "
        f"{shlex.join(START)} --address={ADDRESS} --node-ip-address={OTHER} --num-cpus=3"
    )
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        head = [*START, "--head", f"--node-ip-address={HEAD}", "--num-cpus=6", "--include-dashboard=false"]
        stack.enter_context(running([*head, f"--temp-dir={scratch}"], folder / "head.log"))
        isolated = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", script]
        other = stack.enter_context(running(isolated, folder / "other.log"))
        until(lambda: Path(scratch, "ray_current_cluster").exists())
        ip(f"link add near type veth peer name far netns {other.pid}")
        ip("link set near master bridge0 up")
        ray.init(ADDRESS, logging_level="ERROR", _node_ip_address=HEAD)
        stack.callback(ray.shutdown)
        until(lambda: ray.cluster_resources().get("CPU") == 9)
        yield other


def assert_rejected(project, cause, *settings):
    assert project.launch(f"launcher={{name: ray, address: '{ADDRESS}'}}", *settings).wait(120) == 2, project.output()
    assert cause in project.output().splitlines()[-1] and "Traceback" not in project.output(), project.output()


def main(model, folder):
    (private := folder / "private").mkdir()
    (private / "mine.py").write_text(REWARD)
    (private / "scoring.py").write_text(SIBLING_MODULE)
    begin_scenario("the cluster starts")
    with cluster(folder) as other, postgres.server(HEAD) as database, Project(folder / "project", model) as project:
        url = f"buffer.url={database.new_database()}"
        begin_scenario("an SQLite buffer is rejected")
        assert_rejected(project, "its buffer is an SQLite file")
        begin_scenario("a run_dir that one node cannot see is rejected")
        assert_rejected(project, f"{OTHER}: it does not see", url, f"run_dir={private}/run")

        begin_scenario("workers and plugin files reach both nodes")
        # With half of the head taken, each node gets one rank and one explorer.
        taken = ray.util.placement_group([{"CPU": 3, f"node:{HEAD}": 0.001}])
        ray.get(taken.ready())
        launcher = project.launch(
            *(url, "trainer.steps=20", "sync={method: nccl, max_staleness: 1}", "trainer.save_every=4"),
            f"launcher={{name: ray, address: '{ADDRESS}', explorers: 2, ranks: 2}}",
            *("launcher.trainer.cpus=2", "launcher.judge.cpus=0"),
            f"explorer.reward={{name: '{private}/mine.py:reward', workers: 1}}",
            f"operators=['{private}/scoring.py:keep']",
        )
        until(lambda: project.step() >= 6 or launcher.poll() is not None, 240)
        hosts = project.query("SELECT host FROM workers WHERE role = 'explorer'")
        assert len({row["host"] for row in hosts}) == 2 and project.output().count(f"on {OTHER}") == 2, project.output()

        begin_scenario("the run survives the loss of a node")
        ip("link set near down")  # The node must vanish without closing its connections.
        kill_tree(other)
        ray.util.remove_placement_group(taken)

        assert launcher.wait(300) == 0, project.output()
        assert "Ray has lost the trainer's rank" in project.output() and "resuming after step" in project.output()
        assert project.step() == 20 and list(project.metric("eval/reward")) == [0, 20]
        assert project.query("SELECT * FROM failures") == []
        assert project.weights()
        project.check_accounts(1)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
    begin_scenario("done")
