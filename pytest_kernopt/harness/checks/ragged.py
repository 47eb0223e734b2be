"""The `ragged` check: the same problem, with each size in turn odd and a little smaller."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch

from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core.errors import SetupError, describe_error
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.check import Check, Violation, is_refusal
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.spec import CaseSpec
from pytest_kernopt.harness.tensors.bits import is_inexact


class Ragged(Check):
    name = "ragged"
    order = 180
    default = False
    remedy = "round the grid up, and mask the last tile"
    runs_on_derived_shapes = False
    runs_backward = False

    def make_calls(self, checker: Checker) -> None:
        checker.last, tried = None, 0
        for words, load in _smaller_problems(checker):
            try:
                with memory.shortage_as_too_large(f"a call with {words}"):
                    checker.on_another_shape(load()).run()
                tried += 1
            except SetupError:
                continue  # The problem has no such shape.
            except Violation as violation:
                raise self.explained(violation, f"it fails with {words}") from None
            except Exception as error:
                if not is_refusal(error):
                    self.fail(f"it fails with {words}: {describe_error(error)}")
                checker.remarks.not_checked(self.name, f"the candidate refuses {words}")
        if not tried:
            checker.remarks.not_checked(self.name, "no smaller size could be tried")


def _smaller_problems(checker: Checker) -> Iterator[tuple[str, Callable[[], CaseSpec]]]:
    """Yield a phrase for each smaller problem, and a function that loads it."""
    spec, arguments = checker.runner.spec, checker.first.arguments
    tensors = arguments.tensors.values()
    if spec.reshape is not None:
        for name, size in spec.shape.items():
            if type(size) is int and size > 2 and name != "seed":
                shape = {**spec.shape, name: _ragged(size)}
                yield f"{name}={_ragged(size)}", functools.partial(spec.reshape, shape)
    # An index could point into what is cut off.
    elif all(is_plain(tensor) and is_inexact(tensor) for tensor in tensors):
        for size in sorted({size for tensor in tensors for size in tensor.shape if size > 2}):
            inputs = _cropped(arguments, size).inputs
            smaller = dataclasses.replace(spec, make_inputs=lambda _: inputs)  # noqa: B023
            yield f"a size of {_ragged(size)} in place of {size}", lambda: smaller  # noqa: B023


def _cropped(arguments: Arguments, size: int) -> Arguments:
    """Shorten all axes of this size. With no names for them, they are taken to be the same."""

    def crop(tensor: torch.Tensor) -> torch.Tensor:
        index = tuple(slice(_ragged(size) if length == size else length) for length in tensor.shape)
        part = tensor.detach()[index].clone(memory_format=torch.contiguous_format)
        return part.requires_grad_(tensor.requires_grad)

    return arguments.copy({name: crop(tensor) for name, tensor in arguments.tensors.items()})


def _ragged(size: int) -> int:
    """Return the largest odd number below a size."""
    return size - 1 - size % 2
