"""A tile of C for each program, in the form that makes its own inputs."""

import torch
import triton
import triton.language as tl

DEPTH = 32


@triton.autotune(
    [triton.Config({"TILE": 64}, num_warps=4), triton.Config({"TILE": 128}, num_warps=8)],
    key=["M", "N", "K"],
)
@triton.jit
def multiply_tiles(A, B, C, M, N, K, DEPTH: tl.constexpr, TILE: tl.constexpr):
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, DEPTH):
        depths = start + tl.arange(0, DEPTH)
        a = tl.load(A + rows * K + depths[None, :], (rows < M) & (depths[None, :] < K), 0.0)
        b = tl.load(B + depths[:, None] * N + columns, (depths[:, None] < K) & (columns < N), 0.0)
        # The default is TF32, whose error is far above the tolerance.
        sums = tl.dot(a, b, sums, input_precision="ieee")
    tl.store(C + rows * N + columns, sums, (rows < M) & (columns < N))


def setup(M: int, N: int, K: int, seed: int) -> dict:
    torch.manual_seed(seed)
    shapes = {"A": (M, K), "B": (K, N), "C": (M, N)}
    tensors = {name: torch.randn(shape, device="cuda") for name, shape in shapes.items()}
    return {"inputs": {**tensors, "M": M, "N": N, "K": K}, "outputs": ["C"]}


def run_kernel(A: torch.Tensor, B: torch.Tensor, C: torch.Tensor, M: int, N: int, K: int) -> None:
    def grid(config: dict) -> tuple[int, int]:
        return triton.cdiv(M, config["TILE"]), triton.cdiv(N, config["TILE"])

    multiply_tiles[grid](A, B, C, M, N, K, DEPTH)
