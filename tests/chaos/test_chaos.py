"""A short chaos run, in which each mode meets each storage, and each scenario runs at least twice."""

import itertools
import random

import pytest

from tests.chaos import serving, training
from tests.chaos.__main__ import SCENARIOS, STORAGES, cases

CASES = [
    ("plain", "lockstep", "sqlite"),
    ("plain", "asynchronous", "postgresql"),
    ("curriculum", "lockstep in pairs", "file"),
    ("curriculum", "lockstep in pairs", "postgresql"),
    ("curriculum", "asynchronous", "sqlite"),
    ("stateful operators", "lockstep in pairs", "sqlite"),
    ("stateful operators", "asynchronous", "file"),
    ("added groups", "lockstep", "postgresql"),
    ("added groups", "lockstep", "file"),
]


@pytest.fixture(scope="module")
def unbroken_runs(tmp_path_factory, tiny_model):
    return training.UnbrokenRuns(tmp_path_factory.mktemp("unbroken"), tiny_model)


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "mode", "storage"), CASES)
def test_random_kills_lose_nothing_and_train_nothing_twice(tmp_path, tiny_model, unbroken_runs, url, scenario, mode):
    run, rng = training.Run(scenario, mode, steps=16), random.Random(f"{scenario} {mode}")
    assert training.survive(tmp_path, tiny_model, url, run, rng, 3, unbroken_runs).total() == 3


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
def test_a_killed_server_loses_nothing_that_it_acknowledged(tmp_path, tiny_model, url):
    kills, traffic = serving.survive(tmp_path, tiny_model, url, random.Random(0), 4)
    assert kills.total() == 4 and traffic["trained calls"]


def test_the_long_run_covers_every_combination_before_it_repeats_one():
    expected = {*itertools.product(training.SCENARIOS, training.MODES, STORAGES)}
    expected |= {("serving", "asynchronous", storage) for storage in STORAGES}
    assert set(itertools.islice(cases(SCENARIOS), len(expected))) == expected
