"""A program takes some rows, and adds one column to their sums at a time."""

import torch
import triton
import triton.language as tl

ROWS = 128
WARPS = 4


@triton.jit
def scan(x, y, rows, columns, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros((ROWS,), tl.float32)
    for column in range(columns):
        sums += tl.load(x + row * columns + column, row < rows)
        tl.store(y + row * columns + column, sums, row < rows)


def custom_kernel(data):
    y = torch.empty_like(data)
    scan[(triton.cdiv(len(y), ROWS),)](data, y, *y.shape, ROWS, num_warps=WARPS)
    return y
