import errno
import json
import os
import subprocess
import sys

import pytest

from rollbook import RollbookError, open_buffer
from rollbook.data import export, writers
from rollbook.utils import atomic_io
from tests.records import group


def write(path, kind, text):
    if kind == "folder":
        path.mkdir(exist_ok=True)
    with (path / "part" if kind == "folder" else path).open("a") as file:
        file.write(text)


def read(path):
    return (path / "part" if path.is_dir() else path).read_text()


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_two_writers_of_one_name_each_publish_their_whole_result(tmp_path, kind):
    with atomic_io.atomic_path(path := tmp_path / "result") as slow:
        write(slow, kind, "slow ")
        with atomic_io.atomic_path(path) as fast:
            write(fast, kind, "fast")
        assert read(path) == "fast"
        atomic_io.remove_partial_files(tmp_path)
        write(slow, kind, "and whole")
    assert read(path) == "slow and whole"
    assert os.listdir(tmp_path) == ["result"]


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("theirs", ["file", "folder"])
@pytest.mark.parametrize("ours", ["file", "folder"])
def test_without_overwrite_a_name_that_was_taken_meanwhile_is_left_alone(
    tmp_path, monkeypatch, ours, theirs, has_links
):
    def link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "link", link)
    path = tmp_path / "result"
    with pytest.raises(RollbookError, match="in the meantime"), atomic_io.atomic_path(path, overwrite=False) as partial:
        write(partial, ours, "ours")
        write(path, theirs, "theirs")
    with atomic_io.atomic_path(tmp_path / "other", overwrite=False) as partial:
        write(partial, ours, "ours")
    assert {entry.name: read(entry) for entry in tmp_path.iterdir()} == {"result": "theirs", "other": "ours"}


def test_what_a_killed_writer_left_goes_with_the_next_write_or_cleanup(tmp_path):
    program = """
import os, pathlib, sys
from rollbook.utils.atomic_io import atomic_path
with atomic_path(pathlib.Path(sys.argv[1], "a")) as first, atomic_path(pathlib.Path(sys.argv[1], "b")) as second:
    first.write_text("torn"), second.write_text("torn"), os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    with atomic_io.atomic_path(tmp_path / "a") as partial:
        write(partial, "file", "whole")
    assert sorted(os.listdir(tmp_path)) == [".b.partial", ".b.partial.held", "a"]
    atomic_io.remove_partial_files(tmp_path)
    assert {entry.name: read(entry) for entry in tmp_path.iterdir()} == {"a": "whole"}


def test_of_two_exports_to_one_name_the_first_to_finish_stays_and_the_other_fails(tmp_path, monkeypatch):
    path, write_rows = tmp_path / "out.jsonl", writers.write

    def write_then_let_a_rival_finish(*arguments):
        write_rows(*arguments)
        monkeypatch.undo()
        assert export.export(buffer._storage, path, "records", "reward = 1").rows == 3

    with open_buffer(f"sqlite:///{tmp_path}/book.db") as buffer:
        buffer.put(map(group, range(3)))
        monkeypatch.setattr(writers, "write", write_then_let_a_rival_finish)
        with pytest.raises(RollbookError, match="nothing is overwritten"):
            export.export(buffer._storage, path, "records", None)
    assert [json.loads(line)["reward"] for line in path.read_text().splitlines()] == [1, 1, 1]
