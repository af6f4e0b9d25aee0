import shutil

import pytest


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.run_dir, tmp_path / "copy")
