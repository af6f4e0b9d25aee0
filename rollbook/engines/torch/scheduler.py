"""Decide what the model computes next, within batch and cache limits.

A sequence is admitted when the slots that it needs now are available, not those that it might come to need. If the
running sequences then outgrow the cache, the newest is preempted, and later resumes from its tokens. The noise depends
on a token's position alone, so preemption does not change what is sampled.
"""

import itertools
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from rollbook.engines.torch.kv_cache import PrefixCache
from rollbook.engines.torch.sequence import Burst, Sample, Sequence, TreePass
from rollbook.engines.torch.state_cache import ROWS_PER_SEQUENCE
from rollbook.policy import devices
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.prefix_tree import Branch

LOOKAHEAD = 16  # Admission leaves slots for this many more tokens of each sequence, so that preemption is rare.
CONTEXT_PER_PREFILL_TOKEN = 32  # A pass gathers its sequences' cached keys, which takes memory too.
SMALLEST_PREFILL = 128


@dataclass(frozen=True)
class Limits:
    max_batch: int  # Sequences that run at once.
    cache_tokens: int  # Slots in the KV cache. One longer sequence still runs, alone.
    prefill_tokens: int | None = None  # Tokens in one forward pass. None sets no limit.


CPU_LIMITS = Limits(max_batch=128, cache_tokens=32_768)
LARGEST_BATCH = 1024
LARGEST_PREFILL = 8192
BYTES_PER_LOGIT = 16  # While a token is sampled: the logits, their float32 copies, and a share of top-p's sort.
WORKING_SHARE = 0.1  # The logits get this share of the free memory, and a prefill's activations get as much.
CACHE_SHARE = 0.75
STATE_SHARE = 0.5  # Recurrent states may take this much of the cache's share.


@dataclass(frozen=True)
class Sizing:
    """The settings behind the engine's limits. A limit of None is chosen automatically, on a GPU from free memory."""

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
        cache_bytes = CACHE_SHARE * available
        state_bytes = ROWS_PER_SEQUENCE * devices.state_bytes_per_sequence(config, element_size)
        if state_bytes:
            rows = min(rows, int(STATE_SHARE * cache_bytes / state_bytes))
        max_batch = self.max_batch or max(1, min(rows, self.concurrency, LARGEST_BATCH))
        slots = int((cache_bytes - max_batch * state_bytes) / devices.kv_bytes_per_token(config, element_size))
        prefill = int(WORKING_SHARE * available / devices.prefill_bytes_per_token(config, element_size))
        return Limits(
            max_batch=max_batch,
            cache_tokens=self.cache_tokens or max(1, slots),
            prefill_tokens=max(256, min(prefill, LARGEST_PREFILL)) if policy.shares_prefixes else None,
        )


class Scheduler:
    def __init__(self, limits: Limits, burst_steps: int = 0, keeps_states: bool = False) -> None:
        """With `burst_steps`, sequences decode in bursts of that many tokens once they are prefilled.

        `keeps_states` is for a model with recurrent layers, whose sequences resume only at a slot that has a state.
        """
        self.limits, self._burst_steps, self._keeps_states = limits, burst_steps, keeps_states
        self.cache = PrefixCache(limits.cache_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def schedule(self) -> TreePass | Burst | None:
        """Return the next batch, or None if every sequence has finished."""
        self._retire()
        self._extend_running()
        self._admit()
        if not self.running:
            return None
        if not self._burst_steps:
            return self._tree_pass(self.running)
        if prefilling := [sequence for sequence in self.running if not sequence.reserved]:
            return self._tree_pass(prefilling)
        return Burst(self.cache.size, self.running.copy())

    def commit(self, batch: TreePass | Burst, samples: list[Sample], version: int) -> int:
        """Record what the model has computed and sampled, and return the number of tokens that were kept.

        A burst can run past a sequence's end. Those tokens reach neither the response nor the cache.
        """
        if isinstance(batch, TreePass):
            self.cache.is_computed[list(batch.rows)] = True
        total = 0
        for sequence, sample in zip(batch.sequences, samples, strict=True):
            kept = 0 if sequence.is_finished else sequence.response.extend(sample.tokens, sample.logprobs, version)
            sequence.tokens += sample.tokens[:kept]
            if isinstance(batch, Burst):
                fed = sequence.tokens[len(sequence.path) : -1]
                slots = self.cache.adopt(sequence.last_slot, fed, sequence.reserved[:kept])
                self.cache.give_back(sequence.reserved[kept:])
                sequence.path, sequence.reserved = _extended(sequence.path, slots), []
            sequence.computed = len(sequence.path)
            total += kept
        return total

    def reset(self, limits: Limits | None = None) -> None:
        """Empty the cache. The running sequences wait again, and are prefilled anew."""
        for sequence in reversed(self.running):
            sequence.forget()
            self.waiting.appendleft(sequence)
        self.running, self.limits = [], limits or self.limits
        self.cache = PrefixCache(self.limits.cache_tokens)

    def smaller_limits(self, batch: TreePass | Burst) -> Limits | None:
        """Return limits for another try after `batch` ran out of memory, or None if they cannot go lower."""
        prefilled = len(batch.rows) if isinstance(batch, TreePass) else 0
        if len(self.running) == 1 and prefilled <= SMALLEST_PREFILL and self.limits.max_batch == 1:
            return None
        limits = replace(self.limits, cache_tokens=max(1, min(self.limits.cache_tokens, self.cache.size) * 3 // 4))
        if prefilled > max(SMALLEST_PREFILL, len(self.running)):
            return replace(limits, prefill_tokens=prefilled // 2)
        return replace(limits, max_batch=max(1, len(self.running) * 3 // 4))

    def _retire(self) -> None:
        for sequence in self.running:
            if sequence.is_finished:
                self._release(sequence)
        self.running = [sequence for sequence in self.running if not sequence.is_finished]

    def _extend_running(self) -> None:
        """Give each sequence the slots for its next pass or burst, oldest first."""
        position = 0
        while position < len(self.running):
            sequence = self.running[position]
            needed = self._slots_for_decoding(sequence)
            if needed > self.cache.available and len(self.running) > 1:
                preempted = self.running.pop()
                self._release(preempted)
                self.waiting.appendleft(preempted)
                self.preemptions += 1
                continue
            if needed and self._burst_steps:
                sequence.reserved = self.cache.reserve(needed)
            elif needed:
                sequence.path = _extended(sequence.path, self.cache.acquire(sequence.last_slot, sequence.tokens[-1:]))
            position += 1

    def _slots_for_decoding(self, sequence: Sequence) -> int:
        if sequence.reserved or len(sequence.path) == len(sequence.tokens):
            return 0
        return min(self._burst_steps or 1, sequence.tokens_left)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.limits.max_batch:
            sequence = self.waiting[0]
            if not sequence.is_finished:  # It may have been aborted while it waited.
                if self.running and not self._fits(sequence):
                    return
                sequence.path = _extended(sequence.path, self.cache.acquire(sequence.root, sequence.tokens))
                self.running.append(sequence)
            self.waiting.popleft()

    def _fits(self, sequence: Sequence) -> bool:
        spare = self.cache.available - LOOKAHEAD * (len(self.running) + 1)
        return len(sequence.tokens) <= spare or self.cache.slots_needed(sequence.root, sequence.tokens) <= spare

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence.path)
        self.cache.give_back(sequence.reserved)
        sequence.forget()

    def _tree_pass(self, sequences: list[Sequence]) -> TreePass:
        """Compute each missing slot once, however many sequences share it. A long prompt takes several passes."""
        batch = TreePass(self.cache.size)
        budget = self.limits.prefill_tokens or 2**62
        context_budget = CONTEXT_PER_PREFILL_TOKEN * budget
        reached: dict[Sequence, int] = {}  # the last slot that this pass fills for each sequence
        forks: list[int] = []  # the slots at which a sequence leaves a cached prefix that has no state there
        for sequence in sequences:
            path = sequence.path
            if path[-1] in batch.rows:
                batch.sequences.append(sequence)
                reached[sequence] = sequence.last_slot
                continue
            if len(batch.rows) >= budget or context_budget <= 0:
                continue
            # The last token is computed even if its keys are cached, since its logits are not.
            cached = sequence.computed + int(np.count_nonzero(self.cache.is_computed[path[sequence.computed : -1]]))
            start = self._first_to_compute(path, cached, batch)
            end = min(len(path), start + budget - len(batch.rows))
            batch.branches.append((sequence, Branch(path[:end], np.array(sequence.tokens[start:end]))))
            batch.rows.update(zip(path[start:end].tolist(), itertools.count(len(batch.rows))))
            context_budget -= end
            reached[sequence] = int(path[end - 1])
            if start < cached <= end:
                forks.append(int(path[cached - 1]))
            if end == len(path):
                batch.sequences.append(sequence)
        if self._keeps_states:
            self._assign_states(batch, reached, forks)
        return batch

    def _first_to_compute(self, path: np.ndarray, cached: int, batch: TreePass) -> int:
        """Return where on its path a sequence starts in this pass, given that `cached` slots have keys and values."""
        if self._keeps_states:
            start = len(path) - 1
            while start and path[start - 1] not in batch.rows and path[start - 1] not in self.cache.states.row_of:
                start -= 1
            return start
        while path[cached] in batch.rows:
            cached += 1
        return cached

    def _assign_states(self, batch: TreePass, reached: dict[Sequence, int], forks: list[int]) -> None:
        """Choose the rows of the recurrent states that the pass reads and writes.

        A running sequence's state moves along with it, and stays behind when it finishes, for the episode's next turn.
        A state is also kept at each fork, such as the end of a system prompt, since other requests will fork there too.
        """
        states = self.cache.states
        states.grow(ROWS_PER_SEQUENCE * min(1 << (len(self.running) - 1).bit_length(), self.limits.max_batch))
        parents = [int(branch.path[branch.prefix_length - 1]) for _, branch in batch.branches if branch.prefix_length]
        batch.state_reads = {slot: states.use(slot) for slot in parents if slot in states.row_of}
        previous_slots = [sequence.state_slot for sequence in reached if sequence.state_slot is not None]
        for sequence, slot in reached.items():
            sequence.state_slot = slot
        needed = {sequence.state_slot for sequence in self.running if sequence.state_slot is not None} | set(forks)
        for slot in previous_slots:
            if slot not in needed:
                states.discard(slot)
        batch.state_writes = {slot: states.assign(slot, needed) for slot in [*forks, *reached.values()]}
        batch.state_pool_size = states.size


def _extended(path: np.ndarray, slots: list[int]) -> np.ndarray:
    return np.concatenate((path, np.array(slots, np.int64)))
