"""Run by test_ray.py, in a network namespace that has only loopback."""

import socket
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import ray

from rollbook import RollbookError, open_buffer
from tests.launcher.test_ray import begin_scenario
from tests.project import Project
from tests.records import group, ids


def two_workers_share_a_named_actor(folder, model, address):
    with Project(folder / "ray", model) as project, Project(folder / "sqlite", model) as on_sqlite:
        begin_scenario("two workers share a queue in a named actor")
        project.run(f"buffer.storage={{name: queue, ray_address: '{address}'}}", "buffer.url=queue://run")
        on_sqlite.run()
        with open_buffer("queue://run") as buffer:
            assert len(buffer.query("SELECT * FROM training_log")) == 48
        assert project.history() == on_sqlite.history()

        begin_scenario("a run resumes after its queue is lost")
        ray.kill(ray.get_actor("queue:run", namespace="rollbook"))
        settings = f"buffer.storage={{name: queue, ray_address: '{address}'}}", "buffer.url=queue://run"
        project.run(*settings, "trainer.steps=6")
        on_sqlite.run("trainer.steps=6")
        assert project.history() == on_sqlite.history()


def a_lost_actor_is_reported():
    begin_scenario("a lost actor is reported")
    with open_buffer("queue://lost") as buffer:
        buffer.put([group("a")])
        assert ids(buffer.lease(1)) == ["a"]
        ray.kill(ray.get_actor("queue:lost", namespace="rollbook"))
        with pytest.raises(RollbookError, match="is gone"):
            for number in range(1000):
                buffer.put([group(number)])


def main():
    addresses = [entry for interface in psutil.net_if_addrs().values() for entry in interface]
    reachable = [entry.address for entry in addresses if entry.family == socket.AF_INET]
    assert reachable == ["127.0.0.1"], reachable
    begin_scenario("Ray starts")
    with tempfile.TemporaryDirectory() as folder:
        context = ray.init(num_cpus=1, include_dashboard=False, object_store_memory=2**29, _temp_dir=folder)
        try:
            two_workers_share_a_named_actor(Path(folder), sys.argv[1], context.address_info["gcs_address"])
            a_lost_actor_is_reported()
            begin_scenario("the queue passes the storage contract tests")
            chosen = "queue and (every_field or awkward or lapsed or where or full_buffer or retention or same_batches)"
            assert pytest.main(["-q", "tests/buffer/test_contract.py", "-k", chosen]) == 0
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
    begin_scenario("done")
