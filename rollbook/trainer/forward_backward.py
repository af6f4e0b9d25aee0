"""Run the models over an update's micro-batches. The loss and its gradient do not depend on how those are cut."""

import itertools
import logging
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch

from rollbook.errors import RollbookError
from rollbook.experience import Experience, Group
from rollbook.policy.base import Policy
from rollbook.trainer.algorithms.base import Advantages, Algorithm
from rollbook.trainer.dist_context import DistContext, MicroBatches
from rollbook.trainer.losses import LossOutput, Outputs, UpdateLoss, split, trained_lengths

log = logging.getLogger(__name__)

T = TypeVar("T")
PerRecord = list[list[np.ndarray]]  # for each group and each of its records, a value for each trained token

LESS_MEMORY = "Set trainer.gradient_checkpointing or trainer.offload_optimizer, or use a GPU with more memory."
LESS_MEMORY_IN_A_NEW_RUN = "In a new run_dir you can also lower model.max_model_len, or train with model.lora."


class OutOfMemory(RollbookError):
    """The trainer's device is full, and smaller micro-batches cannot be tried or would not help."""


class ForwardBackward:
    """Every rank gets the same groups and returns the same results, but runs only its own micro-batches.

    A rank that has none left in a round must still run the model with the others. It does so on a spare record.
    """

    def __init__(
        self, policy: Policy, reference: Policy | None, head: torch.nn.Module | None, budget: int, ranks: DistContext
    ) -> None:
        self._policy, self._reference, self._head, self._ranks = policy, reference, head, ranks
        self.budget = budget  # tokens in a micro-batch
        self._running: list[Experience] = []  # the micro-batch that was started last

    @torch.no_grad()
    def score(self, groups: Sequence[Group]) -> dict[str, PerRecord]:
        """The `logprobs` of the trained tokens and, if there is a value head, the `values` before them."""
        records = [record for group in groups for record in group.experiences]
        parts, names = self._parts(records), ["logprobs", *(["values"] if self._head else [])]
        scored = [self._outputs(_chosen(records, part), False, False) for part in parts]
        results = {}
        for name in names:
            local: dict[int, np.ndarray] = {}
            for part, outputs in zip(parts, scored, strict=True):
                arrays = split(outputs[name].double().cpu().numpy(), trained_lengths(_chosen(records, part)))
                local.update(zip(part, arrays, strict=False))
            gathered = ChainMap(*self._ranks.gather(local))
            results[name] = by_group([gathered.get(at, np.zeros(0)) for at in range(len(records))], groups)
        return results

    def run(
        self,
        algorithm: Algorithm,
        groups: Sequence[Group],
        credit: Sequence[Mapping[str, Advantages]],
        scale: float,
        old_logprobs: Sequence[np.ndarray] | None = None,
    ) -> LossOutput:
        """Where gradients are on, add `scale` times the loss's gradient to the parameters'."""
        loss = UpdateLoss(algorithm, groups, credit, old_logprobs, scale)
        parts = self._parts(loss.records)

        def outputs(part: list[int], reference: bool = algorithm.needs_reference) -> Outputs:
            return self._outputs(_chosen(loss.records, part), algorithm.entropy_coef > 0, reference)

        coupled = algorithm.coupled if old_logprobs else algorithm.coupled_in_first_update
        if coupled and len(parts) * self._ranks.size > 1:
            self._run_coupled(loss, parts, outputs)
            return loss.outcome([loss.totals()])
        for part in parts:
            if part:
                loss.add(part, outputs(part))
            elif unused := [tensor for tensor in outputs(part).values() if tensor.requires_grad]:
                torch.autograd.backward(unused, list(map(torch.zeros_like, unused)))
        return loss.outcome(self._ranks.gather(loss.totals()))

    def shrink_micro_batches(self, cause: str) -> None:
        """After running out of memory, halve the budget until it splits the micro-batch that failed, and keep it."""
        failed, budget = self._running, self.budget
        while failed and budget > 1:
            budget //= 2
            if len(self._policy.micro_batches(failed, budget)) == 1:
                continue
            if self._ranks.size > 1:  # the other ranks are waiting inside a collective, and cannot be called back
                raise OutOfMemory(
                    f"Trainer rank {self._ranks.rank} ran out of memory, and several ranks cannot retry a step. Run "
                    f"the same command with trainer.micro_batch_tokens={budget}; no rollout is lost. ({cause})"
                )
            log.warning("The trainer ran out of memory. Retrying with micro-batches of %d tokens.", budget)
            self.budget = budget
            return
        longest = max((len(record.tokens) for record in failed), default=0)
        raise OutOfMemory(
            f"The trainer ran out of memory on a single sequence of {longest:,} tokens, so smaller micro-batches "
            f"cannot help. {LESS_MEMORY} {LESS_MEMORY_IN_A_NEW_RUN} ({cause})"
        )

    def _run_coupled(self, loss: UpdateLoss, parts: MicroBatches, outputs: Callable[..., Outputs]) -> None:
        """The loss ties tokens of different micro-batches together.

        So all are scored without a graph first, and each is then run again to carry its share of the gradient back.
        """
        with torch.no_grad():
            scored = [(part, outputs(part)) for part in parts]
        devices = {name: tensor.device for name, tensor in scored[0][1].items()}
        if self._ranks.size > 1:
            local = [(part, {name: t.cpu() for name, t in results.items()}) for part, results in scored if part]
            scored = list(itertools.chain(*self._ranks.gather(local)))
        leaves = {
            name: torch.cat([results[name] for _, results in scored]).to(device).requires_grad_(name != "reference")
            for name, device in devices.items()
        }
        sizes, places = [len(results["logprobs"]) for _, results in scored], [part for part, _ in scored]
        loss.add([position for part in places for position in part], leaves)
        gradients = {name: leaf.grad.split(sizes) for name, leaf in leaves.items() if leaf.grad is not None}
        for part in parts if gradients else ():
            again = outputs(part, "exact_kl" in gradients)
            shares = [
                pieces[places.index(part)] if part else torch.zeros_like(again[name])
                for name, pieces in gradients.items()
            ]
            torch.autograd.backward([again[name] for name in gradients], shares)

    def _parts(self, records: Sequence[Experience]) -> MicroBatches:
        """This rank's micro-batches."""
        positions = [position for position, record in enumerate(records) if record.action_mask.any()]
        trained = [records[position] for position in positions]
        parts = self._ranks.balance(lambda budget: self._policy.micro_batches(trained, budget), self.budget)
        if self._ranks.size > 1:  # so that sequences beyond the budget run side by side
            parts.sort(key=lambda part: -max(len(trained[index].tokens) for index in part))
        return self._ranks.deal([[positions[index] for index in part] for part in parts])

    def _outputs(self, records: list[Experience], entropy: bool, with_reference: bool) -> Outputs:
        self._running = records
        with torch.no_grad():
            reference = self._reference.score(records) if self._reference and with_reference else None
        scores = self._policy.score(records, entropy=entropy, **({"hidden": True} if self._head else {}))
        outputs = {
            "logprobs": scores.logprobs,
            "entropy": scores.entropy,
            "reference": reference and reference.logprobs,
        }
        if self._head:
            outputs["values"] = self._head(scores.hidden)[:, 0]
        if reference and scores.distribution is not None and reference.distribution is not None:
            outputs["exact_kl"] = (scores.distribution.exp() * (scores.distribution - reference.distribution)).sum(-1)
        return {name: tensor for name, tensor in outputs.items() if isinstance(tensor, torch.Tensor)}


def by_group(per_record: Sequence[T], groups: Sequence[Group]) -> list[list[T]]:
    remaining = iter(per_record)
    return [list(itertools.islice(remaining, len(group.experiences))) for group in groups]


def _chosen(records: Sequence[Experience], part: list[int]) -> list[Experience]:
    """For an empty part, the spare record."""
    if part:
        return [records[position] for position in part]
    return [min((record for record in records if record.action_mask.any()), key=lambda record: len(record.tokens))]
