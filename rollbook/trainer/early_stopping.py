"""Early stopping, and the checks on the settings that choose the best checkpoint."""

import logging

from rollbook.buffer.storages.base import Storage
from rollbook.config import Config
from rollbook.coordinator import best_evaluation, run_state
from rollbook.errors import ConfigError

log = logging.getLogger(__name__)


class EarlyStopping:
    def __init__(self, config: Config, storage: Storage) -> None:
        check_settings(config)
        self._settings, self._storage = config.evaluation, storage
        self._is_enabled = keeps_best(config)
        self._evaluated: int | None = None
        self._has_stopped = False

    def should_stop(self) -> bool:
        """Return whether `evaluation.patience` has run out. This also reports a `best_metric` that does not exist."""
        if self._has_stopped or not self._is_enabled:
            return self._has_stopped
        evaluated = self._storage.read(run_state.get, run_state.EVALUATED)
        if evaluated == self._evaluated:
            return False
        self._evaluated = evaluated
        best = self._storage.read(best_evaluation.best, self._settings)
        self._has_stopped = self._storage.read(best_evaluation.is_out_of_patience, self._settings)
        if self._has_stopped:
            log.info(
                "Training stops early, because %d evaluation(s) in a row did not improve. The best is %s. "
                "Raise evaluation.patience to continue.",
                self._settings.patience,
                best,
            )
        return self._has_stopped


def keeps_best(config: Config) -> bool:
    return bool(config.evaluation.best_metric or config.evaluation.patience)


def check_settings(config: Config) -> None:
    if keeps_best(config) and not config.eval_sets():
        raise ConfigError(
            "evaluation.best_metric and patience need held-out tasks. Set tasks.eval_path or evaluation.sets."
        )
    if config.evaluation.patience and not config.evaluation.every:
        raise ConfigError("evaluation.patience counts evaluations during training, so it needs evaluation.every.")
