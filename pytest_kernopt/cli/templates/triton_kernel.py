"""The candidate: the sum of two vectors."""

import torch
import triton
import triton.language as tl

BLOCK = 1024  # tune: 32, 64, 128, 256, 512, 1024, 2048, 4096
WARPS = 4  # tune: 1, 2, 4, 8, 16


@triton.jit
def add(x, y, out, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    tl.store(out + offsets, tl.load(x + offsets, inside) + tl.load(y + offsets, inside), inside)


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    x, y = data
    out = torch.empty_like(x)
    add[(triton.cdiv(x.numel(), BLOCK),)](x, y, out, x.numel(), BLOCK, num_warps=WARPS)
    return out
