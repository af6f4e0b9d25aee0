"""Compile the paged attention kernels for three GPUs, which takes Triton but no GPU."""

import triton
from triton.backends.compiler import GPUTarget

from rollbook.policy.cuda import paged_kernels

# Compute capability, the dtype that `auto` takes there, and the KiB of shared memory that a block may have.
GPUS = {"H100": (90, "bf16", 227), "RTX 3090": (86, "bf16", 99), "T4": (75, "fp32", 64)}


def compile_kernel(kernel, capability, dtype):
    sizes = paged_kernels.attention_sizes(12, 2, 128, {"bf16": 2, "fp32": 4}[dtype], splits=4)  # Qwen2.5-1.5B
    sizes |= {"SLOT_SIZE": 256, "SLOT_TILE": 256}
    types = dict.fromkeys(("query", "key", "value", "output"), f"*{dtype}") | {"scale": "fp32", "window": "i32"}
    types |= dict.fromkeys(("split_outputs", "split_log_sums"), "*fp32") | dict.fromkeys(sizes, "constexpr")
    signature = {name: types.get(name, "*i64") for name in kernel.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if "*" in kind}
    constants = {name: sizes[name] for name in signature if name in sizes}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32))


if __name__ == "__main__":
    for name, (capability, dtype, shared_memory) in GPUS.items():
        for kernel in (paged_kernels.store_new_token, paged_kernels.merge_splits, paged_kernels.attend):
            binary = compile_kernel(kernel, capability, dtype)
            assert binary.asm["cubin"]
        assert binary.metadata.shared <= shared_memory * 1024, binary.metadata.shared
        assert "ld.global.b16" not in binary.asm["ptx"], "keys are loaded one element at a time"
        assert capability < 80 or "cp.async.cg" in binary.asm["ptx"], "the loop over keys is not pipelined"
        print(f"The kernel fits the {name}, in {binary.metadata.shared} bytes of shared memory.")
