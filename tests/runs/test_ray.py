import os
import subprocess
import sys

import pytest

from tests.isolation import WITHOUT_A_NETWORK


@pytest.mark.slow
def test_the_queue_as_a_ray_actor(tiny_model):
    """Ray asks cloud metadata addresses when it starts, so it gets no network."""
    env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [*WITHOUT_A_NETWORK, sys.executable, "-m", "tests.on_ray", tiny_model]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
