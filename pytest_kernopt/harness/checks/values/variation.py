"""What a variation is, and what is known of the inputs that it changes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import PACKED_FP4, same_bits, subset, without_repeats

# From this share on, zeros are part of a tensor's structure, as in a triangular matrix.
_STRUCTURAL_ZEROS = 0.1
# A smaller tensor can hold only two values by chance.
_FEWEST_FOR_A_MASK = 8


class OutOfDomain(Exception):
    """The reference gives no result that a candidate could be held to."""


@dataclass(eq=False)
class Input:
    """One of the generator's tensors. `number` counts the tensors from 1, whatever their names."""

    name: str
    number: int
    tensor: torch.Tensor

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


Change = Callable[[torch.Tensor, Input], object]


@dataclass(frozen=True)
class Variation:
    """A change to some of the inputs, which `change` makes in place."""

    kind: str
    cause: str
    change: Change
    inputs: Sequence[Input]
    # If set, it changes one input where others could be changed too, so its words name that one.
    is_single: bool = False

    @property
    def words(self) -> str:
        return f"{self.kind} in {self.inputs[0].name}" if self.is_single else self.kind

    @property
    def key(self) -> str:
        """Its name in records, which stays the same when a candidate renames its parameters."""
        return f"{self.kind} in tensor {self.inputs[0].number}" if self.is_single else self.kind

    def make(self, original: Arguments) -> Arguments:
        """Return a changed copy of the generator's arguments."""
        arguments = original.copy()
        for given in self.inputs:
            tensor = without_repeats(arguments.tensors[given.name].detach())
            # torch cannot compute in fp8.
            values = (
                tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
            )
            try:
                self.change(values, given)
            except RuntimeError as error:  # A view whose elements overlap cannot be written to.
                if "single memory location" in str(error):
                    raise OutOfDomain from None
                raise
            if values is not tensor:
                limit = torch.finfo(tensor.dtype).max
                tensor.copy_(values.clamp_(-limit, limit))
        return arguments


def inputs_to_vary(checker: Checker) -> list[Input]:
    """Return the real tensors among the inputs, but for the buffers that only take a result."""
    return [
        Input(name, number, without_repeats(tensor.detach()))
        for number, (name, tensor) in enumerate(checker.first.arguments.tensors.items(), 1)
        if is_plain(tensor) and tensor.numel() and name not in checker.buffers
        if not tensor.is_complex() and tensor.dtype not in (PACKED_FP4, torch.float8_e8m0fnu)
    ]
