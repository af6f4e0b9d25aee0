import gc
import os
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from rollbook import open_buffer
from rollbook.cli.main import main
from tests import postgres as postgres_server

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

POSTGRESQL = pytest.param("postgresql", marks=pytest.mark.slow)
DURABLE = ["sqlite", "file", POSTGRESQL]


def as_slow(*values):
    """Return parameters for the slow suite, such as the variants of a whole run of which the quick suite has one."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.fixture(scope="session")
def postgres():
    with postgres_server.server() as server:
        yield server


@pytest.fixture(params=[*DURABLE, "queue"])
def storage(request):
    return request.param


@pytest.fixture
def new_url(storage, tmp_path, request):
    def make():
        name = uuid.uuid4().hex
        if storage == "postgresql":
            return request.getfixturevalue("postgres").new_database()
        prefix = {"sqlite": f"sqlite:///{tmp_path}/", "file": f"file://{tmp_path}/", "queue": "queue://"}
        return prefix[storage] + name

    return make


@pytest.fixture
def url(new_url):
    return new_url()


@pytest.fixture
def buffer(url):
    with open_buffer(url) as opened:
        yield opened


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def project(tmp_path, tiny_model):
    from tests.project import Project

    with Project(tmp_path, tiny_model) as made:
        yield made


@pytest.fixture
def samples():
    if not os.environ.get("ROLLBOOK_SAMPLES"):
        pytest.skip("ROLLBOOK_SAMPLES does not name a folder with GSM8K's files")
    return Path(os.environ["ROLLBOOK_SAMPLES"])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports torch and much else. Those objects stay, so they are never scanned for garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def survivors_frozen():
    """What outlives a file's tests is mostly imports and pytest's reports, so later collections skip that too."""
    yield
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    """The longest files start first, so that parallel workers end together."""
    items.sort(key=lambda item: item.path.name not in ("test_real_model.py", "test_kills.py"))


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def rollbook(monkeypatch, capsys):
    """A command in this process, which is far quicker than starting one."""

    def run(*arguments, expect=0):
        with monkeypatch.context() as patched, pytest.raises(SystemExit) as ended:
            patched.setattr(sys, "argv", ["rollbook", *map(str, arguments)])
            patched.setattr(os, "_exit", sys.exit)
            main()
        result = Result(ended.value.code, *capsys.readouterr())
        assert expect in (None, result.code), result
        return result

    return run


@pytest.fixture(scope="session")
def finished(tmp_path_factory, tiny_model):
    """A run of 6 steps with checkpoints at 2, 4 and 6, for tests that only read it."""
    from tests.project import Project

    with Project(tmp_path_factory.mktemp("finished"), tiny_model) as project:
        settings = ("trainer.steps=6", "trainer.save_every=2", "trainer.keep_checkpoints=3", "evaluation.every=2")
        project.run(*settings, "operators=[mask_response_truncated]")
        yield project
