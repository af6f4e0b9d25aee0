import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_queue_as_a_ray_actor(tiny_model):
    """Ray asks cloud metadata addresses when it starts, so it gets a network of its own, with loopback alone."""
    namespace = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-m", "tests.on_ray", tiny_model]
    env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    result = subprocess.run([*namespace, *inside], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
