"""The best evaluation, early stopping, and the checkpoints that they keep."""

import pytest

from rollbook.buffer.schema import OLDEST_CHECKPOINT
from rollbook.config import run_folder
from rollbook.config.loader import make_config
from rollbook.config.schema import EvaluationConfig
from rollbook.coordinator import best_evaluation, evaluations, run_state, setting_changes
from rollbook.errors import ConfigError
from rollbook.trainer.checkpoint_pruning import prune_checkpoints


@pytest.fixture(params=["sqlite", "postgresql"])
def storage(request):
    return request.param


@pytest.fixture
def stored(buffer):
    return buffer._storage


def evaluate(stored, values, name="eval/reward"):
    for step, value in values.items():
        metrics = {} if value is None else {name: value, "eval/reward_finished": value}
        stored.write(evaluations.end, step, metrics | {"eval/episodes": 4})


def test_patience_counts_ties_and_missing_results_and_a_late_result_does_not_undo_it(stored):
    def is_out(patience):
        return stored.read(best_evaluation.is_out_of_patience, EvaluationConfig(patience=patience))

    evaluate(stored, {0: None, 2: -0.5, 4: 0.5, 6: 0.5})
    assert (stored.read(best_evaluation.best, EvaluationConfig()).step, is_out(2)) == (4, False)
    evaluate(stored, {8: None, 10: 0.9})
    assert (stored.read(best_evaluation.best, EvaluationConfig()).step, is_out(2), is_out(3)) == (10, True, False)
    stored.write(run_state.put, setting_changes._COMPARABLE_STARTS, [0, 11])
    assert not is_out(2)
    evaluate(stored, {12: 0.1})
    assert [best.step for best in stored.read(best_evaluation.best_of_each_series, EvaluationConfig())] == [10, 12]


def test_a_loss_is_best_when_lowest_and_a_misspelt_metric_is_refused(stored):
    evaluate(stored, {0: 3.0, 1: 1.0, 2: 2.0}, "eval/loss")
    assert stored.read(best_evaluation.best, EvaluationConfig())[:3] == (1, "eval/loss", 1.0)
    assert stored.read(best_evaluation.best, EvaluationConfig(greater_is_better=True)).step == 0
    with pytest.raises(ConfigError, match="Did you mean 'eval/loss'"):
        stored.read(best_evaluation.best, EvaluationConfig(best_metric="eval_loss"))


def test_pruning_keeps_the_best_and_those_that_wait_for_their_evaluation(stored, tmp_path):
    settings = {"run_dir": str(tmp_path), "model": {"path": "base"}, "evaluation": {"best_metric": "eval/reward"}}
    config = make_config(settings, ["trainer.keep_checkpoints=1"])

    def kept_after_saving(*steps):
        for step in steps:
            run_folder.checkpoint_path(tmp_path, step).mkdir(parents=True)
        prune_checkpoints(config, stored)
        return run_folder.checkpoint_steps(tmp_path), stored.read(run_state.get, OLDEST_CHECKPOINT)

    evaluate(stored, {0: 0.0, 2: 0.5, 4: 0.25})
    for version in (6, 9):
        stored.write(evaluations.add_to_schedule, version, "checksum")
    assert kept_after_saving(2, 4, 6, 7, 8, 10) == ([2, 6, 8, 10], 8)  # A crash has lost the checkpoint of step 9.
    evaluate(stored, {6: 0.25, 9: 0.75})
    assert kept_after_saving(12) == ([8, 12], 8)
    evaluate(stored, {12: 1.0})
    assert kept_after_saving(14) == ([12, 14], 14)
