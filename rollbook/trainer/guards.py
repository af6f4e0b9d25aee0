"""Stop a run whose steps cannot be trusted, or that teach nothing."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from rollbook import plugins
from rollbook.buffer.read import LoadedBatch
from rollbook.config import Config
from rollbook.coordinator import step_log
from rollbook.coordinator.workers import Worker
from rollbook.experience import Group, episode_positions, episode_reward
from rollbook.trainer import baselines
from rollbook.trainer.batch_loader import BatchLoader
from rollbook.trainer.learner import StepResult
from rollbook.utils.rounding import all_same

log = logging.getLogger(__name__)

# Limits on the mean on-policy logprob gap, in nats a token. docs/training.md compares them with measured noise.
FLOAT32_GAP, HALF_PRECISION_GAP = 0.01, 0.15
# A token at the edge of top-k or top-p, or one that is routed to another expert, can be far off through rounding alone.
# So one token counts for no more than this.
OUTLIER = 1.0
ZERO_ADVANTAGE_WARNING = 4  # steps in a row


class Guards:
    def __init__(self, config: Config, worker: Worker, feed: BatchLoader) -> None:
        self._config, self._worker, self._feed = config, worker, feed
        self._algorithm = plugins.build("algorithm", config.trainer.algorithm)
        self._has_larger_groups = False
        self._zero_steps, self._zero_cause = 0, ""

    def before_commit(self, batch: LoadedBatch, update: StepResult) -> None:
        """Raise if the step must not be kept. Its update is then lost with the process."""
        self._check_logprob_gap(batch, update)
        if not self._has_no_advantage(update.metrics):
            self._zero_steps = 0
            return
        groups = batch.groups[: len(batch.seqs)]  # without expert examples
        self._check_group_sizes(groups)
        self._zero_steps, self._zero_cause = self._zero_steps + 1, _why_no_advantage(groups)
        if self._zero_steps == ZERO_ADVANTAGE_WARNING:
            log.warning("%s", self._describe_zero_steps())

    @property
    def is_stalled(self) -> bool:
        """Whether every advantage has been 0 for so long that the run should end."""
        return self._zero_steps >= self._config.trainer.max_zero_advantage_steps

    def explain_stall(self) -> None:
        """A run whose reward has risen and stays at its best is complete. Any other stalled run is an error."""
        rewards = self._worker.storage.read(step_log.metric_values, "rollout/reward")
        if not all_same(rewards) and all_same([max(rewards), *rewards[-self._zero_steps :]]):
            log.warning("%s The reward has risen to its best, so the run ends here.", self._describe_zero_steps())
            return
        raise self._worker.abort_run(
            f"{self._describe_zero_steps()} Nothing is being learned, so the run has stopped after step "
            f"{self._feed.last_step}, which is saved. Check the reward with `rollbook doctor`, and that the tasks are "
            "neither too hard nor too easy. To go on regardless, raise trainer.max_zero_advantage_steps. To "
            f"write the model as it is, run again with trainer.steps={self._feed.last_step}."
        )

    def _describe_zero_steps(self) -> str:
        return f"Every advantage has been 0 for {self._zero_steps} steps in a row: {self._zero_cause}."

    def _has_no_advantage(self, metrics: Mapping[str, float]) -> bool:
        """Expert examples and a custom loss need no advantages. A KL penalty or an entropy bonus is not learning."""
        if "train/expert_loss" in metrics:
            return False
        is_regularised = self._algorithm.kl_coef > 0 or self._algorithm.entropy_coef > 0
        has_gradient = metrics["train/grad_norm"] > 0 and not (is_regularised and self._algorithm.needs_reward)
        return metrics.get("train/zero_advantage") == 1 and not has_gradient

    def _check_group_sizes(self, groups: Sequence[Group]) -> None:
        """Groups of one are harmless among larger ones, and may be what is left after operators and truncation."""
        if self._has_larger_groups or any(len(episode_positions(group.experiences)) > 1 for group in groups):
            return
        self._has_larger_groups = self._worker.storage.read(step_log.has_group_of_several_episodes)
        if not self._has_larger_groups and baselines.needs_larger_groups(self._algorithm, groups):
            name = plugins.label("algorithm", self._config.trainer.algorithm)
            raise self._worker.abort_run(
                f"Every stored group has one episode. {baselines.NO_BASELINE.format(name)} Put a task's episodes in "
                f"one group, each with its own episode_id (for generated ones, raise explorer.group_size), "
                f"{baselines.ALTERNATIVE}, or to sft to imitate them."
            )

    def _check_logprob_gap(self, batch: LoadedBatch, update: StepResult) -> None:
        version = self._feed.last_step
        on_policy = self._worker.storage.read(step_log.sampled_on_policy, batch.seqs, version)
        groups = {seq: group for seq, group in zip(batch.seqs, batch.groups, strict=False) if seq in on_policy}
        measured = [group for group in groups.values() if group.id in update.logprob_gaps]
        if not measured:
            return
        gaps = np.concatenate([update.logprob_gaps[group.id] for group in measured])
        limit, outliers = FLOAT32_GAP, 1
        if self._samples_in_half_precision(update.metrics, version):  # a group's episodes can all share one outlier
            limit, outliers = HALF_PRECISION_GAP, max(len(episode_positions(group.experiences)) for group in measured)
        limit = self._config.trainer.max_logprob_gap or limit
        if is_beyond_noise(gaps, limit, outliers):
            detail = f"the trainer's logprobs differ from the sampler's by {gaps.mean():.3g} a token"
            self._feed.reject(list(groups), "logprob_gap", detail)
            raise self._worker.abort_run(
                f"In step {version + 1}, {detail} on average and by up to {gaps.max():.3g}, although both had the "
                f"weights of version {version}. Rounding explains less than {limit:g}, so the trainer is not scoring "
                "what was sampled, and the step was discarded. Check that the engine serves model.path in the same "
                "model.dtype and applies no sampling options of its own; compare with explorer.engine=torch. If the "
                "gap is intended, as with a quantized engine, raise trainer.max_logprob_gap."
            )

    def _samples_in_half_precision(self, metrics: Mapping[str, float], version: int) -> bool:
        """With `model.dtype: auto`, an explorer on other hardware may have chosen another dtype than the trainer.

        So may the whole run before it was resumed here, and the step that made this version then tells.
        """
        config = self._config
        logged = self._worker.storage.read(step_log.metrics_of, version)
        bits = min(metrics[step_log.DTYPE_BITS], logged.get(step_log.DTYPE_BITS, 32))
        on_a_server = "url" in plugins.split("engine", config.explorer.engine)[1]
        may_differ = config.model.dtype == "auto" and config.explorer.device != config.trainer.device
        on_a_cpu = config.explorer.device == "cpu"
        return bits < 32 or on_a_server or (may_differ and not on_a_cpu)


def is_beyond_noise(gaps: np.ndarray, limit: float, outliers: int) -> bool:
    """Whether the mean gap is above `limit`, after capping each token's and leaving out that many outliers."""
    return bool(np.minimum(gaps, OUTLIER).sum() > limit * len(gaps) + outliers * OUTLIER)


def _why_no_advantage(groups: Sequence[Group]) -> str:
    rewards = [
        [
            episode_reward(group.experiences[position] for position in turns)
            for turns in episode_positions(group.experiences)
        ]
        for group in groups
    ]
    scored = [[reward for reward in of_group if reward is not None] for of_group in rewards]
    if not any(scored) or not all(map(all_same, scored)):
        return "the algorithm gives none to the tokens that are trained"
    if max(map(len, scored)) == 1:
        return "each group had only one episode left to train, and so no baseline"
    together = [reward for of_group in scored for reward in of_group]
    if all_same(together):
        return f"in the last of them, every episode had the reward {together[0]:g}"
    return "within each group, all episodes had the same reward"
