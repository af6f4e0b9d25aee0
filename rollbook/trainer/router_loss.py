"""The load-balancing loss of a mixture of experts (Switch Transformer, arXiv 2101.03961), as transformers defines it.

    loss = experts * sum over the experts of (the share of tokens routed to it) * (its mean router probability)

Both factors are means over all layers and all the tokens of an update. Only the second has a gradient. So one pass
without gradients measures the shares, and the loss is then a sum over tokens, which any micro-batches add up to.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
import torch

from rollbook.errors import ConfigError
from rollbook.experience import Experience
from rollbook.policy.base import Policy, PolicyOutput, is_language_model
from rollbook.policy.devices import to_device
from rollbook.trainer.dist_context import DistContext

if TYPE_CHECKING:
    from rollbook.policy.causal_lm import LanguagePolicy


class RouterLoss:
    def __init__(self, policy: "LanguagePolicy", coef: float) -> None:
        self._policy, self._coef = policy, coef
        config = policy.module.config.get_text_config()
        recorder = (policy.module.get_decoder()._can_record_outputs or {}).get("router_logits")
        if not hasattr(config, "router_aux_loss_coef") or not recorder:
            raise ConfigError(
                "trainer.router_loss_coef is set, but transformers defines no load-balancing loss for a model of the "
                f"type {config.model_type}. It has no experts, or it balances them with a bias. Remove the setting."
            )
        self._routers = [
            module
            for name, module in policy.module.named_modules()
            if isinstance(module, recorder.target_class) and (recorder.layer_name or "") in name
        ]
        self._output_index: int = recorder.index
        self._top_k: int = config.num_experts_per_tok
        self._slopes = torch.zeros(0)  # for each expert, the derivative of the loss by one token's router probability

    @classmethod
    def for_policy(cls, policy: Policy, coef: float) -> Self | None:
        if not coef:
            return None
        if not is_language_model(policy):
            raise ConfigError("trainer.router_loss_coef applies only to a language model with experts.")
        return cls(policy, coef)

    @torch.no_grad()
    def count(self, records: Sequence[Experience]) -> torch.Tensor:
        """Run a micro-batch, and return each expert's token count and summed probability: [2, experts]."""
        with self._recording() as router_logits:
            self._policy.score(records)
        weights, sums = self._row_weights(records), []
        for logits in router_logits:
            probabilities = logits.float().softmax(-1)
            chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._top_k).indices, 1.0)
            sums.append(torch.stack([weights @ chosen, weights @ probabilities]))
        return torch.stack(sums).double().sum(0)

    def start_update(self, counts: Sequence[torch.Tensor], dist: DistContext) -> float:
        """Fix the experts' shares from this rank's results of `count`, and return the loss without its coefficient."""
        local = [count.cpu() for count in counts]
        chosen, probabilities = torch.stack([count for rank in dist.all_gather_object(local) for count in rank]).sum(0)
        token_count = chosen.sum() / self._top_k
        slopes = len(chosen) * chosen / token_count**2
        self._slopes = (self._coef * slopes).float().to(self._policy.module.device)
        return float(slopes @ probabilities)

    def score(self, records: Sequence[Experience], entropy: bool = False, hidden: bool = False) -> PolicyOutput:
        """Score a micro-batch. A backward pass through its logprobs also adds its part of this loss's gradient."""
        with self._recording() as router_logits:
            scores = self._policy.score(records, entropy=entropy, hidden=hidden)
        weights = self._row_weights(records)
        loss = sum(weights @ logits.float().softmax(-1) @ self._slopes for logits in router_logits)
        return scores._replace(logprobs=_WithAuxiliaryLoss.apply(scores.logprobs, loss))

    @contextlib.contextmanager
    def _recording(self) -> Iterator[list[torch.Tensor]]:
        """Collect each layer's router logits: [rows, experts]. Gradient checkpointing's recomputation is left out."""
        router_logits: list[torch.Tensor] = []

        def record(router: torch.nn.Module, args: object, output: torch.Tensor | tuple[torch.Tensor, ...]) -> None:
            logits = output[self._output_index] if isinstance(output, tuple) else output
            router_logits.append(logits.flatten(0, -2))

        with contextlib.ExitStack() as hooks:
            for router in self._routers:
                hooks.enter_context(router.register_forward_hook(record))
            yield router_logits

    def _row_weights(self, records: Sequence[Experience]) -> torch.Tensor:
        """Return how many of the records each row of the forward pass belongs to. Padding belongs to none."""
        from rollbook.policy import prefix_tree  # A game's trainer does not import transformers.

        policy, contexts = self._policy, []
        for record in records:
            keys = policy.prefix_keys(record.tokens, policy.media_spans(record.tokens, record.inputs))
            contexts.append(keys[: np.flatnonzero(record.action_mask)[-1]])
        lengths = np.array([len(context) for context in contexts])
        if policy.shares_prefixes:
            branches = prefix_tree.merge([contexts[index] for index in prefix_tree.tree_order(contexts)])
            weights = np.bincount(np.concatenate([branch.path for branch in branches]))
        else:  # A record with media is alone in its micro-batch, and runs with all its tokens.
            width = len(records[0].tokens) if records[0].inputs else lengths.max()
            weights = (np.arange(width) < lengths[:, None]).flatten().astype(np.intp)
        return to_device(weights.astype(np.float32), policy.module.device)


class _WithAuxiliaryLoss(torch.autograd.Function):
    """Passes a tensor through, and backpropagates a loss whenever the tensor's own gradient is computed."""

    @staticmethod
    def forward(context: object, tensor: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(context: object, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, gradient.new_ones(())
