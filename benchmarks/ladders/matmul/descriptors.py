"""The tiles move through tensor descriptors, which Hopper's copy engine serves."""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

TILE_M = 128  # tune: 64, 128, 256
TILE_N = 128  # tune: 64, 128, 256
DEPTH = 64  # tune: 32, 64
WARPS = 4  # tune: 4, 8
STAGES = 3  # tune: 3, 4


@triton.jit
def multiply(a, b, c, K, TILE_M: tl.constexpr, TILE_N: tl.constexpr, DEPTH: tl.constexpr):
    row, column = tl.program_id(0) * TILE_M, tl.program_id(1) * TILE_N
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, K, DEPTH):
        sums = tl.dot(a.load([row, start]), b.load([start, column]), sums)
    c.store([row, column], sums.to(tl.float16))


def custom_kernel(data):
    a, b = data
    (M, K), N = a.shape, b.shape[1]
    c, grid = a.new_empty(M, N), (triton.cdiv(M, TILE_M), triton.cdiv(N, TILE_N))
    tiles = [TILE_M, DEPTH], [DEPTH, TILE_N], [TILE_M, TILE_N]
    tensors = map(TensorDescriptor.from_tensor, (a, b, c), tiles)
    multiply[grid](*tensors, K, TILE_M, TILE_N, DEPTH, num_warps=WARPS, num_stages=STAGES)
    return c
