import os
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from rollbook import open_buffer
from tests import postgres as postgres_server

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

POSTGRESQL = pytest.param("postgresql", marks=pytest.mark.slow)
DURABLE = ["sqlite", "file", POSTGRESQL]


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


def pytest_collection_modifyitems(items):
    """The longest files start first, so that parallel workers end together."""
    items.sort(key=lambda item: item.path.name not in ("test_real_model.py", "test_kills.py"))
