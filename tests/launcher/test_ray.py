"""The Ray launcher and the Ray queue.

Ray contacts cloud metadata addresses when it starts, so each script runs in a network namespace of its own. Ray is also
slow to start, so one script runs several scenarios. It announces each, and a failure names the one that was running.
"""

import os
import re
import subprocess
import sys

import pytest

from tests.isolation import WITHOUT_A_NETWORK

pytestmark = pytest.mark.slow


def begin_scenario(name):
    print(f"\nScenario: {name}", flush=True)


def run_script(module, *arguments, **variables):
    env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"} | variables
    command = [*WITHOUT_A_NETWORK, sys.executable, "-m", f"tests.launcher.{module}", *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    scenarios = re.findall(r"^Scenario: (.*)", result.stdout, re.MULTILINE) or ["the script starts"]
    if result.returncode or scenarios[-1] != "done":
        pytest.fail(f"{module} failed in the scenario '{scenarios[-1]}'.\n{result.stdout}{result.stderr}")


def test_the_queue_as_a_ray_actor(tiny_model):
    run_script("ray_queue", tiny_model, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


def test_the_launcher_starts_ray_on_this_machine_and_a_killed_actor_comes_back(tiny_model, tmp_path):
    run_script("ray_here", tiny_model, tmp_path)


def test_a_run_on_two_nodes_survives_the_loss_of_one(tiny_model, tmp_path):
    run_script("ray_two_nodes", tiny_model, tmp_path)
