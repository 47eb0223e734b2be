"""Two passes: a partial sum for each block, then torch.sum of the partial sums."""

import torch
import triton
import triton.language as tl

BLOCK = 32768


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (8, 16, 32)], key=[])
@triton.jit
def sum_blocks(values, partials, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    block = tl.load(values + offsets, mask=offsets < size, other=0.0)
    tl.store(partials + tl.program_id(0), tl.sum(block))


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    values, total = data
    size = values.numel()
    partials = values.new_empty(triton.cdiv(size, BLOCK))
    sum_blocks[(len(partials),)](values, partials, size, BLOCK)
    return torch.sum(partials, dim=0, out=total)
