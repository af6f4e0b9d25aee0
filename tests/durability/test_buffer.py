"""Every put, reward and ack that has returned survives a power cut, on SQLite and on the file storage."""

import sys

import pytest

from rollbook import open_buffer
from rollbook.buffer.schema import groups
from tests.durability.buffer_program import numbered, waiting_after
from tests.durability.disk import Disk
from tests.durability.recorder import Recorder

pytestmark = pytest.mark.slow

URLS = {"sqlite": "sqlite:///{}/new/folders/book.db", "file": "file://{}/new/folders/book"}
PROGRAM = [sys.executable, "-m", "tests.durability.buffer_program"]


def check_buffer(url, returned_count):
    """Check that the buffer has all the calls that returned, and all or nothing of the next, and that it works."""
    with open_buffer(url) as buffer:
        buffer._storage.write(lambda db: db.execute(groups.update().values(lease_until=0)))  # The leases run out.
        buffer.put([numbered(9)])
        *waiting, last = buffer.lease(100).groups
        assert last == numbered(9)
        assert waiting in (waiting_after(returned_count), waiting_after(returned_count + 1)), "A call is lost."


def cut_power_everywhere(root, storage, *options):
    url = URLS[storage].format(root)
    with Recorder(root) as recorder:
        recorder.run([*PROGRAM, url, *options])
    disk = Disk(root, recorder.points)
    cuts = disk.cuts(lambda point: "has returned" in point.output)
    disk.check(lambda point: check_buffer(url, point.output.count("has returned")), reversed(cuts))


@pytest.mark.parametrize("storage", URLS)
def test_a_power_cut_at_any_sync_loses_no_call_that_has_returned(tmp_path, storage):
    cut_power_everywhere(tmp_path / "disk", storage)


@pytest.mark.parametrize(
    ("storage", "disabled", "symptom"),
    [("sqlite", "database", "is lost"), ("sqlite", "folders", "is lost"), ("file", "files", "checksum")],
)
def test_the_simulation_notices_a_missing_sync(tmp_path, storage, disabled, symptom):
    with pytest.raises(AssertionError, match=f"After a power cut .* {symptom}"):
        cut_power_everywhere(tmp_path / "disk", storage, disabled)


def test_a_put_that_is_repeated_after_a_kill_is_durable_although_it_writes_nothing(tmp_path):
    """The first put is killed after it has written its commit, and before it has synced it."""
    url = URLS["sqlite"].format(root := tmp_path / "disk")
    program = f"""
import os
from rollbook import open_buffer
from tests.durability.buffer_program import numbered
buffer = open_buffer({url!r})
print("opened", flush=True)
buffer.put([numbered(0), numbered(1)])
os._exit(0)  # Closing the buffer would sync it.
"""
    with Recorder(root) as recorder:
        recorder.run([sys.executable, "-c", program], kill_at=lambda point: "opened" in point.output)
        recorder.run([sys.executable, "-c", program])
    Disk(root, recorder.points).cut_power(recorder.points[-1], "everything unsynced is lost")
    with open_buffer(url) as buffer:
        assert buffer.lease(100).groups == waiting_after(1)
