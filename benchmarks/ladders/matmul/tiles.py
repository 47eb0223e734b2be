"""A program sums one tile of the product."""

import triton
import triton.language as tl

TILE_M = 32  # tune: 32, 64, 128, 256
TILE_N = 32  # tune: 32, 64, 128, 256
DEPTH = 32  # tune: 32, 64
WARPS = 4  # tune: 4, 8
STAGES = 1  # tune: 1, 3, 4


@triton.jit
def multiply(a, b, c, M, N, K, TILE_M: tl.constexpr, TILE_N: tl.constexpr, DEPTH: tl.constexpr):
    rows = (tl.program_id(0) * TILE_M + tl.arange(0, TILE_M))[:, None]
    columns = (tl.program_id(1) * TILE_N + tl.arange(0, TILE_N))[None, :]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, K, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * K + inner[None, :], (rows < M) & (inner[None, :] < K), 0.0)
        right = tl.load(b + inner[:, None] * N + columns, (inner[:, None] < K) & (columns < N), 0.0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * N + columns, sums, (rows < M) & (columns < N))


def custom_kernel(data):
    a, b = data
    (M, K), N = a.shape, b.shape[1]
    c, grid = a.new_empty(M, N), (triton.cdiv(M, TILE_M), triton.cdiv(N, TILE_N))
    multiply[grid](a, b, c, M, N, K, TILE_M, TILE_N, DEPTH, num_warps=WARPS, num_stages=STAGES)
    return c
