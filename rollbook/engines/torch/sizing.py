"""Choose the engine's batch and cache limits. On a GPU, they depend on the free memory unless the user sets them."""

from dataclasses import dataclass

from rollbook.engines.torch.scheduler import Limits
from rollbook.policy import devices
from rollbook.policy.causal_lm import LanguagePolicy

CPU_LIMITS = Limits(max_batch=128, cache_tokens=32_768)
LARGEST_BATCH = 1024
LARGEST_PREFILL = 8192
BYTES_PER_LOGIT = 16  # While a token is sampled: the logits, their float32 copies, and a share of top-p's sort.
WORKING_SHARE = 0.1  # The logits get this share of the free memory, and a prefill's activations get as much.
CACHE_SHARE = 0.75


@dataclass(frozen=True)
class Sizing:
    """The settings from which the engine's limits are derived. A limit of None is chosen automatically."""

    max_batch: int | None = None
    cache_tokens: int | None = None
    concurrency: int = CPU_LIMITS.max_batch  # No more requests than this come at once.
    concurrent_trainer: bool = False  # Whether the trainer works on the same GPU at the same time.

    def limits(self, policy: LanguagePolicy) -> Limits:
        device = policy.module.device
        if device.type != "cuda":
            return Limits(self.max_batch or CPU_LIMITS.max_batch, self.cache_tokens or CPU_LIMITS.cache_tokens)
        available = devices.available_bytes(device)
        if self.concurrent_trainer:
            available = min(available, int(devices.CONCURRENT_ENGINE_SHARE * devices.total_bytes(device)))
        return self.limits_within(policy, available)

    def limits_within(self, policy: LanguagePolicy, available: int) -> Limits:
        config, element_size = policy.module.config.get_text_config(), policy.dtype.itemsize
        rows = int(WORKING_SHARE * available / (BYTES_PER_LOGIT * policy.vocab_size))
        slots = int(CACHE_SHARE * available / devices.kv_bytes_per_token(config, element_size))
        prefill = int(WORKING_SHARE * available / devices.prefill_bytes_per_token(config, element_size))
        return Limits(
            max_batch=self.max_batch or max(1, min(rows, self.concurrency, LARGEST_BATCH)),
            cache_tokens=self.cache_tokens or max(1, slots),
            prefill_tokens=max(256, min(prefill, LARGEST_PREFILL)) if policy.shares_prefixes else None,
        )
