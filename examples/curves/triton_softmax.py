"""A softmax over rows in which each program holds one row."""

import torch
import triton
import triton.language as tl


@triton.jit
def one_row(x, y, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.program_id(0) * columns + at
    values = tl.load(x + row, at < columns, -float("inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(y + row, powers / tl.sum(powers), at < columns)


def softmax(x):
    y, (rows, columns) = torch.empty_like(x), x.shape
    block = triton.next_power_of_2(columns)
    one_row[(rows,)](x, y, columns, block, num_warps=min(16, max(1, block // 512)))
    return y
