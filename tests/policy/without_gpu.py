"""Stand-ins that let the GPU's paths run on a CPU: paged attention written out, and a trace for a CUDA graph."""

import contextlib
import ctypes

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from rollbook.engines.torch import bursts, startup
from rollbook.policy.cuda import compiling, paged_attention


def at_address(address, count, dtype):
    return torch.frombuffer((ctypes.c_byte * (count * dtype.itemsize)).from_address(int(address)), dtype=dtype)


def plain_paged_attention(query, key, value, layer, addresses, starts, lengths, scale, window):
    """Compute what the Triton kernels must. Like them, this finds the pool and the page table by their addresses."""
    output, group = query.new_zeros(query.shape), query.shape[1] // key.shape[1]
    for row, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
        if length:
            slots = at_address(addresses[0], start + length, torch.int32)[start:].long()
            key_pool, value_pool = (
                at_address(address, (int(slots.max()) + 1) * key[0].numel(), key.dtype).view(-1, *key.shape[1:])
                for address in addresses[1 + 2 * int(layer) :][:2]
            )
            key_pool[slots[-1]], value_pool[slots[-1]] = key[row], value[row]
            keys, values = (
                pool[slots[-window:]].float().repeat_interleave(group, 1) for pool in (key_pool, value_pool)
            )
            weights = (torch.einsum("hd,thd->ht", query[row].float(), keys) * scale).softmax(-1)
            output[row] = torch.einsum("ht,thd->hd", weights, values)
    return output


def traced(_, run_pass):
    """A trace fixes every tensor's identity and every Python value, and refuses to read a tensor, as a capture does."""
    return make_fx(run_pass)()


@contextlib.contextmanager
def gpu_paths(candidate="paged attention without CUDA graphs", backend="aot_eager_decomp_partition"):
    """The default backend traces and partitions as Inductor does, but generates no code, which would take long."""
    paged_attention.paged_attention.register_kernel("cpu", plain_paged_attention)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bursts.BurstDecoder, "_capture", traced)
        patch.setattr(compiling, "BACKEND", backend)
        if candidate:
            patch.setattr(startup, "CANDIDATES", {candidate: CANDIDATES[candidate]})
        compiling.compiled_forward.cache_clear()
        torch.compiler.reset()
        yield


CANDIDATES = startup.CANDIDATES | {"compiled layers": (False, True)}  # A trace cannot see into compiled code.
