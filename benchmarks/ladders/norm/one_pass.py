"""A program holds its whole row in registers."""

import torch
import triton
import triton.language as tl

WARPS = 4


@triton.jit
def normalise(x, weight, bias, y, columns, BLOCK: tl.constexpr):
    at, start = tl.arange(0, BLOCK), tl.program_id(0) * columns
    values = tl.load(x + start + at, at < columns, 0.0).to(tl.float32)
    centred = tl.where(at < columns, values - tl.sum(values) / columns, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / columns + 1e-5)
    scaled = centred * scale * tl.load(weight + at, at < columns)
    tl.store(y + start + at, scaled + tl.load(bias + at, at < columns), at < columns)


def custom_kernel(data):
    y = torch.empty_like(data[0])
    block = triton.next_power_of_2(y.shape[1])
    normalise[(len(y),)](*data, y, y.shape[1], block, num_warps=WARPS)
    return y
