"""One kernel: each program adds its block's sum to a zeroed scalar."""

import torch
import triton
import triton.language as tl

BLOCK = 32768


@triton.jit
def add_blocks(values, total, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    block = tl.load(values + offsets, mask=offsets < size, other=0.0)
    tl.atomic_add(total, tl.sum(block), sem="relaxed")


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    values, total = data
    size = values.numel()
    total.zero_()
    add_blocks[(triton.cdiv(size, BLOCK),)](values, total, size, BLOCK, num_warps=16)
    return total
