import pytest

from tests.formats import archive


@pytest.fixture
def old_url(storage, request, tmp_path):
    """The URL of a buffer of format 1. For the queue storage, it is that of the queue's snapshot."""
    server = request.getfixturevalue("postgres") if storage == "postgresql" else None
    return archive.restore(1, storage, tmp_path / "run", server and server.new_database())
