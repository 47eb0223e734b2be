"""WRONG on purpose: sum_atomic.py under autotune, with no `reset_to_zero`.

Every tuning trial adds to `total`, so the first call on a size is wrong and later ones are right.
"""

import torch
import triton
import triton.language as tl

BLOCK = 32768


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (8, 16, 32)], key=["size"])
@triton.jit
def add_blocks(values, total, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    block = tl.load(values + offsets, mask=offsets < size, other=0.0)
    tl.atomic_add(total, tl.sum(block), sem="relaxed")


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    values, total = data
    size = values.numel()
    total.zero_()
    add_blocks[(triton.cdiv(size, BLOCK),)](values, total, size, BLOCK)
    return total
