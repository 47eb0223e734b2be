"""The softmax of each row of a float32 matrix."""

import torch

# A wide row's values are all tiny, so an absolute tolerance would let zeros pass.
atol = 0.0
rtol = 1e-4


def buffers(rows: int, cols: int) -> dict[str, tuple[int, int] | torch.Tensor]:
    # Near 100, exp overflows float32 unless the row's maximum is taken off first.
    return {"x": 100 + 2 * torch.randn(rows, cols, device="cuda"), "y": (rows, cols)}


def reference(x: torch.Tensor, y: torch.Tensor) -> None:
    torch.softmax(x, dim=1, out=y)
