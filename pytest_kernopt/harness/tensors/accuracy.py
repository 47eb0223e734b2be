"""An output's error as a whole: its L2 norm and its bias, against what rounding explains.

The figures come from some thousands of evenly spaced elements. A fault in only a few elements is
the elementwise tolerance's to find.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from pytest_kernopt.core.records import OutputErrors
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import FOR_THE_HOST, subset, widen
from pytest_kernopt.harness.tensors.pairing import Pair


class _Limits(NamedTuple):
    # The L2 error may be this many times the reference's.
    times_reference: float
    # These are in roundings of the output: the L2 error and the bias, and those of an update.
    error: float
    bias: float
    update_error: float
    update_bias: float
    # An update may also be off by this share of the change.
    of_change: float


# A constant that is rounded to bfloat16 is a bias of up to 2.3 roundings. A float16 kernel may
# multiply in TF32, which truncates, and a long float32 sum spends many of its spare bits.
_LIMITS = {
    torch.float32: _Limits(8, 2000, math.inf, 400, 80, 2e-3),
    torch.float16: _Limits(3, 7, 7, 7, 3.5, 5e-3),
    torch.bfloat16: _Limits(3, 5, 3.5, 5, 3.5, 1e-2),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), _Limits(0, 2, 0.45, 2, 0.45, 0)),
}
# A kernel may round twice where a jitter of the inputs stands for once.
_TIMES_JITTER, _TIMES_JITTER_FOR_BIAS = 2.0, 1.5
_TIMES_REFERENCE_BIAS, _DEVIATIONS = 3, 5
# Fewer distinct values than this give no statistics.
_FEWEST_VALUES = 16
# An output is an update of an input if it lies this near, as a share of its norm.
_UPDATE_WITHIN = 0.25
_INPUTS_TRIED = 6
# Nearer to zero than this share of the usual size, an updated value counts as that large.
_LEAST_SIZE = 0.1
# Finding the few elements that an update changes takes some bytes for each of all of them.
_MOST_TO_SEARCH = 1 << 27
# A rounded constant can pass for truncation in up to 91% of the elements.
_TRUNCATED_SHARE, _FEWEST_TRUNCATED = 0.97, 100
# A float64 result further off than this is of other random numbers, or the reference is unstable.
_FURTHEST_EXACT = 0.25


def suits(pair: Pair) -> bool:
    """Return whether an output's dtype has limits for its error as a whole."""
    return pair.precision in _LIMITS and pair.expected.numel() > 0


def rounding_size(dtype: torch.dtype) -> float:
    """Return the relative L2 error of rounding once, for values of many magnitudes."""
    return 0.21 * torch.finfo(dtype).eps


class Accuracy:
    """The measure of results for one output of the reference, on one set of inputs.

    If the output is a small change to one of `inputs`, it is the change that is measured.
    `written` names those that the reference changes in place.
    """

    def __init__(
        self, pair: Pair, inputs: Mapping[str, torch.Tensor], written: Collection[str] = ()
    ) -> None:
        self._dtype, self._limits = pair.precision, _LIMITS[pair.precision]
        self._picked: torch.Tensor | None = None
        self._usable: np.ndarray | slice = slice(None)
        self.change_from = self._updated_input(pair.expected, inputs)
        start = inputs[self.change_from] if self.change_from else None
        expected = self.sample(pair.expected)
        _, fill = tolerances.sizes_and_fill(pair.expected)
        usable = np.isfinite(expected) & (abs(expected) != fill)
        if start is not None:
            usable &= np.isfinite(self.sample(start))
        self._usable, self._expected = usable, expected[usable]
        self._start = np.zeros_like(self._expected) if start is None else self.sample(start)
        self._change = self._expected - self._start
        self._sizes, self._weights = abs(self._expected), np.ones_like(self._expected)
        if start is not None and self.change_from in written and self._dtype.itemsize == 2:
            # Rounding the sum hides the change, but least so where the values are small.
            least = math.hypot(_rms(self._change), _LEAST_SIZE * _rms(self._expected))
            self._sizes = np.hypot(np.maximum(self._sizes, abs(self._start)), least)
            self._weights = 1 / self._sizes
        self._roundings = self._step(self._sizes) / math.sqrt(12)
        # A cast to fp8 is part of what a reference computes, and coarser than all before it.
        self.exact = self._expected if pair.expected.itemsize == 1 else None

    def sample(self, tensor: torch.Tensor) -> np.ndarray:
        """Return the elements that are measured, of a tensor with the output's shape."""
        tensor = tensor.detach()
        values = subset(tensor) if self._picked is None else widen(tensor.take(self._picked).cpu())
        return values.numpy()[self._usable]

    def use_exact(self, exact: torch.Tensor | None) -> None:
        """Take this as the output in float64, if it is near enough to be the same result."""
        if exact is not None:
            values = self.sample(exact)
            if _rms(values - self._expected) <= _FURTHEST_EXACT * _rms(self._expected):
                self.exact = values

    def errors(self, actual: np.ndarray) -> OutputErrors | None:
        """Return the plain L2 errors of a result's sample, or None if they are not finite."""
        norm, exact = _rms(self._change), self.exact
        if not norm or not np.isfinite(actual).all():
            return None
        rounding = _rms(self._step(abs(self._expected))) / math.sqrt(12) / norm
        difference = _rms(actual - self._expected) / norm
        if exact is None or exact is self._expected:
            return OutputErrors(difference, None, None, rounding, self.change_from)
        ours, theirs = (_rms(side - exact) / norm for side in (actual, self._expected))
        return OutputErrors(difference, ours, theirs, rounding, self.change_from)

    def is_plainly_right(self, actual: np.ndarray) -> bool:
        """Return whether a sample is so near the reference's that float64 could find nothing."""
        apart = actual - self._expected
        if not apart.any() or self._count() < _FEWEST_VALUES:
            return True
        # Up to a third of the limit may be the reference's own error, which adds to this.
        if self._norm(apart) > 2 / 3 * self._least_limit():
            return False
        bias, _ = self._bias(apart)
        is_lopsided = (apart * self._expected < 0).sum() > 2 * (apart * self._expected > 0).sum()
        may_truncate = self._dtype.itemsize == 2 and is_lopsided and (apart != 0).mean() > 0.1
        return abs(bias) <= self._least_bias_limit() and not may_truncate

    def finding(
        self,
        actual: np.ndarray,
        jittered: Sequence[np.ndarray] = (),
        noise: float = 0.0,
        times: float = 1.0,
    ) -> str | None:
        """Return what is wrong with a result's sample as a whole, or None.

        `jittered` has the reference's results for inputs that were moved by a rounding. An error
        as small as `noise`, in the output's units, is allowed in any case. `times` multiplies the
        least limit on the L2 error.
        """
        exact = self._expected if self.exact is None else self.exact
        ours, theirs, count = actual - exact, self._expected - exact, self._count()
        if count < _FEWEST_VALUES:
            return None
        # A move that tips a threshold can be far larger than any error, and explains none of that.
        worst = abs(ours).max()
        moves = (np.nan_to_num(other - exact).clip(-worst, worst) for other in jittered)
        moved = max(map(self._norm, moves), default=0)
        noise = noise * _rms(self._weights)
        limit = max(
            times * self._least_limit(),
            self._limits.times_reference * self._norm(theirs),
            _TIMES_JITTER * moved,
            noise,
        )
        limit *= 1 + 3 / math.sqrt(count)  # The fewer the values, the more their norm varies.
        bias, deviation = self._bias(ours)
        bias_limit = max(
            self._least_bias_limit(),
            max(_TIMES_JITTER_FOR_BIAS * moved, noise) / self._norm(self._change),
        )
        bias_limit += _TIMES_REFERENCE_BIAS * abs(self._bias(theirs)[0]) + _DEVIATIONS * deviation
        what = f"its change to {self.change_from}" if self.change_from else "it"
        is_mostly_bias = abs(bias) * self._norm(self._change) > 0.9 * self._norm(ours)
        is_too_large = self._norm(ours) > limit
        if abs(bias) > bias_limit or (is_too_large and is_mostly_bias):
            way = "small" if bias < 0 else "large"
            return f"{what} is biased, {percent(abs(bias))} too {way} on the whole"
        if is_too_large:
            times = math.ceil(10 * self._norm(ours) / limit) / 10
            return f"{what} has {times:,.1f} times the L2 error that is allowed"
        if noise > self._norm(self._roundings):
            return None
        if self._truncates(actual, exact) and not self._truncates(self._expected, exact):
            return "it truncates, where the reference rounds to nearest"
        return None

    def _updated_input(
        self, expected: torch.Tensor, inputs: Mapping[str, torch.Tensor]
    ) -> str | None:
        """Return the input that the output is a small change to, and pick what has changed."""
        form = expected.shape, expected.dtype, expected.device
        alike = [name for name, one in inputs.items() if (one.shape, one.dtype, one.device) == form]
        if not alike or expected.itemsize == 1:
            return None
        values = np.nan_to_num(self.sample(expected), posinf=0, neginf=0)
        changes = {
            name: values - np.nan_to_num(self.sample(inputs[name]), posinf=0, neginf=0)
            for name in alike[:_INPUTS_TRIED]
        }
        name = min(changes, key=lambda name: _rms(changes[name]))
        if not _rms(changes[name]) < _UPDATE_WITHIN * _rms(values):
            return None
        is_sparse = np.count_nonzero(changes[name]) < len(values) / 2
        if is_sparse and expected.numel() <= _MOST_TO_SEARCH:
            changed = (expected != inputs[name]).flatten().nonzero().flatten()
            if not len(changed):
                return None
            self._picked = changed[:: len(changed) // FOR_THE_HOST | 1].clone()
        return name if self._picked is not None or changes[name].any() else None

    def _step(self, sizes: np.ndarray) -> np.ndarray:
        """Return the distance between the dtype's neighbouring values at these magnitudes."""
        limits = torch.finfo(self._dtype)
        _, exponents = np.frexp(np.maximum(sizes, limits.smallest_normal))
        steps: np.ndarray = np.ldexp(limits.eps / 2, exponents)
        return steps

    def _norm(self, values: np.ndarray) -> float:
        return _rms(values * self._weights)

    def _count(self) -> float:
        """Return how many values the norms rest on. Equal ones have the same error."""
        if not self._norm(self._change):
            return 0.0
        values = self._expected if self.exact is None else self.exact
        _, distinct = np.unique(values, return_index=True)
        shares = (self._roundings * self._weights)[distinct]
        shares = (shares / shares.max()) ** 2
        return float(shares.sum() ** 2 / (shares**2).sum())

    def _least_limit(self) -> float:
        limits, rounding = self._limits, self._norm(self._roundings)
        change = self._norm(self._change)
        # A function that is nearly the identity is no update, and has its usual error.
        if self.change_from is None or change < limits.update_error * rounding:
            return limits.error * rounding
        return max(limits.update_error * rounding, limits.of_change * change)

    def _least_bias_limit(self) -> float:
        limits, rounding = self._limits, self._norm(self._roundings) / self._norm(self._change)
        if self.change_from is None:
            return limits.bias * rounding
        return max(limits.update_bias * rounding, limits.of_change)

    def _bias(self, errors: np.ndarray) -> tuple[float, float]:
        """Return the share by which the errors scale the result, and its standard error."""
        norm = self._norm(self._change)
        target, errors = self._change * self._weights / norm, errors * self._weights / norm
        bias = float((errors * target).mean())
        return bias, _rms((errors - bias * target) * target) / math.sqrt(len(target))

    def _truncates(self, values: np.ndarray, exact: np.ndarray) -> bool:
        """Return whether the values are cut toward zero, also where the nearest lies outward."""
        if self._dtype.itemsize != 2:
            return False
        steps = self._step(abs(exact))
        whole_steps, rest = np.divmod(abs(exact), steps)
        is_cut = abs(values) == whole_steps * steps
        rounds_up = rest > 0.5 * steps
        # A factor just above 1 that is rounded away leaves rests in a narrow range.
        is_spread = (rest >= 0.75 * steps).any() and ((rest > 0) & (rest <= 0.25 * steps)).any()
        if not is_spread or len(np.unique(exact[rounds_up])) < _FEWEST_TRUNCATED:
            return False
        return bool(min(is_cut[rounds_up].mean(), is_cut.mean()) > _TRUNCATED_SHARE)


def describe_errors(errors: OutputErrors) -> str:
    """Return a line with both sides' errors."""
    of = f", as a share of the change to {errors.change_from}" if errors.change_from else ""
    rounding = f"one rounding gives {percent(errors.rounding)}"
    if errors.candidate is None or errors.reference is None:
        return f"  L2 distance from the reference{of}: {percent(errors.difference)}; {rounding}"
    return (
        f"  L2 error against float64{of}: {percent(errors.candidate)} for the candidate, "
        f"{percent(errors.reference)} for the reference; {rounding}"
    )


def percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if len(values) else 0.0
