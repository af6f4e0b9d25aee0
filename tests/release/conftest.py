import io
import subprocess
import tarfile

import pytest

from tests.release.tools import ROOT

RELEASE_COMMIT = "91609e03b37547953f7e4234ec2d2871578565c2"  # 0.1.0


@pytest.fixture(scope="session")
def old_source(tmp_path_factory):
    """A folder with the files of release 0.1.0, taken from git history."""
    archive = subprocess.run(["git", "archive", RELEASE_COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"These tests read release 0.1.0 from commit {RELEASE_COMMIT}, so they need a clone with its history. "
            f"In a shallow clone, run `git fetch --unshallow`. git said: {archive.stderr.decode()}",
            pytrace=False,
        )
    folder = tmp_path_factory.mktemp("release-0.1.0")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder
