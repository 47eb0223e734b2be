"""The `ragged` check: the same problem, with each size in turn odd and a little smaller."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import torch

from pytest_kernopt.backends.torch import memory
from pytest_kernopt.core.errors import SetupError, describe_error
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.candidate import CandidateRunner
from pytest_kernopt.harness.check import Violation, is_refusal
from pytest_kernopt.harness.checker import Trials
from pytest_kernopt.harness.reference import CheckOptions, ReferenceRunner, Remarks
from pytest_kernopt.harness.sequence import Examination
from pytest_kernopt.harness.spec import CaseSpec
from pytest_kernopt.harness.tensors.bits import is_inexact, is_plain

__tracebackhide__ = True


def check(
    examination: Examination,
    terms: CheckOptions,
    watch_interpreter: Callable[[], contextlib.AbstractContextManager[object]],
) -> None:
    runtime, remarks = examination.trials.reference.runtime, examination.trials.remarks
    terms = dataclasses.replace(terms, checks=terms.checks.switched(off="state timed decoys"))
    tried = 0
    for words, load in _smaller_problems(examination):
        try:
            reference = ReferenceRunner(load(), runtime, on_benchmark_shape=False)
            caller = CandidateRunner(reference, terms.checks, watch_interpreter)
            trials = Trials(reference, caller, terms, Remarks())
            if trials.judges_values:
                reference.answer(reference.first.arguments)
            with memory.shortage_as_too_large(f"a call with {words}"):
                Examination(trials).run()
            tried += 1
        except SetupError:
            continue  # The problem has no such shape.
        except Violation as violation:
            fix = "round the grid up, and mask the last tile"
            raise violation.explained_by("ragged", f"it fails with {words}", fix) from None
        except Exception as error:
            if not is_refusal(error):
                raise Violation(
                    "ragged", f"it fails with {words}: {describe_error(error)}"
                ) from None
            remarks.not_checked("ragged", f"the candidate refuses {words}")
    if not tried:
        remarks.not_checked("ragged", "no smaller size could be tried")


def _smaller_problems(examination: Examination) -> Iterator[tuple[str, Callable[[], CaseSpec]]]:
    spec, arguments = examination.trials.reference.spec, examination.first.arguments
    if (reshape := spec.reshape) is not None:
        for name, size in spec.shape.items():
            if type(size) is int and size > 2 and name != "seed":
                shape = {**spec.shape, name: _ragged(size)}
                yield f"{name}={_ragged(size)}", lambda: reshape(shape)  # noqa: B023
    # An index could point into what is cut off.
    elif all(is_plain(each) and is_inexact(each) for each in arguments.tensors.values()):
        for size in sorted({n for each in arguments.tensors.values() for n in each.shape if n > 2}):
            inputs = _cropped(arguments, size).inputs
            smaller = dataclasses.replace(spec, make_inputs=lambda _: inputs)  # noqa: B023
            yield f"a size of {_ragged(size)} in place of {size}", lambda: smaller  # noqa: B023


def _cropped(arguments: Arguments, size: int) -> Arguments:
    """With no names for the dimensions, all axes of one size are taken to be the same."""

    def crop(tensor: torch.Tensor) -> torch.Tensor:
        part = tensor.detach()[tuple(slice(_ragged(n) if n == size else n) for n in tensor.shape)]
        return part.clone(memory_format=torch.contiguous_format).requires_grad_(
            tensor.requires_grad
        )

    return arguments.copy({name: crop(each) for name, each in arguments.tensors.items()})


def _ragged(size: int) -> int:
    return size - 1 - size % 2
