"""One kernel finds the maxima, one takes the powers, and one divides by their sums."""

import torch
import triton
import triton.language as tl

WARPS = 1


@triton.jit
def largest(x, maxima, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(maxima + row, tl.max(tl.load(x + row * columns + at, at < columns, -float("inf"))))


@triton.jit
def raise_e(x, maxima, powers, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * columns + at, at < columns)
    tl.store(powers + row * columns + at, tl.exp(values - tl.load(maxima + row)), at < columns)


@triton.jit
def divide(powers, y, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(powers + row * columns + at, at < columns, 0.0)
    tl.store(y + row * columns + at, values / tl.sum(values), at < columns)


def custom_kernel(data):
    rows, columns = data.shape
    maxima, powers, y = data.new_empty(rows), torch.empty_like(data), torch.empty_like(data)
    block = triton.next_power_of_2(columns)
    largest[(rows,)](data, maxima, columns, block, num_warps=WARPS)
    raise_e[(rows,)](data, maxima, powers, columns, block, num_warps=WARPS)
    divide[(rows,)](powers, y, columns, block, num_warps=WARPS)
    return y
