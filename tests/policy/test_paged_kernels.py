"""The Triton kernels without a GPU: interpreted against attention written out, and compiled for real GPUs.

Run them with TRITON_INTERPRET=1, which Triton reads when it is imported.
"""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from rollbook.policy.cuda import paged_attention
from tests.policy.without_gpu import plain_paged_attention

pytestmark = pytest.mark.triton

SHAPES = [(12, 2, 128), (9, 3, 64), (4, 4, 8), (32, 1, 80)]  # Heads, KV heads and head dim.


def assert_kernel_agrees(shape, lengths, window, dtype, device):
    """Slots are scattered, and those that no sequence has filled hold NaN."""
    (heads, kv_heads, head_dim), rows, results = shape, len(lengths), []
    slots = np.random.default_rng(0).permutation(sum(lengths) + 9)[: sum(lengths)].astype(np.int32)
    for attend, place in [(paged_attention.paged_attention, device), (plain_paged_attention, "cpu")]:
        torch.manual_seed(0)
        new = [torch.randn(rows, count, head_dim).to(place, dtype) for count in (heads, kv_heads, kv_heads)]
        pools = [torch.full((len(slots) + 9, kv_heads, head_dim), torch.nan) for _ in range(2)]
        for pool in pools:
            pool[slots.tolist()] = torch.randn(len(slots), kv_heads, head_dim)
        pools, page_table = [pool.to(place, dtype) for pool in pools], torch.from_numpy(slots).to(place)
        paged_attention.write_addresses(
            addresses := torch.zeros(5, dtype=torch.int64, device=place), page_table, {1: pools}
        )
        batch = [torch.tensor(values, device=place) for values in (np.cumsum([0, *lengths[:-1]]), lengths)]
        output = attend(*new, torch.tensor([1], device=place), addresses, *batch, head_dim**-0.5, window)
        results.append([tensor.cpu() for tensor in (output, *pools)])
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype]
    torch.testing.assert_close(*results, atol=tolerance, rtol=0, equal_nan=True)
    assert results[0][0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("window", [paged_attention.NO_WINDOW, 70])
@pytest.mark.parametrize("lengths", [[200], [1, 0, 64, 65, 130, 0, 2, 33]], ids=["in_parts", "whole"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_kernels_store_and_attend_as_written_out(shape, lengths, window, dtype):
    assert_kernel_agrees(shape, lengths, window, dtype, "cpu")


def test_the_engine_on_the_kernels_passes_its_start_up_check():
    from tests import tiny
    from tests.engines.test_bursts import in_bursts

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollbook.engines.torch.startup.CANDIDATES", {"the kernels alone": (False, False)})
        patch.setattr("rollbook.engines.torch.startup.PROMPT_LENGTHS", (9,))
        in_bursts(tiny.policy("gemma3_mixed"), max_batch=2)


def test_the_kernels_compile_to_machine_code_that_fits_real_gpus():
    command, environment = (
        [sys.executable, "-m", "tests.policy.compile_kernels"],
        os.environ | {"TRITON_INTERPRET": "0"},
    )
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("fits") == 3
