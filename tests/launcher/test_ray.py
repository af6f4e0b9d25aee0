"""Ray asks cloud metadata addresses when it starts, so each of these gets a network of its own."""

import os
import subprocess
import sys

import pytest

from tests.isolation import WITHOUT_A_NETWORK

pytestmark = pytest.mark.slow


def run(module, *arguments, **variables):
    env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"} | variables
    command = [*WITHOUT_A_NETWORK, sys.executable, "-m", f"tests.runs.{module}", *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_queue_as_a_ray_actor(tiny_model):
    run("ray_queue", tiny_model, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


def test_the_launcher_starts_ray_on_this_machine_and_a_killed_actor_comes_back(tiny_model, tmp_path):
    run("ray_here", tiny_model, tmp_path)


def test_a_run_on_two_nodes_survives_the_loss_of_one(tiny_model, tmp_path):
    run("ray_two_nodes", tiny_model, tmp_path)
