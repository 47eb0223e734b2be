"""A program scans a tile of its rows at a time, and carries their sums on."""

import torch
import triton
import triton.language as tl

ROWS = 1
BLOCK = 32
WARPS = 4
STAGES = 1


@triton.jit
def scan(x, y, rows, columns, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    carried = tl.zeros((ROWS, 1), tl.float32)
    for start in tl.range(0, columns, BLOCK, num_stages=STAGES):
        column = (start + tl.arange(0, BLOCK))[None, :]
        at, inside = row * columns + column, (row < rows) & (column < columns)
        values = tl.load(x + at, inside, 0.0)
        tl.store(y + at, carried + tl.cumsum(values, 1), inside)
        carried += tl.sum(values, 1, keep_dims=True)


def custom_kernel(data):
    y = torch.empty_like(data)
    scan[(triton.cdiv(len(y), ROWS),)](data, y, *y.shape, ROWS, BLOCK, STAGES, num_warps=WARPS)
    return y
