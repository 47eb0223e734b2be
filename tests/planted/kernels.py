"""Triton kernels with one planted bottleneck each, named FINDING__VARIANT, then library calls."""

import torch
import triton
import triton.language as tl

N = 1 << 25


@triton.jit
def offsets(BLOCK: tl.constexpr):
    return tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def matmul(a, b, c, SIZE: tl.constexpr, TILE: tl.constexpr, PRECISION: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, SIZE, 32):
        inner = start + tl.arange(0, 32)
        left = tl.load(a + rows[:, None] * SIZE + inner)
        right = tl.load(b + inner[:, None] * SIZE + columns)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(c + rows[:, None] * SIZE + columns, total)


@triton.jit
def dram_bound__triton(x, y):
    tl.store(y + offsets(2048), tl.load(x + offsets(2048)))


@triton.jit
def uncoalesced_access__triton(x, y):
    at = offsets(1024)
    values = tl.load(x + at % 4096 * 4096 + at // 4096)
    tl.store(y + at, values)


@triton.jit
def local_memory__triton(x, y):
    values = tl.load(x + offsets(32768))
    for _ in range(8):
        values = values * values - tl.max(values)
    tl.store(y + offsets(32768), values)


@triton.jit
def small_grid__triton(x, y):
    total = tl.zeros((1024,), tl.float32)
    for start in range(0, 1 << 20, 4096):
        total += tl.load(x + start + offsets(1024))
    tl.store(y + tl.program_id(0), tl.sum(total))


@triton.jit
def atomic_contention__triton(x, y):
    tl.atomic_add(y, tl.sum(tl.load(x + offsets(128))))


@triton.jit
def fp64_math__triton(x, y):
    values = tl.load(x + offsets(1024)).to(tl.float64)
    for _ in range(256):
        values = values * values + 0.1
    tl.store(y + offsets(1024), values)


@triton.jit
def tensor_cores_idle__triton(x, y):
    matmul(x, x + 2048 * 2048, y, 2048, 64, "ieee")


@triton.jit
def compute_bound__triton(x, y):
    matmul(x, x + 4096 * 4096, y, 4096, 128, "tf32")


@triton.jit
def launch_bound__triton(x, y):
    tl.store(y + offsets(256), tl.load(x + offsets(256)))


def launch_all(x, y, halves):
    dram_bound__triton[(N // 2048,)](x, y)
    uncoalesced_access__triton[(N // 2048,)](x, y)
    local_memory__triton[(1024,)](x, y, num_warps=2)
    small_grid__triton[(4,)](x, y)
    atomic_contention__triton[(N // 512,)](x, y)
    fp64_math__triton[(4096,)](x, y)
    tensor_cores_idle__triton[(32, 32)](x, y)
    compute_bound__triton[(32, 32)](halves, y, num_warps=8, num_stages=4)
    launch_bound__triton[(4,)](x, y)
    for each in (halves, x, x.view(torch.float64)):
        matrix = each[: 4096 * 4096].view(4096, 4096)
        torch.mm(matrix, matrix)
    torch.neg(x, out=y)


if __name__ == "__main__":
    x = torch.rand(N, device="cuda")
    tensors = x, torch.zeros_like(x), x.half()
    launch_all(*tensors)
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        launch_all(*tensors)
        torch.cuda.synchronize()
