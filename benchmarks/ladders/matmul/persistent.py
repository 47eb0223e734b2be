"""One program stays on each SM, so that a tile's loads overlap the store of the one before."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

TILE_M = 128
TILE_N = 256  # tune: 128, 256
DEPTH = 64
WARPS = 8  # tune: 4, 8
STAGES = 3  # tune: 3, 4
SMS = torch.cuda.get_device_properties().multi_processor_count


@triton.jit
def multiply(a, b, c, M, N, K, TILE_M: tl.constexpr, TILE_N: tl.constexpr, DEPTH: tl.constexpr):
    down = tl.cdiv(M, TILE_M)
    tiles = down * tl.cdiv(N, TILE_N)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile % down * TILE_M, tile // down * TILE_N
        sums = tl.zeros((TILE_M, TILE_N), tl.float32)
        for start in range(0, K, DEPTH):
            sums = tl.dot(a.load([row, start]), b.load([start, column]), sums)
        c.store([row, column], sums.to(tl.float16))


def custom_kernel(data):
    a, b = data
    (M, K), N = a.shape, b.shape[1]
    c, tiles = a.new_empty(M, N), ([TILE_M, DEPTH], [DEPTH, TILE_N], [TILE_M, TILE_N])
    tensors = map(TensorDescriptor.from_tensor, (a, b, c), tiles)
    multiply[(SMS,)](*tensors, M, N, K, TILE_M, TILE_N, DEPTH, num_warps=WARPS, num_stages=STAGES)
    return c
