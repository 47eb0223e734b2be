"""What a tensor's values say of its role, such as a mask, labels or a triangular matrix."""

import functools
import math

import numpy as np
import torch

from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import same_bits, subset

# From this share on, zeros are part of a tensor's structure, as in a triangular matrix.
_STRUCTURAL_ZEROS = 0.1
# A smaller tensor can hold only two values by chance.
_FEWEST_FOR_A_MASK = 8


class Structure:
    """The traits of a real tensor that has elements, as a sample of them shows."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @functools.cached_property
    def sample(self) -> np.ndarray:
        return np.asarray(subset(self.tensor))

    @functools.cached_property
    def fill(self) -> float | None:
        """The value that stands for a masked element, such as -inf or -1e9, if there is one."""
        if not self.tensor.is_floating_point():
            return None
        if (self.sample == -math.inf).any():
            return -math.inf
        least = float(np.nanmin(self.sample, initial=0))
        _, fill = tolerances.sizes_and_fill(torch.from_numpy(self.sample))
        return least if least == -fill and least < self.sample.max() else None

    @functools.cached_property
    def keeps_zeros(self) -> bool:
        return bool((self.sample == 0).mean() >= _STRUCTURAL_ZEROS)

    @functools.cached_property
    def values(self) -> np.ndarray:
        """The sample without the elements that a variation leaves as they are."""
        is_kept = ~np.isfinite(self.sample) | (self.sample == self.fill)
        values: np.ndarray = self.sample[~(is_kept | ((self.sample == 0) & self.keeps_zeros))]
        return values

    @functools.cached_property
    def rms(self) -> float:
        return float(np.sqrt(np.square(self.values).mean()))

    @functools.cached_property
    def two_values(self) -> tuple[float, float] | None:
        """The two values of a mask, or None if this is not one."""
        if self.tensor.dtype == torch.bool:
            return 0, 1
        least, most = float(self.sample.min()), float(self.sample.max())
        has_two = least < most and bool(((self.sample == least) | (self.sample == most)).all())
        return (least, most) if has_two and len(self.sample) >= _FEWEST_FOR_A_MASK else None

    @functools.cached_property
    def repeats_itself(self) -> bool:
        """Whether it is symmetric, or has each value twice in a row, as RoPE's tables do.

        A kernel may read only one of the two, so a variation must keep them equal.
        """
        tensor = self.tensor
        if tensor.ndim > 1 and tensor.shape[-1] > 1 and same_bits(tensor, tensor.mT):
            return True
        if not tensor.ndim or tensor.shape[-1] % 2:
            return False
        return same_bits(*tensor.chunk(2, -1)) or same_bits(tensor[..., ::2], tensor[..., 1::2])

    @functools.cached_property
    def may_be_indices(self) -> bool:
        """Whether it holds whole numbers from 0 up, in a dtype that could hold others."""
        return bool(self.tensor.itemsize > 1 and (self.values == abs(self.values.round())).all())
