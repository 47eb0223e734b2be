"""One kernel, in which a program holds its whole row."""

import torch
import triton
import triton.language as tl

WARPS = 1


@triton.jit
def softmax(x, y, columns, BLOCK: tl.constexpr):
    at, start = tl.arange(0, BLOCK), tl.program_id(0) * columns
    values = tl.load(x + start + at, at < columns, -float("inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(y + start + at, powers / tl.sum(powers), at < columns)


def custom_kernel(data):
    y, (rows, columns) = torch.empty_like(data), data.shape
    softmax[(rows,)](data, y, columns, triton.next_power_of_2(columns), num_warps=WARPS)
    return y
