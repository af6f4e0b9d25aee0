"""Decode on a GPU in bursts of several tokens. The host reads the sampled tokens only between bursts.

One decoding pass runs the model, samples, and leaves the token as the next pass's input. It reads and writes fixed
tensors only, so a CUDA graph can replay it. There is a graph for each of a few batch sizes, and smaller batches are
padded. New weights are copied into the old ones' memory, so the graphs outlive a sync.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rollbook.engines.torch import sampler
from rollbook.engines.torch.kv_cache import KVPool
from rollbook.engines.torch.sequence import Sample, Sequence, noise_for
from rollbook.policy import prefix_tree
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.cuda import compiling, paged_attention
from rollbook.policy.devices import to_device
from rollbook.policy.sampling import SamplingParams, mask_unsampleable

STEPS = 16  # Tokens in a burst.


def padded_size(rows: int) -> int:
    """Round a batch size up to one that has a CUDA graph.

    Below about 32 rows a pass takes as long as reading the weights, so padding is free. Above that, it costs little.
    """
    step = 8 if rows <= 8 else 32 if rows <= 256 else 128
    return -(-rows // step) * step


class BurstDecoder:
    @torch.inference_mode()
    def __init__(self, policy: LanguagePolicy, max_batch: int, use_graphs: bool, use_compiler: bool) -> None:
        self._policy, self.uses_graphs, self._use_compiler = policy, use_graphs, use_compiler
        self._decoder, self._device = prefix_tree.decoder_of(policy.module), policy.module.device
        self._vocab_size: int = policy.module.get_output_embeddings().out_features
        self._draw = compiling.compiled(sampler.draw) if use_compiler else sampler.draw
        self._passes: dict[tuple[int, SamplingParams], Callable[[], None]] = {}
        self._graph_memory: object = None
        self.min_rows = 0  # The start-up check raises this, to run a few sequences through the largest graph.
        paged_attention.register_layer_indices(self._decoder)

        rows, zeros = padded_size(max_batch), functools.partial(torch.zeros, device=self._device)
        self._addresses = zeros(1 + 2 * self._decoder.config.num_hidden_layers, dtype=torch.int64)
        self._tokens, self._starts, self._lengths = (zeros(rows, dtype=torch.int64) for _ in range(3))
        self._position_ids = zeros(policy.position_rows, rows, dtype=torch.int64)
        self._noise = zeros(rows, 2, sampler.bucket_count(self._vocab_size))
        self._logprobs, self._temperature = zeros(rows), zeros(()) + 1
        self._no_mask = zeros(1, 1, 1, 1) + 1  # With four axes, the model builds no mask of its own.

    def decode(self, pool: KVPool, sequences: list[Sequence], sampling: SamplingParams) -> list[Sample]:
        """Sample a token for each slot that each sequence has reserved. Only the last line waits for the device."""
        count, steps = len(sequences), max(len(sequence.reserved) for sequence in sequences)
        run_pass = self.prepare(count, sampling)
        pages = [np.concatenate((sequence.path, sequence.reserved)).astype(np.int32) for sequence in sequences]
        page_table = to_device(np.concatenate(pages), self._device)
        paged_attention.write_addresses(self._addresses, page_table, pool.layers)
        self._starts[:count] = to_device(np.cumsum([0, *map(len, pages[:-1])]), self._device)
        self._tokens[:count] = to_device(np.array([sequence.tokens[-1] for sequence in sequences]), self._device)
        self._temperature.fill_(sampling.temperature or 1.0)
        self._lengths.zero_()
        lengths, position_ids = self._positions(sequences, steps)
        noise = noise_for(sequences, steps, self._vocab_size, self._device)

        tokens, logprobs = self._tokens.new_empty(count, steps), self._logprobs.new_empty(count, steps)
        for step in range(steps):
            self._lengths[:count] = lengths[step]
            self._position_ids[:, :count] = position_ids[step]
            self._noise[:count] = noise[step]
            run_pass()
            tokens[:, step], logprobs[:, step] = self._tokens[:count], self._logprobs[:count]
        return [
            Sample(row_tokens[: len(sequence.reserved)], row_logprobs[: len(sequence.reserved)])
            for sequence, row_tokens, row_logprobs in zip(sequences, tokens.tolist(), logprobs.tolist(), strict=True)
        ]

    @torch.inference_mode()
    def prepare(self, count: int, sampling: SamplingParams) -> Callable[[], None]:
        """Return the decoding pass for `count` sequences. The first call for a batch size captures its graph."""
        if sampling.temperature and sampling.top_p == 1 and not sampling.top_k:
            sampling = SamplingParams()  # The temperature is then only an input, so calls that vary it share one graph.
        key = max(padded_size(count), self.min_rows), sampling
        if key not in self._passes:
            self._lengths.zero_()  # Every row is padding while the pass is tried out, so that no slot is touched.
            run_pass: Callable[[], None] = functools.partial(self._run_pass, *key)
            run_pass()  # This compiles, and lets cuBLAS and Triton set themselves up.
            self._passes[key] = self._capture(run_pass) if self.uses_graphs else run_pass
        return self._passes[key]

    @torch.inference_mode()
    def check_sampler(self, rows: int, sampling: SamplingParams) -> bool:
        """Return whether the compiled sampler draws the same tokens as the eager one."""
        noise = sampler.gumbel_noise(range(rows), [0] * rows, 1, self._vocab_size, self._device)[0]
        self._noise[:rows] = noise
        logits = 3 * torch.randn(rows, self._vocab_size, device=self._device, dtype=self._policy.dtype)
        logits = mask_unsampleable(logits, sampling)
        self._temperature.fill_(sampling.temperature or 1.0)
        tokens, _ = self._draw(logits, self._temperature, self._noise[:rows])
        expected, _ = sampler.draw(logits, self._temperature, noise)
        return bool((tokens != expected).sum() <= 1)  # Rounding may tip one close draw.

    def _positions(self, sequences: list[Sequence], steps: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each pass's lengths [steps, sequences] and position ids [steps, position rows, sequences].

        A sequence that reaches its token limit within the burst becomes padding for the rest of it.
        """
        step = np.arange(steps)[:, None]
        is_active = step < np.array([len(sequence.reserved) for sequence in sequences])
        positions = step + np.array([len(sequence.path) for sequence in sequences])
        shifts = np.stack([self._policy.position_shift(sequence.media) for sequence in sequences], axis=1)
        position_ids = (positions[:, None] + shifts) * is_active[:, None]
        return to_device((positions + 1) * is_active, self._device), to_device(position_ids, self._device)

    def _run_pass(self, rows: int, sampling: SamplingParams) -> None:
        position_ids = self._position_ids[:, :rows].clone(memory_format=torch.contiguous_format)
        with self._decoding_model():
            hidden = self._decoder(
                input_ids=self._tokens[None, :rows],
                position_ids=position_ids if len(position_ids) == 1 else position_ids[:, None],
                attention_mask=self._no_mask,
                use_cache=False,
                paged=paged_attention.PagedBatch(self._addresses, self._starts[:rows], self._lengths[:rows]),
            ).last_hidden_state[0]
        logits = mask_unsampleable(self._policy.head(hidden), sampling)
        self._tokens[:rows], self._logprobs[:rows] = self._draw(logits, self._temperature, self._noise[:rows])

    @contextmanager
    def _decoding_model(self) -> Iterator[None]:
        """Switch to paged attention and compiled layers. Prefill uses the same modules without either."""
        layers = self._policy.layers() if self._use_compiler else []
        self._decoder.config._attn_implementation = paged_attention.IMPLEMENTATION
        for layer in layers:
            layer.forward = functools.partial(compiling.compiled_forward(layer.__class__, True), layer)
        try:
            yield
        finally:
            self._decoder.config._attn_implementation = prefix_tree.IMPLEMENTATION
            for layer in layers:
                del layer.forward

    def _capture(self, run_pass: Callable[[], None]) -> Callable[[], None]:
        """The graphs never run at once and keep no result in their own memory, so they all share one pool of it."""
        graph = torch.cuda.CUDAGraph()
        self._graph_memory = self._graph_memory or torch.cuda.graph_pool_handle()
        # Other threads may use the GPU meanwhile, to receive weights or to run a reward model.
        with torch.cuda.graph(graph, self._graph_memory, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            run_pass()
        return graph.replay
