"""The verdict on one output for other values, where the generator's tolerance no longer fits.

Other values can make rounding count for far more. So a candidate is allowed what the reference's
own error explains, and what moving the inputs by a rounding does to the reference's result.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from pytest_kernopt.core.settings import Tolerance, is_gradient
from pytest_kernopt.harness.checks.values.variation import OutOfDomain
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.reference_results import ReferenceResults
from pytest_kernopt.harness.tensors import accuracy, tolerances
from pytest_kernopt.harness.tensors.bits import subset
from pytest_kernopt.harness.tensors.compare import (
    EXACT,
    agree,
    count_non_finite,
    count_wrong,
    describe,
    title_of,
)
from pytest_kernopt.harness.tensors.pairing import Pair
from pytest_kernopt.harness.whole_errors import accuracy_of

# Fast float32 math errs by several roundings, and so stands for this much jitter.
_FAST_MATH, _FAST_MATH_IN_FLOAT64 = 1e-6, 1e-14
# It also has an absolute error, which stays when the output shrinks, as in 1 - exp(-x).
_NOISE_TIMES_FAST_MATH = 10
_TIMES_JITTER, _TIMES_USUAL = 6, 4
# One draw can move a small output little by chance, or leave a tie as it was.
_DRAWS, _WIDER_DRAWS, _DRAWS_FOR_INTEGERS = 3, 8, 6
_WIDER, _SHARE_NOT_CLIPPED = 4, 0.97
# NaN or infinity is wrong even where the reference is this far from float64.
_STABLE_ENOUGH_FOR_NAN = 0.5
# An output within this factor of overflowing may overflow in a right kernel.
_HEADROOM = 4
# Other values can make the terms of a sound algorithm cancel, where the reference has none.
_TIMES_L2_LIMIT = 2.5
_LENIENT_TIMES, _VANISHED = 4, 1e-3
_OF_A_GRADIENT, _OF_A_HALF_GRADIENT = 0.01, 0.25


@dataclass(frozen=True)
class Usual:
    """What an output is like on the generator's inputs."""

    rms: float
    # This is the median of its magnitudes.
    median: float
    # This is the candidate's relative distance from the reference, if a declaration allowed it.
    error: float
    has_nan: bool
    has_infinity: bool


def median_size(tensor: torch.Tensor) -> float:
    return float(subset(tensor).abs().nan_to_num().median()) if tensor.numel() else 0.0


def is_saturated(pair: Pair, usual: Usual) -> bool:
    """Return whether large inputs leave an output that is mostly nothing.

    A saturated softmax has such a gradient. What a kernel gives there is the rounding of large
    terms that cancel, which no jitter shows.
    """
    return median_size(pair.expected) < _VANISHED * usual.median


def jitter_size(inputs: InputSet, *dtypes: torch.dtype, least: float = _FAST_MATH) -> float:
    """Return the size of a rounding to the coarsest half precision, which a kernel may use too."""
    dtypes = (*dtypes, *(tensor.dtype for tensor in inputs.arguments.tensors.values()))
    halves = (dtype for dtype in dtypes if dtype in (torch.float16, torch.bfloat16))
    return max([least, *map(accuracy.rounding_size, halves)])


def _jittered(
    results: ReferenceResults, inputs: InputSet, pair: Pair, size: float, draws: int
) -> Iterator[torch.Tensor]:
    """Yield the reference's output for moved inputs, or raise OutOfDomain if it has none."""
    jitter = results.jitter(size)
    for _ in range(draws):
        moved = results.part_of(results.jittered(inputs, jitter), inputs, pair)
        if moved is None or count_non_finite(pair._replace(actual=moved)):
            raise OutOfDomain
        yield moved


def fault_in_integers(
    results: ReferenceResults, inputs: InputSet, pair: Pair, tolerance: Tolerance
) -> str | None:
    """Describe the wrong elements, unless ties and thresholds tip about as many."""
    if not (wrong := count_wrong(pair.actual, pair.expected, tolerance)):
        return None
    exact = results.part_of(results.in_float64(inputs), inputs, pair)
    draws = _jittered(results, inputs, pair, jitter_size(inputs), _DRAWS_FOR_INTEGERS)
    for moved in itertools.chain([] if exact is None else [exact], draws):
        tipped = count_wrong(moved.to(pair.expected.dtype), pair.expected, EXACT)
        if tipped and wrong <= _TIMES_USUAL * (tipped + 1):
            return None
    return describe(pair, tolerance)


class FloatOutput:
    """An output of floats. Its tolerance grows as the reference is run in further ways."""

    def __init__(
        self, results: ReferenceResults, inputs: InputSet, pair: Pair, usual: Usual
    ) -> None:
        self._results, self._inputs, self._pair, self._usual = results, inputs, pair, usual
        is_float64 = pair.precision in (torch.float64, torch.complex128)
        fast_math = _FAST_MATH_IN_FLOAT64 if is_float64 else _FAST_MATH
        self._jitter = jitter_size(inputs, pair.precision, least=max(fast_math, usual.error))
        rms, allowed = tolerances.scale_of(pair.expected), _TIMES_USUAL * usual.error
        self._noise = max(_NOISE_TIMES_FAST_MATH * fast_math * usual.rms, allowed * rms)
        scaled = tolerances.at_scale(pair.expected, pair.precision)
        at_rms = (tolerances.default(pair.precision).atol or 0) * rms
        self._atol = max(scaled.atol or 0, at_rms, self._noise)
        self._rtol = max(scaled.rtol or 0, allowed)
        self._measure = accuracy_of(results, inputs, pair) if accuracy.suits(pair) else None
        self._sample = self._measure.sample(pair.actual) if self._measure else np.empty(0)
        self._jittered_samples: list[np.ndarray] = []

    def fault(self, is_enlarged: bool, is_lenient: bool) -> str | None:
        """Describe what is wrong, or return None. Raise OutOfDomain if that cannot be told.

        If it `is_lenient`, only an element that is far off counts, and not the error as a whole.
        """
        if is_lenient:
            self._atol, self._rtol = _LENIENT_TIMES * self._atol, _LENIENT_TIMES * self._rtol
            self._measure = None
        pair, measure = self._pair, self._measure
        is_within = agree(pair.actual, pair.expected, Tolerance(self._atol, self._rtol))
        if is_within and (measure is None or measure.is_plainly_right(self._sample)):
            return None
        is_finite = is_within or not count_non_finite(pair)
        if is_finite and is_gradient(pair.name) and self._is_near_as_a_whole():
            return None
        if is_finite and is_enlarged and is_saturated(pair, self._usual):
            raise OutOfDomain
        if (exact := self._results.exact(self._inputs, pair)) is not None:
            self._require_stable(exact, is_finite)
            self._allow(pair.expected, exact, tolerances.TIMES_REFERENCE_ERROR)
            if measure:
                measure.use_exact(exact)
        if self._fault_so_far() is None:
            return None
        centre = pair.expected if exact is None else exact
        for moved in self._draws(self._jitter, _DRAWS if is_finite else 1):
            self._allow(centre, moved, _TIMES_JITTER)
            if measure:
                self._jittered_samples.append(measure.sample(moved))
            if self._fault_so_far() is None:
                return None
        # A wider jitter allows no more of a smooth function, and tips any tie that a kernel can.
        for moved in self._draws(_WIDER * self._jitter, _WIDER_DRAWS if is_finite else 0):
            self._allow(centre, moved, _TIMES_JITTER / _WIDER)
            if agree(pair.actual, pair.expected, Tolerance(self._atol, self._rtol)):
                break
        if (fault := self._fault_so_far()) is None:
            return None
        errors = measure.errors(self._sample) if measure else None
        return f"{fault}\n{accuracy.describe_errors(errors)}" if errors else fault

    def _is_near_as_a_whole(self) -> bool:
        """Return whether a gradient is off by no more than cancelling terms explain.

        Fused attention subtracts a sum over its rounded output, which no jitter of inputs shows.
        """
        _, actual, expected, precision = self._pair
        share = _OF_A_HALF_GRADIENT if precision.itemsize <= 2 else _OF_A_GRADIENT
        return tolerances.distance(actual, expected) <= share

    def _allow(self, one: torch.Tensor, other: torch.Tensor, times: float) -> None:
        self._atol = max(self._atol, tolerances.atol_for(one, other, times, self._rtol))

    def _draws(self, size: float, count: int) -> Iterator[torch.Tensor]:
        return _jittered(self._results, self._inputs, self._pair, size, count)

    def _fault_so_far(self) -> str | None:
        pair, measure, tolerance = self._pair, self._measure, Tolerance(self._atol, self._rtol)
        if not agree(pair.actual, pair.expected, tolerance):
            return describe(pair, tolerance, f"{tolerance:.3g}")
        if measure is None or measure.exact is None:  # The bias could be the reference's.
            return None
        # A few tipped ties would outweigh all the other errors, and each has passed by now.
        errors = self._sample - measure.exact
        most = np.quantile(abs(errors), _SHARE_NOT_CLIPPED) if len(errors) else 0.0
        sample = measure.exact + errors.clip(-most, most)
        finding = measure.finding(sample, self._jittered_samples, self._noise, _TIMES_L2_LIMIT)
        return finding and f"each element of {title_of(pair)} is within tolerance, but {finding}"

    def _require_stable(self, exact: torch.Tensor, is_finite: bool) -> None:
        """Raise OutOfDomain if the reference is far from float64, or about to overflow."""
        dtype, expected = self._pair.precision, subset(self._pair.expected)
        share = tolerances.stable_within(dtype) if is_finite else _STABLE_ENOUGH_FOR_NAN
        apart = (expected - subset(exact)).where(expected.isfinite(), 0.0)
        # An underflow to the dtype's smallest steps is no instability.
        scale = max(tolerances.scale_of(exact), torch.finfo(dtype).smallest_normal)
        if not tolerances.rms(apart) <= share * scale:
            raise OutOfDomain
        sizes, _ = tolerances.sizes_and_fill(expected)
        is_near_overflow = dtype.itemsize > 1 and (sizes > torch.finfo(dtype).max / _HEADROOM).any()
        if is_near_overflow and not is_finite:
            raise OutOfDomain
