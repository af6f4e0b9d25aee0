"""Check a policy's logprobs and gradients at start-up, and choose its attention backend by the result."""

import logging
from collections.abc import Callable

import numpy as np
import torch

from rollbook.experience import Experience
from rollbook.policy import parity
from rollbook.policy.causal_lm import LanguagePolicy

log = logging.getLogger(__name__)

TRIAL_RECORDS, TRIAL_LENGTH = 4, 256
# A gradient may differ from the unoptimised one by this share of its norm. A wrong formula is off by about 1.
GRADIENT_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.25}


def run_check(name: str, check: Callable[[], None]) -> bool:
    """Run a check and return whether it passed. If it raises anything, log that the fast path `name` is off."""
    try:
        check()
    except Exception as error:  # The GPU, the driver, the compiler or the architecture can fail in any way.
        log.warning("%s is off: %s", name, parity.summarize_error(error))
        log.debug("The traceback follows.", exc_info=True)
        return False
    return True


class ScoringCheck:
    """Checks a policy's fast paths on a group of random responses to one prompt, the size of a small micro-batch."""

    def __init__(self, policy: LanguagePolicy, with_gradients: bool) -> None:
        """Record the expected results. The policy must have no fast path turned on yet."""
        self._policy = policy
        length = min(TRIAL_LENGTH, policy.max_model_len)
        prompt = policy.random_tokens(max(1, length // 4), seed=0)
        response_length, mask = length - len(prompt), np.arange(length) >= len(prompt)
        responses = [policy.random_tokens(response_length, seed) for seed in range(1, TRIAL_RECORDS + 1)]
        sequences = [prompt.tolist() + response.tolist() for response in responses]
        self._records = [Experience(tokens=tokens, action_mask=mask, finish_reason="stop") for tokens in sequences]
        self._expected_logprobs = parity.ReferenceLogprobs(policy.module, sequences, [response_length] * TRIAL_RECORDS)
        allow_varlen, policy.allow_varlen = policy.allow_varlen, False
        self._expected_gradients = self._gradients() if with_gradients else []
        policy.allow_varlen = allow_varlen

    def check(self) -> None:
        """Raise an error unless the policy, with its current fast paths, gives the expected logprobs and gradients."""
        # Forward passes with and without gradients are compiled separately, so both are checked.
        for with_gradients in (False, True) if self._expected_gradients else (False,):
            with torch.set_grad_enabled(with_gradients):
                self._expected_logprobs.check(self._policy.score(self._records).logprobs.detach())
        if self._expected_gradients:
            pairs = zip(self._gradients(), self._expected_gradients, strict=True)
            differences = [actual - expected for actual, expected in pairs]
            error = float(_norm(differences) / _norm(self._expected_gradients).clamp(min=1e-20))
            if not error <= GRADIENT_TOLERANCE[self._policy.dtype]:
                raise parity.ParityError(f"its gradient differs from the unoptimised one by {error:.0%}")

    def choose_attention(self) -> None:
        """Keep the first attention that passes the check: packed (varlen), masked blocks, or else the model's own."""
        if run_check("Packed attention", self.check):
            return
        self._policy.allow_varlen = False
        if not run_check("Attention on the prefix tree", self.check):
            self._policy.disable_prefix_sharing()

    def _gradients(self) -> list[torch.Tensor]:
        """Return the gradients of the first and last trainable layers. The first's have passed through all others."""
        layers = [layer for layer in self._policy.layers() if _trainable_parameters(layer)]
        if not layers:
            return []
        parameters = list(dict.fromkeys(_trainable_parameters(layers[0]) + _trainable_parameters(layers[-1])))
        loss = self._policy.score(self._records).logprobs.mean()
        return list(torch.autograd.grad(loss, parameters, materialize_grads=True))


def _trainable_parameters(layer: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in layer.parameters() if parameter.requires_grad]


def _norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([tensor.float().square().sum() for tensor in tensors]).sum().sqrt()
