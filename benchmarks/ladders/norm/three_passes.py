"""A program walks its row for the mean, again for the variance, and again to write."""

import torch
import triton
import triton.language as tl

BLOCK = 128
WARPS = 4


@triton.jit
def normalise(x, weight, bias, y, columns, BLOCK: tl.constexpr):
    x += tl.program_id(0) * columns
    y += tl.program_id(0) * columns
    total, squares = 0.0, 0.0
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.sum(tl.load(x + at, at < columns, 0.0).to(tl.float32))
    mean = total / columns
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        centred = tl.load(x + at, at < columns, 0.0).to(tl.float32) - mean
        squares += tl.sum(tl.where(at < columns, centred * centred, 0.0))
    scale = tl.rsqrt(squares / columns + 1e-5)
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        centred = tl.load(x + at, at < columns).to(tl.float32) - mean
        scaled = centred * scale * tl.load(weight + at, at < columns)
        tl.store(y + at, scaled + tl.load(bias + at, at < columns), at < columns)


def custom_kernel(data):
    y = torch.empty_like(data[0])
    normalise[(len(y),)](*data, y, y.shape[1], BLOCK, num_warps=WARPS)
    return y
