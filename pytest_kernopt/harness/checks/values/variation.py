"""What a variation is, and what is known of the inputs that it changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.tensors.bits import PACKED_FP4, without_repeats
from pytest_kernopt.harness.tensors.structure import Structure

_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class OutOfDomain(Exception):
    """The reference gives no result that a candidate could be held to."""


class Input(Structure):
    """One of the generator's tensors. `number` counts the tensors from 1, whatever their names."""

    def __init__(self, name: str, number: int, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self.name = name
        self.number = number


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
    # If set, it makes values larger, which can saturate the reference.
    enlarges: bool = False
    is_backward: bool = False

    @property
    def words(self) -> str:
        return self._described(self.inputs[0].name)

    @property
    def key(self) -> str:
        """Its name in records, which stays the same when a candidate renames its parameters."""
        return self._described(f"tensor {self.inputs[0].number}")

    def _described(self, single: str) -> str:
        words = f"{self.kind} in {single}" if self.is_single else self.kind
        return f"{words}, in the backward pass" if self.is_backward else words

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
    """Return the real tensors among the inputs, but for the buffers that only take a result.

    A backward pass is linear in its incoming gradients, so those are left out too.
    """
    return [
        Input(name, number, without_repeats(tensor.detach()))
        for number, (name, tensor) in enumerate(checker.first.arguments.tensors.items(), 1)
        if is_plain(tensor) and tensor.numel() and name not in checker.buffers
        if name not in checker.first.arguments.incoming
        if tensor.is_floating_point() or tensor.dtype in _INTEGERS
        if tensor.dtype not in (PACKED_FP4, torch.float8_e8m0fnu)
    ]
