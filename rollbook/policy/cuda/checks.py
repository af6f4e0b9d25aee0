"""The start-up check of a policy's scores and gradients, and the choice of attention that rests on it."""

import logging
from collections.abc import Callable

import numpy as np
import torch

from rollbook.experience import Experience
from rollbook.policy import reference
from rollbook.policy.causal_lm import LanguagePolicy

log = logging.getLogger(__name__)

TRIAL_RECORDS, TRIAL_LENGTH = 4, 256
# How far a gradient may be from the plain path's, as a share of its norm. A wrong formula is off by about 1.
GRADIENT_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.25}


def passes(name: str, check: Callable[[], None]) -> bool:
    """Run a check. If it fails in any way, say in the log that `name` is off, and why."""
    try:
        check()
    except Exception as error:  # Any GPU, driver, compiler and architecture may come here.
        log.warning("%s is off: %s", name, reference.describe(error))
        log.debug("The traceback follows.", exc_info=True)
        return False
    return True


class Trial:
    """A group of random responses to one prompt, with about as many tokens as a small micro-batch."""

    def __init__(self, policy: LanguagePolicy, with_gradients: bool) -> None:
        """The policy must have no fast path on yet, since this takes its results as the plain ones."""
        self._policy, length = policy, min(TRIAL_LENGTH, policy.max_model_len)
        prompt = policy.random_tokens(max(1, length // 4), 0)
        count, mask = length - len(prompt), np.arange(length) >= len(prompt)
        sequences = [np.concatenate((prompt, policy.random_tokens(count, n + 1))) for n in range(TRIAL_RECORDS)]
        self._records = [Experience(tokens=tokens, action_mask=mask, finish_reason="stop") for tokens in sequences]
        self._logprobs = reference.Logprobs(
            policy.module, [tokens.tolist() for tokens in sequences], [count] * len(sequences)
        )
        packs, policy.packs_attention = policy.packs_attention, False
        self._plain_gradients = self._gradients() if with_gradients else []
        policy.packs_attention = packs

    def check(self) -> None:
        """Raise Disagreement unless the policy, as it is now, scores as the plain model does."""
        # Passes with and without gradients are compiled apart, so both are checked.
        for with_gradients in (False, True) if self._plain_gradients else (False,):
            with torch.set_grad_enabled(with_gradients):
                self._logprobs.check(self._policy.score(self._records).logprobs.detach())
        if self._plain_gradients:
            pairs = zip(self._gradients(), self._plain_gradients, strict=True)
            error = float(_norm([new - old for new, old in pairs]) / _norm(self._plain_gradients).clamp(min=1e-20))
            if not error <= GRADIENT_TOLERANCE[self._policy.dtype]:
                raise reference.Disagreement(f"its gradient differs from the plain path's by {error:.0%}")

    def choose_attention(self) -> None:
        """Fall back from packed attention to masked blocks, and from those to the model's own attention."""
        if passes("Packed attention", self.check):
            return
        self._policy.packs_attention = False
        if not passes("Attention on the prefix tree", self.check):
            self._policy.leave_tree()

    def _gradients(self) -> list[torch.Tensor]:
        """Return those of the first and the last layer that train. The first one's have passed through all others."""
        by_layer = [[p for p in layer.parameters() if p.requires_grad] for layer in self._policy.layers()]
        if not (trained := [parameters for parameters in by_layer if parameters]):
            return []
        parameters = list(dict.fromkeys(trained[0] + trained[-1]))
        loss = self._policy.score(self._records).logprobs.mean()
        return list(torch.autograd.grad(loss, parameters, materialize_grads=True))


def _norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([tensor.float().square().sum() for tensor in tensors]).sum().sqrt()
