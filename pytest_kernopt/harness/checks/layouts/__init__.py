"""The checks that give a candidate the same input values, laid out in memory in other ways."""

from collections.abc import Iterator
from typing import ClassVar

import torch

from pytest_kernopt.backends.torch import memory
from pytest_kernopt.core.errors import SetupError, describe_error
from pytest_kernopt.harness.check import Check, Violation, is_refusal
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.tensors import poison
from pytest_kernopt.harness.tensors.bits import is_inexact, writable


class LayoutCheck(Check):
    """A check that lays out one tensor at a time in other ways.

    The values stay the same, so the reference's result still holds.
    """

    default = False
    runs_on_derived_shapes = False
    needs_strides: ClassVar[bool] = True

    def layouts(self, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield tensors of this one's shape in other layouts, each with a phrase that says how."""
        raise NotImplementedError

    def make_calls(self, checker: Checker) -> None:
        if self.needs_strides and checker.runner.spec.build is not None:
            checker.remarks.not_checked(self.name, "solve is given no strides")
            return
        checker.last = None
        for name, tensor in checker.first.arguments.tensors.items():
            if memory.is_plain(tensor) and tensor.numel():
                with checker.optional(self, f"a {self.name} {name}"):
                    for words, variant in self.layouts(tensor):
                        self._try_layout(checker, name, words, variant)

    def _try_layout(self, checker: Checker, name: str, words: str, variant: torch.Tensor) -> None:
        first = checker.first
        original = first.arguments.tensors[name]
        writable(variant).copy_(writable(original.contiguous()))
        arguments = first.arguments.copy({name: variant.requires_grad_(original.requires_grad)})
        why = f"it fails when {name} {words}, with strides {list(variant.stride())}"
        try:
            with memory.shortage_as_too_large(f"a call where {name} {words}"):
                call = checker.runner.call(arguments, poison.NAN, checker.buffers)
                if checker.compares_values:
                    checker.verify(first, call.returned, arguments, is_extra=True)
        except Violation as violation:
            raise self.explained(violation, why) from None
        except SetupError:
            raise
        except Exception as error:
            if not is_refusal(error):
                self.fail(f"{why}: {describe_error(error)}")
            checker.remarks.not_checked(self.name, f"the candidate refuses such a {name}")


def poisoned(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Return a tensor of this shape that holds NaN, or zeros if it could hold indices."""
    tensor = torch.empty(shape, dtype=like.dtype, device=like.device)
    poison.fill(tensor, poison.NAN if is_inexact(like) else poison.ZERO)
    return tensor
