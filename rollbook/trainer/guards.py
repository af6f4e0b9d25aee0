"""Stop a run whose steps cannot be trusted, or teach nothing. The launcher uses this module, so it imports no torch."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rollbook import plugins
from rollbook.buffer.read import LoadedBatch
from rollbook.config import Config
from rollbook.coordinator import batches, step_log
from rollbook.coordinator.workers import Worker
from rollbook.errors import ConfigError
from rollbook.experience import Experience, Group, WrittenGroup, episode_positions, episode_reward
from rollbook.trainer.algorithms.base import Algorithm
from rollbook.utils.rounding import all_same

if TYPE_CHECKING:
    from rollbook.trainer.batch_loader import BatchLoader
    from rollbook.trainer.learner import StepResult

log = logging.getLogger(__name__)

# These limit the mean on-policy logprob gap, in nats per token. docs/training.md compares them with measured noise.
FLOAT32_GAP, HALF_PRECISION_GAP = 0.01, 0.15
# Each token's gap is capped, since rounding alone can move a token past top-k or top-p, or to another MoE expert.
MAX_TOKEN_GAP = 1.0
ZERO_ADVANTAGE_WARNING = 4  # steps in a row

_NO_BASELINE = "A group of one episode has no baseline under {}, so every advantage and the gradient would be 0."
_USE_PPO = "or set trainer.algorithm to ppo, which learns its baseline"


class Guards:
    def __init__(self, config: Config, worker: Worker, loader: "BatchLoader") -> None:
        self._config, self._worker, self._loader = config, worker, loader
        self._algorithm = plugins.build("algorithm", config.trainer.algorithm)
        self._has_larger_groups = False
        self._zero_steps = 0  # consecutive steps in which every advantage was 0
        self._zero_steps_message = ""

    def check_step(self, batch: LoadedBatch, result: "StepResult") -> None:
        """Raise if a step must not be committed. Its update to the weights is then lost when the process exits."""
        self._check_logprob_gap(batch, result)
        if not self._learned_nothing(result.metrics):
            self._zero_steps = 0
            return
        groups = [group for group in batch.groups if not isinstance(group, WrittenGroup)]
        if not self._config.serve.enabled:  # There, a group of one is only a group that has expired.
            self._check_group_sizes(groups)
        self._zero_steps += 1
        cause = _explain_zero_advantages(groups)
        self._zero_steps_message = f"Every advantage has been 0 for {self._zero_steps} steps in a row: {cause}."
        if self._zero_steps == ZERO_ADVANTAGE_WARNING:
            log.warning("%s", self._zero_steps_message)

    @property
    def is_stalled(self) -> bool:
        """Whether every advantage has been 0 for so long that the run should end. A server's traffic may yet change."""
        return self._zero_steps >= self._config.trainer.max_zero_advantage_steps and not self._config.serve.enabled

    def report_stall(self) -> None:
        """Raise if a stall has ended the run early, or only warn if the reward has risen and stayed at its best."""
        last_step = self._loader.last_step
        if not self.is_stalled or last_step >= self._worker.limits.steps:
            return
        rewards = self._worker.storage.read(step_log.metric_values, "rollout/reward")
        if not all_same(rewards) and all_same([max(rewards), *rewards[-self._zero_steps :]]):
            log.warning("%s The reward has risen to its best, so the run ends here.", self._zero_steps_message)
            return
        raise self._worker.abort_run(
            f"{self._zero_steps_message} Nothing is being learned, so the run has stopped after step {last_step}, "
            "which is saved. Check the reward with `rollbook doctor`, and that the tasks are neither too hard nor too "
            "easy. To go on regardless, raise trainer.max_zero_advantage_steps. To write the model as it is, run "
            f"again with trainer.steps={last_step}."
        )

    def check_trained(self) -> None:
        """Raise if the run has ended without a single step."""
        if not self._loader.last_step:
            drop_counts = self._worker.storage.read(batches.drop_counts)
            reasons = ", ".join(f"{count} by {reason}" for reason, count in drop_counts.items()) or "none were stored"
            raise self._worker.abort_run(f"There was nothing to train on. Groups kept from training: {reasons}.")

    def _learned_nothing(self, metrics: Mapping[str, float]) -> bool:
        """Return whether all of a step's advantages were 0, and nothing else gave it a useful gradient.

        Expert examples and a custom loss can teach without advantages. A KL penalty or an entropy bonus cannot.
        """
        if "train/expert_loss" in metrics:
            return False
        is_regularized = self._algorithm.kl_coef > 0 or self._algorithm.entropy_coef > 0
        is_regularized |= self._config.trainer.router_loss_coef > 0
        has_gradient = metrics["train/grad_norm"] > 0 and not (is_regularized and self._algorithm.needs_reward)
        return metrics.get("train/zero_advantage") == 1 and not has_gradient

    def _check_group_sizes(self, groups: Sequence[Group]) -> None:
        """Raise if every stored group has one episode, and the algorithm needs more.

        Groups of one are harmless among larger ones, and may be all that operators and truncation leave of a group.
        """
        if self._has_larger_groups or any(len(episode_positions(group.experiences)) > 1 for group in groups):
            return
        self._has_larger_groups = self._worker.storage.read(step_log.has_group_of_several_episodes)
        if not self._has_larger_groups and _needs_larger_groups(self._algorithm, groups):
            name = plugins.label("algorithm", self._config.trainer.algorithm)
            raise self._worker.abort_run(
                f"Every stored group has one episode. {_NO_BASELINE.format(name)} Put a task's episodes in one group, "
                f"each with its own episode_id (for generated ones, raise explorer.group_size), {_USE_PPO}, or to sft "
                "to imitate them."
            )

    def _check_logprob_gap(self, batch: LoadedBatch, result: "StepResult") -> None:
        """Raise if the trainer's logprobs disagree with the sampler's on groups that these very weights sampled."""
        version = self._loader.last_step
        on_policy_pks = self._worker.storage.read(step_log.sampled_on_policy, batch.group_pks, version)
        on_policy = {pk: group for pk, group in zip(batch.group_pks, batch.groups, strict=False) if pk in on_policy_pks}
        measured = [group for group in on_policy.values() if group.id in result.logprob_gaps]
        if not measured:
            return
        gaps = np.concatenate([result.logprob_gaps[group.id] for group in measured])
        limit, outliers = FLOAT32_GAP, 1
        if self._samples_in_half_precision(result.metrics, version):  # All episodes of a group can share an outlier.
            limit, outliers = HALF_PRECISION_GAP, max(len(episode_positions(group.experiences)) for group in measured)
        limit = self._config.trainer.max_logprob_gap or limit
        if is_beyond_noise(gaps, limit, outliers):
            detail = f"the trainer's logprobs differ from the sampler's by {gaps.mean():.3g} per token"
            self._loader.reject(list(on_policy), "logprob_gap", detail)
            raise self._worker.abort_run(
                f"In step {version + 1}, {detail} on average and by up to {gaps.max():.3g}, although both had the "
                f"weights of version {version}. Rounding explains less than {limit:g}, so the trainer is not scoring "
                "what was sampled, and the step was discarded. Check that the engine serves model.path in the same "
                "model.dtype and applies no sampling options of its own; compare with explorer.engine=torch. If the "
                "gap is intended, as with a quantized engine, raise trainer.max_logprob_gap."
            )

    def _samples_in_half_precision(self, metrics: Mapping[str, float], version: int) -> bool:
        """Return whether the sampler or the trainer may have run this weight version in 16 bits.

        With `model.dtype: auto`, an explorer on other hardware may have chosen a different dtype than the trainer. So
        may the whole run before it was resumed here, which the logged metrics of this version's step then show.
        """
        config = self._config
        logged = self._worker.storage.read(step_log.metrics_of, version)
        bits = min(metrics[step_log.DTYPE_BITS], logged.get(step_log.DTYPE_BITS, 32))
        on_a_server = "url" in plugins.split("engine", config.explorer.engine)[1]
        may_differ = config.model.dtype == "auto" and config.explorer.device not in (config.trainer.device, "cpu")
        return bits < 32 or on_a_server or may_differ


def is_beyond_noise(gaps: np.ndarray, limit: float, outliers: int) -> bool:
    """Return whether the mean of the capped logprob gaps exceeds `limit`, with `outliers` tokens left out."""
    return bool(np.minimum(gaps, MAX_TOKEN_GAP).sum() > limit * len(gaps) + outliers * MAX_TOKEN_GAP)


def check_group_size(config: Config) -> None:
    """Reject `explorer.group_size: 1` under an algorithm that compares episodes, before anything is generated.

    The config cannot tell for a game, which has an episode for each seat, or for a custom algorithm, which may need
    real records. `Guards` checks those on their first batch.
    """
    name, _ = plugins.split("algorithm", config.trainer.algorithm)
    is_language_model = plugins.split("policy", config.model.policy)[0] == "language"
    generates = config.purpose == "rollouts" and (config.train_sets() or config.serve.enabled)
    if config.explorer.group_size > 1 or not generates or not is_language_model or ":" in name:
        return
    tokens, mask, step_rewards = np.zeros(3, np.int32), np.array([False, True, True]), np.array([0.0, 1.0, 0.0])
    record = Experience(tokens=tokens, action_mask=mask, step_rewards=step_rewards, finish_reason="stop")
    algorithm = plugins.build("algorithm", config.trainer.algorithm)
    if _needs_larger_groups(algorithm, [Group(id="1", experiences=[record])]):
        raise ConfigError(
            f"explorer.group_size is 1. {_NO_BASELINE.format(name)} Set explorer.group_size to 2 or more, {_USE_PPO}."
        )


def _needs_larger_groups(algorithm: Algorithm, groups: Sequence[Group]) -> bool:
    """Return whether the algorithm gives these groups of one episode no advantage, whatever their rewards are."""
    if algorithm.needs_values or not algorithm.needs_reward:
        return False
    probes = [
        replace(group, experiences=[record.replace(reward=reward) for record in group.experiences])
        for group in groups
        for reward in (-1.0, 1.0)
    ]
    credits = copy.deepcopy(algorithm).credit(probes, [])  # The copy protects state such as a running baseline.
    return not any(np.any(advantages) for credit in credits for advantages in credit["advantages"])


def _explain_zero_advantages(groups: Sequence[Group]) -> str:
    group_rewards = []
    for group in groups:
        records = group.experiences
        rewards = [episode_reward(records[position] for position in turns) for turns in episode_positions(records)]
        group_rewards.append([reward for reward in rewards if reward is not None])
    if not any(group_rewards) or not all(map(all_same, group_rewards)):
        return "the algorithm gives none to the tokens that are trained"
    if max(map(len, group_rewards)) == 1:
        return "each group had only one episode left to train, and so no baseline"
    all_rewards = np.concatenate(group_rewards)
    if all_same(all_rewards):
        return f"in the last of them, every episode had the reward {all_rewards[0]:g}"
    return "within each group, all episodes had the same reward"
