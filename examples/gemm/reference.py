"""C = A B in float32, all row-major."""

import torch

# Two orders of summing 4,096 products of standard normal values differ by about 1e-3.
atol = 5e-3
rtol = 1e-4


def buffers(M: int, N: int, K: int) -> dict[str, tuple[int, int]]:
    return {"A": (M, K), "B": (K, N), "C": (M, N)}


def flops(M: int, N: int, K: int) -> int:
    return 2 * M * N * K


def reference(A: torch.Tensor, B: torch.Tensor, C: torch.Tensor) -> None:
    torch.matmul(A, B, out=C)
