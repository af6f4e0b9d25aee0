"""The forward and backward passes of an update. The loss and its gradient do not depend on the micro-batch size."""

import itertools
import logging
from collections import ChainMap
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from rollbook.errors import RollbookError
from rollbook.experience import Experience, Group
from rollbook.policy.base import Policy
from rollbook.trainer import batch_shares, loss_accumulator
from rollbook.trainer.dist_context import DistContext, MicroBatches
from rollbook.trainer.loss_accumulator import LossAccumulator, LossOutput, LossTerm, ModelOutputs, TokenArrays
from rollbook.trainer.router_loss import RouterLoss

log = logging.getLogger(__name__)

MEMORY_HINT = "You can also lower model.max_model_len, or train with model.lora in a new run_dir."


class OutOfMemory(RollbookError):
    """The trainer's device is full, and smaller micro-batches cannot be tried or would not help."""


class ForwardBackward:
    """Runs the models over micro-batches. Every rank gets the same results, but computes only its share."""

    def __init__(
        self,
        policy: Policy,
        reference: Policy | None,
        value_head: torch.nn.Module | None,
        micro_batch_tokens: int,
        dist: DistContext,
        router_loss: RouterLoss | None = None,
    ) -> None:
        self._policy, self._reference, self._value_head, self._dist = policy, reference, value_head, dist
        self.micro_batch_tokens, self._router_loss = micro_batch_tokens, router_loss
        self._last_micro_batch: list[Experience] = []

    def run(self, terms: Sequence[LossTerm], old_logprobs: TokenArrays | None = None) -> LossOutput:
        """Compute the sum of the terms' losses and, unless gradients are disabled, accumulate its gradient.

        `old_logprobs` is None in a step's first update, where they equal the logprobs of the forward pass.
        """
        total = LossOutput({"loss": 0.0}, 0.0, {}, {})
        if self._router_loss and torch.is_grad_enabled():
            total.metrics["router_loss"] = self._measure_routing(self._router_loss, terms)
        for term in terms:
            accumulator = LossAccumulator(term, old_logprobs)
            micro_batches = self._micro_batches(accumulator.records)
            coupled = term.algorithm.coupled if accumulator.old_logprobs else term.algorithm.coupled_in_first_update
            if coupled and len(micro_batches) * self._dist.world_size > 1:
                self._run_coupled(accumulator, micro_batches)
                rank_totals = [accumulator.totals()]  # Every rank has computed the whole loss.
            else:
                self._run_independent(accumulator, micro_batches)
                rank_totals = self._dist.all_gather_object(accumulator.totals())
            total = total.plus(term, accumulator.reduce(rank_totals))
        return total

    def _measure_routing(self, router_loss: RouterLoss, terms: Sequence[LossTerm]) -> float:
        """Count the experts' tokens over the whole update, and return the load-balancing loss."""
        records = [record for term in terms for group in term.groups.values() for record in group.experiences]
        counts = []
        for positions in self._micro_batches(records):
            count = router_loss.count(self._start_micro_batch(records, positions))
            counts += [count] if positions else []
        return router_loss.start_update(counts, self._dist)

    def _run_independent(self, accumulator: LossAccumulator, micro_batches: MicroBatches) -> None:
        """Run one forward and one backward pass per micro-batch, for a loss that is a sum over tokens."""
        algorithm = accumulator.term.algorithm
        entropy = algorithm.entropy_coef > 0
        for positions in micro_batches:
            outputs = self._forward(accumulator.records, positions, entropy, algorithm.needs_reference)
            if positions:
                self._backward(accumulator, positions, outputs)
            elif padding := [tensor for tensor in outputs.values() if tensor.requires_grad]:
                torch.autograd.backward(padding, [torch.zeros_like(tensor) for tensor in padding])
            del outputs  # They must not take up memory during the next forward pass.

    def _start_micro_batch(self, records: Sequence[Experience], positions: list[int]) -> list[Experience]:
        """Return the records at `positions`, and remember them in case memory runs out.

        A rank whose micro-batch is empty must still join FSDP's collectives, so it runs the shortest record as padding.
        """
        micro_batch = [records[position] for position in positions]
        if not micro_batch:
            trained = [record for record in records if record.action_mask.any()]
            micro_batch = [min(trained, key=lambda record: len(record.tokens))]
        self._last_micro_batch = micro_batch
        return micro_batch

    def _forward(
        self, records: Sequence[Experience], positions: list[int], entropy: bool = False, with_reference: bool = False
    ) -> ModelOutputs:
        """Run the models on the records at `positions`."""
        micro_batch = self._start_micro_batch(records, positions)
        with torch.no_grad():
            reference = self._reference.score(micro_batch) if self._reference and with_reference else None
        scorer = self._router_loss if self._router_loss and positions and torch.is_grad_enabled() else self._policy
        scores = scorer.score(micro_batch, entropy=entropy, hidden=self._value_head is not None)
        outputs = {"logprobs": scores.logprobs}
        if scores.entropy is not None:
            outputs["entropy"] = scores.entropy
        if reference:
            outputs["reference"] = reference.logprobs
        if self._value_head:
            outputs["values"] = self._value_head(scores.hidden)[:, 0]
        if reference and scores.distribution is not None and reference.distribution is not None:
            outputs["exact_kl"] = (scores.distribution.exp() * (scores.distribution - reference.distribution)).sum(-1)
        return outputs

    def _backward(self, accumulator: LossAccumulator, positions: list[int], outputs: ModelOutputs) -> None:
        """Compute the loss of the records at `positions`, backpropagate it, and record its metrics."""
        loss, metrics = accumulator.compute_loss(positions, outputs)
        logprobs = outputs["logprobs"]
        sensitivity = logprobs.new_zeros(())
        if loss.requires_grad and torch.is_grad_enabled():
            logprobs.retain_grad()
            (accumulator.term.scale * loss).backward()
            if logprobs.grad is not None:
                sensitivity = logprobs.grad.abs().sum()
        accumulator.record(positions, loss, sensitivity, logprobs, metrics)

    def _run_coupled(self, accumulator: LossAccumulator, micro_batches: MicroBatches) -> None:
        """Run a loss that ties the tokens of different micro-batches together, as DPO's does.

        All micro-batches are first scored without a graph, and the loss is differentiated with respect to those
        outputs. Each micro-batch then runs again, to backpropagate its part of that gradient into the model.
        """
        records, algorithm = accumulator.records, accumulator.term.algorithm
        entropy = algorithm.entropy_coef > 0
        with torch.no_grad():
            scored = [
                (positions, self._forward(records, positions, entropy, algorithm.needs_reference))
                for positions in micro_batches
            ]
        devices = {name: tensor.device for name, tensor in scored[0][1].items()}
        if self._dist.is_sharded:
            local = []
            for positions, outputs in scored:
                if positions:
                    local.append((positions, {name: tensor.cpu() for name, tensor in outputs.items()}))
            scored = list(itertools.chain(*self._dist.all_gather_object(local)))
        all_micro_batches, all_outputs = zip(*scored, strict=True)
        leaves = {
            name: torch.cat([outputs[name] for outputs in all_outputs]).to(device).requires_grad_(name != "reference")
            for name, device in devices.items()
        }
        self._backward(accumulator, list(itertools.chain(*all_micro_batches)), leaves)
        sizes = [len(outputs["logprobs"]) for outputs in all_outputs]
        gradients = {name: leaf.grad.split(sizes) for name, leaf in leaves.items() if leaf.grad is not None}
        if not gradients:
            return
        for positions in micro_batches:
            outputs = self._forward(records, positions, entropy, with_reference="exact_kl" in gradients)
            output_gradients = [
                chunks[all_micro_batches.index(positions)] if positions else torch.zeros_like(outputs[name])
                for name, chunks in gradients.items()
            ]
            torch.autograd.backward([outputs[name] for name in gradients], output_gradients)

    @torch.no_grad()
    def score(self, groups: Mapping[int, Group]) -> dict[str, TokenArrays]:
        """Return the `logprobs` of the groups' trained tokens and, if there is a value head, their `values`."""
        records = [record for group in groups.values() for record in group.experiences]
        lengths = loss_accumulator.trained_lengths(records)
        scored = [(positions, self._forward(records, positions)) for positions in self._micro_batches(records)]
        results = {}
        for name in ["logprobs", "values"] if self._value_head else ["logprobs"]:
            local: dict[int, np.ndarray] = {}
            for positions, outputs in scored:
                values = outputs[name].double().cpu().numpy()
                arrays = loss_accumulator.split(values, [lengths[position] for position in positions])
                local.update(zip(positions, arrays, strict=False))
            gathered = ChainMap(*self._dist.all_gather_object(local))
            per_record = [gathered.get(position, np.zeros(0)) for position in range(len(records))]
            results[name] = loss_accumulator.by_group(per_record, groups)
        return results

    def shrink_micro_batches(self, cause: str) -> None:
        """Halve the micro-batch size, for good, until it splits the micro-batch that has just run out of memory."""
        failed, max_tokens = self._last_micro_batch, self.micro_batch_tokens
        while failed and max_tokens > 1:
            max_tokens //= 2
            if len(self._policy.micro_batches(failed, max_tokens)) == 1:
                continue
            if self._dist.is_sharded:  # The other ranks are waiting inside a collective, and cannot be called back.
                raise OutOfMemory(
                    f"Trainer rank {self._dist.rank} ran out of memory, and several ranks cannot retry a step. Run "
                    f"the same command with trainer.micro_batch_tokens={max_tokens}; no rollout is lost. ({cause})"
                )
            log.warning("The trainer ran out of memory. Retrying with micro-batches of %d tokens.", max_tokens)
            self.micro_batch_tokens = max_tokens
            return
        longest = max((len(record.tokens) for record in failed), default=0)
        raise OutOfMemory(
            f"The trainer ran out of memory on a single sequence of {longest:,} tokens, so smaller micro-batches "
            "cannot help. Set trainer.gradient_checkpointing or trainer.offload_optimizer, or use a GPU with more "
            f"memory. {MEMORY_HINT} ({cause})"
        )

    def _micro_batches(self, records: list[Experience]) -> MicroBatches:
        """Return this rank's micro-batches, and put their records into `records`. Only rank 0 has all of them."""
        return batch_shares.deal(records, self._policy, self.micro_batch_tokens, self._dist)
