"""The `tolerance` check: what an output's scale and the reference's own error allow.

It holds each element to a derived tolerance, and then judges the error as a whole.
"""

import contextlib
import inspect
import math

import torch

from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.torch.modules import modules_of
from pytest_kernopt.core.errors import TooLarge
from pytest_kernopt.core.settings import Tolerance, is_gradient
from pytest_kernopt.harness.check import Check, Violation
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.comparer import Comparer, OutputTolerances
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.tensors import accuracy, tolerances
from pytest_kernopt.harness.tensors.bits import chunks, is_inexact, subset, widen
from pytest_kernopt.harness.tensors.compare import agree, title_of
from pytest_kernopt.harness.tensors.pairing import Pair
from pytest_kernopt.harness.whole_errors import WholeErrors

_TEN_BITS = (
    "TF32 or float16, which keep 10 bits. Give tl.dot input_precision='ieee', leave torch's "
    "allow_tf32 off, and accumulate in float32; or declare a tolerance that allows it"
)
_SEVEN_BITS = "bfloat16, or a long sum in float16. Compute and accumulate in float32"
_HALF_SUM = "a sum kept in half precision, or a small missing term. Accumulate in float32"
# Each dtype has bands of the median error, as a share of the median value, with their causes.
_ERROR_BANDS: dict[torch.dtype, tuple[tuple[float, float, str], ...]] = {
    torch.float64: ((5e-9, 5e-6, "float32. Look for a float literal or variable"),),
    torch.float32: ((3e-5, 1.2e-3, _TEN_BITS), (1.2e-3, 1e-2, _SEVEN_BITS)),
    torch.float16: ((8e-4, 1e-2, _HALF_SUM),),
    torch.bfloat16: ((6e-3, 6e-2, _HALF_SUM),),
}
# Rounding leaves no element much further off than the others; a wrong index does.
_WORST_TO_TYPICAL = 100
_FEWEST_TO_TELL = 16
_NEAR = 0.1
_TIMES_RMS = 2
_QUICK_REFERENCE_S, _SMALL_INPUTS_BYTES = 0.02, 1 << 28
_BIAS = "look for a wrong scale or constant, and for a cast that does not round to nearest"
_TOO_LARGE = "look for a wrong constant, a missing term, or a sum that is kept in half precision"
_OR_DECLARE = "; if the error is meant, declare a tolerance"
_FROM_JUMPS = "from how far the reference's jumps when its inputs move by a rounding"
_AT_SCALE = "the dtype's default at this output's scale"


class DerivedTolerance(Check):
    name = "tolerance"
    order = 120

    def prepare_checker(self, checker: Checker) -> None:
        self._remarks, self._first = checker.remarks, checker.first
        self._whole = WholeErrors(checker.reference_results, checker.remarks)
        declared = checker.comparer.tolerances.declared
        checker.comparer.tolerances = _DerivedTolerances(self._whole, declared)

    def after_comparison(self, comparer: Comparer, inputs: InputSet, pairs: list[Pair]) -> None:
        if inputs.is_made_up:
            return
        for pair in filter(accuracy.suits, pairs):
            is_own = comparer.is_for_own_check(pair.name)
            if is_own and comparer.uses_compare:
                continue
            is_declared = is_own or not comparer.tolerances.is_derived(pair.name)
            if is_declared and inputs is not self._first:
                continue  # One warning is enough.
            self._whole.measure(inputs, pair)
            if is_own and self._whole.is_another_answer(inputs, pair):
                continue
            if finding := self._whole.finding(inputs, pair):
                self._report(inputs, pair, finding, is_declared)
            self._whole.tell_of_jumps(inputs, pair)

    def make_calls(self, checker: Checker) -> None:
        """Put both sides' errors on record, if a run in float64 is cheap and leaves no trace."""
        reference = checker.reference
        function = (reference.spec.forward or reference.spec).reference
        is_small = checker.first.arguments.nbytes <= _SMALL_INPUTS_BYTES
        is_cheap = is_small and reference.quickest_s < _QUICK_REFERENCE_S
        # An object may keep what it computes, and Triton would compile its kernels anew.
        is_function = inspect.isfunction(function) or inspect.isbuiltin(function)
        is_plain = is_function and not reference.launches_triton and not modules_of(function)
        if checker.compares_values and is_cheap and is_plain:
            with contextlib.suppress(TooLarge), memory.shortage_as_too_large("float64"):
                self._whole.complete_record()

    def _report(self, inputs: InputSet, pair: Pair, finding: str, is_declared: bool) -> None:
        errors = self._whole.lines(inputs, pair)
        if not is_declared and self._whole.has_exact(inputs, pair):
            what = f"each element of {title_of(pair)} is within tolerance, but {finding}"
            remedy = _BIAS if "biased" in finding or "truncates" in finding else _TOO_LARGE
            violation = Violation(self.name, "\n".join([what, *errors]), f"{remedy}{_OR_DECLARE}")
            violation.is_mismatch = True
            raise violation
        if inputs is self._first and not self._whole.results.is_random(inputs):
            why = "the declared tolerance" if is_declared else "the tolerance of each element"
            line = f"WEAK CHECK: {pair.name} meets {why}, but {finding}"
            self._remarks.warn(";".join([line, *(text[1:] for text in errors)]))


class _DerivedTolerances(OutputTolerances):
    """Tolerances at each output's scale.

    After a mismatch, the reference's result in float64 widens the tolerance or explains it.
    """

    def __init__(self, whole: WholeErrors, declared: Tolerance) -> None:
        super().__init__(whole.results, declared)
        self._whole = whole

    def is_derived(self, name: str) -> bool:
        return not self.declared.of(name).given

    def details(self, inputs: InputSet, pair: Pair) -> list[str]:
        lines = super().details(inputs, pair)
        if is_inexact(pair.expected):
            lines += self._whole.lines(inputs, pair) if lines else []
            lines += _hints(pair, self._reference_results.exact(inputs, pair))
        return lines

    def _describe_mismatch(self, inputs: InputSet, pair: Pair) -> list[str]:
        if not is_inexact(pair.expected):
            return super()._describe_mismatch(inputs, pair)
        exact = self._reference_results.exact(inputs, pair)
        if self.is_derived(pair.name):
            derived = _derived(pair, exact, self.of(inputs, pair))
            tolerance, _ = self._chosen[inputs][pair.name] = derived
            targets = (pair.expected,) if exact is None else (pair.expected, exact)
            if any(agree(pair.actual, target, tolerance) for target in targets):
                return []
            if jump := self._whole.jump(inputs, pair):
                tolerance = Tolerance(max(tolerance.atol or 0, jump), tolerance.rtol)
                self._chosen[inputs][pair.name] = tolerance, f"{tolerance:.3g}, {_FROM_JUMPS}"
                if agree(pair.actual, pair.expected, tolerance):
                    return []
        lines = super()._describe_mismatch(inputs, pair)
        return [*lines, *self._whole.lines(inputs, pair), *_hints(pair, exact)]

    def _choose(self, inputs: InputSet, pair: Pair) -> tuple[Tolerance, str]:
        if not self.is_derived(pair.name) or not is_inexact(pair.expected):
            return super()._choose(inputs, pair)
        scaled = tolerances.at_scale(pair.expected, pair.precision)
        return scaled, f"{scaled:.3g}, {_AT_SCALE}"


def _derived(pair: Pair, exact: torch.Tensor | None, scaled: Tolerance) -> tuple[Tolerance, str]:
    """Return the tolerance that allows for the reference's own error, and its description."""
    default = tolerances.default(pair.precision)
    if is_gradient(pair.name):  # An element that is small by cancellation errs as the others do.
        at_rms = _TIMES_RMS * (default.atol or 0) * tolerances.scale_of(pair.expected)
        scaled = Tolerance(max(scaled.atol or 0, at_rms), scaled.rtol)
    if exact is not None:
        if tolerance := tolerances.widened_for(pair, scaled, exact):
            return tolerance, f"{tolerance:.3g}, from the reference's own error against float64"
        if not tolerances.is_rounding_noise(pair.expected, exact):
            return scaled, f"{scaled:.3g}, {_AT_SCALE}"
        # Such a gradient, as of a bias before a norm, is a long sum that cancels.
        if is_gradient(pair.name) and tolerances.is_zero_but_for_rounding(pair.expected, exact):
            noise = tolerances.atol_for(pair.expected, exact, tolerances.TIMES_REFERENCE_ERROR, 0)
            if noise > (default.atol or 0):
                tolerance = Tolerance(noise, default.rtol)
                return tolerance, f"{tolerance:.3g}, as the reference's is only rounding error"
    tolerance = Tolerance(max(default.atol or 0, scaled.atol or 0), default.rtol)
    return tolerance, f"{tolerance:.3g}, the dtype's default, as float64 told nothing"


def _hints(pair: Pair, exact: torch.Tensor | None) -> list[str]:
    """Return hints for a pair that does not agree. `exact` is the reference's float64 result."""
    if exact is not None:
        ours, theirs = _largest_error(pair.actual, exact), _largest_error(pair.expected, exact)
        # Both are far off where float64 draws other random numbers.
        if ours < theirs and ours <= _NEAR * tolerances.rms(tolerances.finite_subset(exact)):
            return [
                f"  the candidate is closer to float64 than the reference is: its largest error is "
                f"{ours:.3g}, and the reference's is {theirs:.3g}. It is the tolerance, or the "
                "reference, that needs changing. With none declared, the tolerance "
                "allows for the reference's own error"
            ]
    cause = _lower_precision(pair)
    return [f"  the error looks like {cause}"] if cause else []


def _largest_error(values: torch.Tensor, exact: torch.Tensor) -> float:
    largest = 0.0
    for got, want in chunks(values, exact):
        got, want = widen(got), widen(want)
        alike = (got == want) | (got.isnan() & want.isnan())
        errors = (got - want).abs().nan_to_num(math.inf, math.inf).where(~alike, 0.0)
        largest = max(largest, float(errors.max()))
    return largest


def _lower_precision(pair: Pair) -> str | None:
    """Return the lower precision that would explain the error, if there is one."""
    got, want = subset(pair.actual), subset(pair.expected)
    usable = want.isfinite() & (want != 0)
    if usable.count_nonzero() < _FEWEST_TO_TELL:
        return None
    share = float(((got - want)[usable] / want[usable]).abs().median())
    worst = _largest_error(pair.actual, pair.expected)
    if not worst <= _WORST_TO_TYPICAL * share * tolerances.rms(want[usable]):
        return None
    bands = _ERROR_BANDS.get(pair.precision, ())
    return next((cause for least, most, cause in bands if least <= share < most), None)
