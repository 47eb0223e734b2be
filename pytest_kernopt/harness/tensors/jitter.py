"""Moving inputs by about a rounding, to see how far that moves the reference's result."""

import itertools

import torch

from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.harness.tensors.bits import is_inexact

# This parts zeros that tie, and is too small to matter beside an epsilon.
_ZEROS_MOVE_BY = 1e-12


class Jitter:
    """Random relative changes with `size` as their root mean square. Each use draws anew."""

    def __init__(self, size: float) -> None:
        self._size = size
        self._seeds = itertools.count()

    def suits(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor can be moved. fp8 holds codes, which are exact."""
        is_real = is_plain(tensor) and is_inexact(tensor) and not tensor.is_complex()
        return is_real and tensor.itemsize > 1

    def moved(self, tensor: torch.Tensor, least_size: float = 0.0) -> torch.Tensor:
        """Return the moved values in float64."""
        values, size = tensor.detach().to(torch.float64, copy=True), max(self._size, least_size)
        generator = torch.Generator(values.device).manual_seed(next(self._seeds))
        noise = torch.empty_like(values, dtype=torch.float32)
        noise.uniform_(-(3**0.5), 3**0.5, generator=generator)
        return values.addcmul_(values, noise, value=size).add_(noise, alpha=_ZEROS_MOVE_BY)

    def rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the moved values in the tensor's dtype, moved far enough to outlast rounding."""
        moved = self.moved(tensor, torch.finfo(tensor.dtype).eps / 2)
        return moved.to(tensor.dtype).requires_grad_(tensor.requires_grad)
