"""Moving inputs by about a rounding, to see how far that moves the reference's result."""

import itertools
from collections.abc import Mapping

import torch

from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.harness.tensors.bits import is_inexact
from pytest_kernopt.harness.tensors.structure import Structure

# This parts zeros that tie, and is too small to matter beside an epsilon.
_ZEROS_MOVE_BY = 1e-12


class Jitter:
    """Random relative changes with `size` as their root mean square. Each use draws anew.

    `usual` has the generator's tensors by name. They tell which are masks or labels, which no
    kernel rounds. fp8 holds codes, which are exact too. With `tips_zeros`, zeros move to either
    side, since a gradient at a kink may be that of either.
    """

    def __init__(
        self, size: float, usual: Mapping[str, torch.Tensor], tips_zeros: bool = False
    ) -> None:
        self._size, self._tips_zeros = size, tips_zeros
        self._seeds = itertools.count()
        structures = {
            name: Structure(tensor.detach())
            for name, tensor in usual.items()
            if is_plain(tensor) and is_inexact(tensor) and not tensor.is_complex()
            if tensor.itemsize > 1 and tensor.numel()
        }
        self._structures = {
            name: structure
            for name, structure in structures.items()
            if not structure.two_values and not structure.may_be_indices
        }

    def moves(self, name: str) -> bool:
        """Return whether the input of this name is moved."""
        return name in self._structures

    def moved(self, name: str, tensor: torch.Tensor, least_size: float = 0.0) -> torch.Tensor:
        """Return the moved values in float64."""
        values, size = tensor.detach().to(torch.float64, copy=True), max(self._size, least_size)
        generator = torch.Generator(values.device).manual_seed(next(self._seeds))
        noise = torch.empty_like(values, dtype=torch.float32)
        noise.uniform_(-(3**0.5), 3**0.5, generator=generator)
        values.addcmul_(values, noise, value=size)
        if self._tips_zeros:
            return values.add_(noise, alpha=_ZEROS_MOVE_BY)
        if (structure := self._structures[name]).keeps_zeros:
            return values
        # Zeros move down, so that `x > 0` stays false, unless a root may be taken of them.
        way = -1 if (structure.sample < 0).any() else 1
        return values.add_(noise.abs_(), alpha=way * _ZEROS_MOVE_BY)

    def rounded(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return the moved values in the tensor's dtype, moved far enough to outlast rounding."""
        moved = self.moved(name, tensor, torch.finfo(tensor.dtype).eps / 2)
        return moved.to(tensor.dtype).requires_grad_(tensor.requires_grad)
