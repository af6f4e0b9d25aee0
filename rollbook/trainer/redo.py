"""Train a logged step again, on its logged batch and with the settings that it had."""

from collections.abc import Mapping

from rollbook import plugins
from rollbook.buffer import read
from rollbook.buffer.storages.base import Storage
from rollbook.config import Config
from rollbook.config.resume import with_step_settings
from rollbook.config.schema import TrainerConfig
from rollbook.coordinator import batches, setting_changes, step_log
from rollbook.errors import RollbookError, StorageError
from rollbook.experience import Group
from rollbook.policy.base import rejection_reason
from rollbook.trainer.distributed import DistributedLearner
from rollbook.trainer.learner import NonFiniteError, StepResult

# These bound, generously, how far a logprob may differ on another device or number of ranks, by the dtype's bits.
LOGPROB_NOISE = {32: 1e-3, 16: 0.1}
DRIFT_GROWTH = 30  # Once the weights differ by rounding, each update can widen the difference.


class LoggedSteps:
    """The steps in a run's training log. This only reads the buffer."""

    def __init__(self, config: Config, storage: Storage) -> None:
        self._config, self._storage = config, storage
        self._history = storage.read(setting_changes.history)
        self.is_stateful = bool(plugins.build("algorithm", config.trainer.algorithm).__private_attributes__)
        self._comparison = None if self.is_stateful else LogComparison()

    def learner_config(self) -> Config:
        """Return the config to build the learner from, so that it has a reference model if any step needs one."""
        for trainer in (self._config.trainer, *map(self._settings_of, self._history.first_steps())):
            if plugins.build("algorithm", trainer.algorithm).needs_reference:
                return self._config.model_copy(update={"trainer": trainer})
        return self._config

    def redo(self, learner: DistributedLearner, step: int) -> StepResult | None:
        """Train `step` again. If `rollbook replay` has changed it, return the result, which the log still lacks."""
        if self._storage.read(step_log.is_skipped, step):
            return None
        groups = self._groups_of(step)
        is_changed = self._storage.read(step_log.is_pending, step)
        if is_changed:  # The replay may also have changed the model.
            for group in groups:
                if reason := rejection_reason(learner.policy, group):
                    raise RollbookError(
                        f"Step {step} cannot be replayed: the model cannot score {group.id} ({reason})."
                    )
        learner.reconfigure(self._settings_of(step))
        try:
            result = learner.step(groups, step)
        except NonFiniteError as error:
            raise RollbookError(f"Step {step} cannot be redone: {error}.") from error
        if is_changed:
            return result
        if self._comparison:
            self._comparison.check(step, self._storage.read(step_log.metrics_of, step), result)
        return None

    def reason_to_differ(self, first_step: int) -> str | None:
        """Return why the steps from `first_step` on cannot be redone as they were trained, or None if they can."""
        if self.is_stateful and first_step > 1:
            return "no checkpoint holds the algorithm's private attributes"
        logged = self._storage.read(step_log.metrics_of, first_step)
        is_from_older_release = "train/loss" in logged and step_log.DTYPE_BITS not in logged
        return "they were trained by a release that defined its losses differently" if is_from_older_release else None

    def _settings_of(self, step: int) -> TrainerConfig:
        section = self._config.trainer.model_dump(mode="json")
        return TrainerConfig(**with_step_settings(section, self._history.at(step)))

    def _groups_of(self, step: int) -> list[Group]:
        """Return a committed step's groups as logged, whatever the strategy, staleness and operators are now."""
        batch = self._storage.read(read.load_groups, self._storage.read(batches.groups_of_step, step))
        if batch.corrupt or not batch.groups:
            cause = "; ".join(batch.corrupt.values()) or "its records are no longer in the buffer"
            raise StorageError(f"Step {step} cannot be redone: {cause}.")
        return batch.groups


class LogComparison:
    """Checks that each redone step computes the loss that the log holds for it, within rounding.

    An on-policy loss is near 0 whatever the weights are, so the logprob gap is compared too.
    """

    def __init__(self) -> None:
        self._bits = 32  # the lowest precision since the checkpoint, in the log or now
        self._drift = 0.0  # the largest difference so far, in nats per token

    def check(self, step: int, logged: Mapping[str, float], result: StepResult) -> None:
        self._bits = int(min(self._bits, logged.get(step_log.DTYPE_BITS, 32), result.metrics[step_log.DTYPE_BITS]))
        tolerance = LOGPROB_NOISE[self._bits] + DRIFT_GROWTH * self._drift
        for name, sensitivity in (("train/loss", result.loss_sensitivity), ("train/logprob_gap", 0.0)):
            if logged.get(name) is None:
                continue
            difference = abs(result.metrics[name] - logged[name]) / (1 + abs(logged[name]) + sensitivity)
            if difference > tolerance and step_log.DTYPE_BITS in logged:
                raise RollbookError(
                    f"Step {step} cannot be redone as it was trained: its {name} was {logged[name]:.6g}, and is now "
                    f"{result.metrics[name]:.6g}, which rounding does not explain. The model's files, the algorithm's "
                    "code or a library must have changed. Restore them and run the same command again. To change them "
                    "on purpose, stop the run with Ctrl-C first, so that it saves a checkpoint of its last step. "
                    "If they cannot be restored, `rollbook replay` with a changed setting retrains on the log."
                )
            self._drift = max(self._drift, difference)
