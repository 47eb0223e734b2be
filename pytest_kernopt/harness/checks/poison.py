"""The `poison` check: elements that are never written, and memory that is read uncleared."""

import contextlib
from collections.abc import Iterator

import torch

from pytest_kernopt.backends.torch.hooks import OPERATORS
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.benchmark import TimedCalls
from pytest_kernopt.harness.candidate import CandidateRunner, CheckedCall
from pytest_kernopt.harness.check import Check, Violation
from pytest_kernopt.harness.checker import Checker, Mismatch
from pytest_kernopt.harness.tensors import poison
from pytest_kernopt.harness.tensors.pairing import pair_up

_CLEAR_IT = (
    "clear the buffer, the workspace or the shared memory before it is read or added to. "
    "Declare in_place for a buffer whose contents are an input"
)
# Each side of a comparison is repeated, so that a race is not taken for something else.
_REPEATS = 2


class Poison(Check):
    name = "poison"
    order = 70
    remedy = (
        "store to every element: look at the grid and the masks. Declare dont_care for a region "
        "that may stay unwritten"
    )
    relies_on = (OPERATORS,)
    needs_second_call = True
    _has_put_nan_in_buffers = False

    @contextlib.contextmanager
    def around_call(self, runner: CandidateRunner, call: CheckedCall) -> Iterator[None]:
        if call.fill is not None:
            call.new_memory_fill = call.fill
            for name in call.buffers:
                poison.fill(call.arguments.tensors[name], call.fill)
                self._has_put_nan_in_buffers |= call.fill == poison.NAN
            if call.device.kind == "cuda":
                runner.runtime.helpers.fill_shared_memory(call.fill)
        yield

    def make_calls(self, checker: Checker) -> None:
        if (access := checker.runtime.access).is_beside_others():
            # Another process's turn on the GPU wipes shared memory between the fill and the call.
            with access.timing():
                checker.later_call(self, checker.first, poison.NAN, "a call alone on the GPU")
        # The buffers become known only in the first call, which is the one that uses NaN.
        if checker.buffers and not self._has_put_nan_in_buffers:
            checker.later_call(self, checker.first, poison.NAN, "its third call")

    def explain_mismatch(self, checker: Checker, mismatch: Mismatch) -> Violation | None:
        if mismatch.is_stale or mismatch.passes_when_repeated:
            return None
        left = _count_poison(checker, mismatch)
        passes_on_zeros = all(mismatch.passes(poison.ZERO) for _ in range(_REPEATS))
        if passes_on_zeros and not mismatch.passes(mismatch.fill):
            why = "it is right only where the memory that it has not written holds zeros"
            return self.explained(mismatch.violation, why, f"{_CLEAR_IT}; or {self.remedy}")
        # Poison does not come and go with what the memory held, unless nothing overwrites it.
        unwritten = left.keys() - _count_poison(checker, mismatch).keys()
        # The first call had the problem's buffers as they were. If that fails now, it has changed.
        if unwritten and (mismatch.call is None or not checker.buffers or mismatch.passes(None)):
            name = min(unwritten)
            why = f"{left[name]:,} elements of {name} are never written, or come from such memory"
            return self.explained(mismatch.violation, why)
        return None

    def before_timing(self, checker: Checker, calls: TimedCalls) -> None:
        def fill_buffers(arguments: Arguments) -> None:
            for name in checker.buffers:
                poison.fill(arguments.tensors[name], poison.NAN)

        calls.before_verified_call = fill_buffers


def _count_poison(checker: Checker, mismatch: Mismatch) -> dict[str, int]:
    """Return how many elements hold the mismatch's fill, for the last call's outputs with any."""
    assert checker.last is not None
    inputs, fill = mismatch.inputs, mismatch.fill
    result = checker.result(inputs, checker.last.returned, checker.last.arguments)
    pairs = pair_up(result, checker.reference_results.expected(inputs), convert=False).pairs
    counts = {
        pair.name: poison.count(pair.actual, fill) - poison.count(pair.expected, fill)
        for pair in pairs
        if pair.actual.dtype != torch.bool
    }
    return {name: count for name, count in counts.items() if count > 0}
