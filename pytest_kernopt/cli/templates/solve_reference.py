"""The problem: the shapes of solve's buffers, the right answer and the tolerance."""

import torch

atol = 1e-6
rtol = 1e-6


def buffers(size: int) -> dict[str, tuple[int, ...]]:
    """Each is filled with random values. Give a tensor in place of a shape to choose them."""
    return {"x": (size,), "y": (size,), "out": (size,)}


def reference(x: torch.Tensor, y: torch.Tensor, out: torch.Tensor) -> None:
    """Gets solve's parameters by name, and writes the outputs in place."""
    torch.add(x, y, out=out)
