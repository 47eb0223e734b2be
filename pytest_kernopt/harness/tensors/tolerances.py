"""Tolerances that follow from an output's dtype, its scale, and the reference's own error.

That error is found by running the reference in float64, whatever dtypes it was written for.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_kernopt.core.settings import Tolerance, is_gradient
from pytest_kernopt.harness.tensors.bits import PACKED_FP4, chunks, same_bits, subset, widen
from pytest_kernopt.harness.tensors.compare import EXACT, agree
from pytest_kernopt.harness.tensors.pairing import Pair

# The key is a real number's width in bytes. bfloat16 has the precision of neither neighbour.
_DEFAULTS = {8: Tolerance(1e-10, 1e-10), 4: Tolerance(1e-4, 1e-4), 2: Tolerance(1e-3, 2e-3)}
_BFLOAT16 = Tolerance(1e-2, 1.6e-2)
# Another order of operations can err several times as much. One rounding to fp8 is too coarse
# to be multiplied so.
TIMES_REFERENCE_ERROR, _TIMES_FOR_FP8, _TIMES_FOR_LARGE_ROWS = 8, 2, 4
# Where a constant would pass, a candidate is held to this share of the output's spread.
_SHARE_OF_SPREAD = 0.05
# A repeated value is a fill if it is this many times larger than all others.
_FILL_GAP = 10
_VANISHED, _NEAR = 1e-3, 0.1

# fp8 is left out: a cast to it is part of what a reference computes.
_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
_MOVES = (torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.type_as, torch.Tensor.contiguous)


def default(dtype: torch.dtype) -> Tolerance:
    """Return the default tolerance of a dtype. Integers and booleans must be exact."""
    if dtype == torch.bfloat16:
        return _BFLOAT16
    if dtype == PACKED_FP4:
        return EXACT
    if dtype.is_floating_point and dtype.itemsize == 1:
        return Tolerance(1e-2, torch.finfo(dtype).eps)  # This is one step.
    if dtype.is_complex:
        return _DEFAULTS[dtype.itemsize // 2]
    return _DEFAULTS[dtype.itemsize] if dtype.is_floating_point else EXACT


def at_scale(expected: torch.Tensor, dtype: torch.dtype) -> Tolerance:
    """Return the dtype's default, with its atol in proportion to the output."""
    if (tolerance := default(dtype)) == EXACT:
        return tolerance
    sizes, fill = sizes_and_fill(expected)
    if not sizes.any():
        return tolerance
    has_quartile = len(sizes) > 1 and fill not in sizes
    typical = 2 * float(sizes[sizes > 0].quantile(0.25)) if has_quartile else 0.0
    scale = max(typical, min(1.0, rms(sizes)))
    return Tolerance(max((tolerance.atol or 0) * scale, _smallest_step(dtype)), tolerance.rtol)


def widened(
    tolerance: Tolerance, expected: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype
) -> Tolerance | None:
    """Raise the atol until a multiple of the reference's error against `exact` passes.

    Return None if that error is too large for rounding, as when float64 draws other random numbers.
    """
    times = _TIMES_FOR_FP8 if dtype.itemsize == 1 else TIMES_REFERENCE_ERROR
    beyond_rounding = atol_for(expected, exact, 1, default(dtype).rtol or 0.0)
    if beyond_rounding > stable_within(dtype) * scale_of(expected):
        return None
    needed = atol_for(expected, exact, times, tolerance.rtol or 0.0)
    return Tolerance(max(tolerance.atol or 0.0, needed), tolerance.rtol or 0.0)


def widened_for(pair: Pair, tolerance: Tolerance, exact: torch.Tensor) -> Tolerance | None:
    """Widen as `widened` does. A gradient's reference need be near `exact` only as a whole.

    A few of a gradient's rows are often far larger than the others, and so are their errors.
    """
    found = widened(tolerance, pair.expected, exact, pair.precision)
    if found is None and is_gradient(pair.name) and 0 < distance(pair.expected, exact) <= _NEAR:
        needed = atol_for(pair.expected, exact, _TIMES_FOR_LARGE_ROWS, tolerance.rtol or 0.0)
        return Tolerance(max(tolerance.atol or 0.0, needed), tolerance.rtol)
    return found


def distance(values: torch.Tensor, target: torch.Tensor) -> float:
    """Return the L2 distance of a sample's finite values, as a share of the target's size."""
    return error(values, target) / scale if (scale := scale_of(target)) else 0.0


def error(values: torch.Tensor, target: torch.Tensor) -> float:
    """Return the root mean square of a sample's finite differences."""
    apart = subset(values) - subset(target)
    return rms(apart[apart.isfinite()])


def stable_within(dtype: torch.dtype) -> float:
    """Return the share of an output's size beyond which a reference's error is not rounding."""
    return min(0.1, 100 * (default(dtype).rtol or 0.0))


def atol_for(values: torch.Tensor, exact: torch.Tensor, times: float, rtol: float) -> float:
    """Return the atol with which a multiple of each finite error passes, leaving out a fill."""
    needed, (_, fill) = 0.0, sizes_and_fill(values)
    for ours, theirs in chunks(values, exact):
        ours, theirs = widen(ours), widen(theirs)
        errors = (ours - theirs).abs().where(ours.abs() != fill, 0.0)
        needed = max(needed, _finite_max(times * errors - rtol * theirs.abs()))
    return needed


def to_spread(spread: float, centre: float, dtype: torch.dtype) -> Tolerance:
    """Return a tolerance that the constant `centre` cannot meet, for values `spread` from it."""
    rtol = _SHARE_OF_SPREAD * spread / max(spread, centre)
    return Tolerance(
        max(_SHARE_OF_SPREAD * spread, _smallest_step(dtype)), max(rtol, _least_rtol(dtype))
    )


def to_change(change: float, dtype: torch.dtype) -> Tolerance:
    """Return a tolerance that an input cannot meet, for an output that lies `change` from it."""
    return Tolerance(max(_SHARE_OF_SPREAD * change, _smallest_step(dtype)), _steps(2, dtype))


def two_steps(pair: Pair) -> Tolerance:
    """Return a tolerance of two roundings, for values that each side has computed for itself."""
    if default(pair.precision) == EXACT:
        return EXACT
    rtol = _least_rtol(pair.precision)
    return Tolerance(rtol * scale_of(pair.expected) / 2, rtol)


def is_close(pair: Pair) -> bool:
    """Return whether a pair agrees within the dtype's default at the output's scale."""
    _, actual, expected, precision = pair
    return same_bits(actual, expected) or agree(actual, expected, at_scale(expected, precision))


def is_rounding_noise(expected: torch.Tensor, exact: torch.Tensor) -> bool:
    """Return whether all that varies in an output is gone in float64.

    The mean of centred values is such an output.
    """
    ours, theirs = map(finite_subset, (expected, exact))
    if len(ours) > 1:
        ours, theirs = ours - ours.mean(), theirs - theirs.mean()
    return rms(theirs) < rms(ours) / 2


def is_zero_but_for_rounding(expected: torch.Tensor, exact: torch.Tensor) -> bool:
    """Return whether an output vanishes in float64, like the gradient of a bias before a norm."""
    return rms(finite_subset(exact)) < _VANISHED * rms(finite_subset(expected))


def is_rounding_apart(one: torch.Tensor, other: torch.Tensor, dtype: torch.dtype) -> bool:
    """Return whether two tensors differ by no more than a few rounding steps of the dtype."""
    return agree(one, other, Tolerance(_smallest_step(dtype), _steps(4, dtype)))


def finite_subset(tensor: torch.Tensor) -> torch.Tensor:
    values = subset(tensor)
    return values[values.isfinite()]


def rms(values: torch.Tensor) -> float:
    return float(values.abs().square().mean().sqrt()) if len(values) else 0.0


def scale_of(tensor: torch.Tensor) -> float:
    """Return the root mean square of a tensor's finite values, without a fill."""
    return rms(sizes_and_fill(tensor)[0])


def sizes_and_fill(expected: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Return the magnitudes without a fill such as a masked score's -1e9, and that fill or NaN."""
    sizes = finite_subset(expected).abs()
    if len(sizes) < 2 or not sizes.any():
        return sizes, math.nan
    is_largest = sizes == sizes.max()
    if is_largest.all():  # The subset may have missed all the others.
        return sizes, float(sizes.max())
    if is_largest.count_nonzero() > 1 and sizes.max() > _FILL_GAP * sizes[~is_largest].max():
        return sizes[~is_largest], float(sizes.max())
    return sizes, math.nan


def _least_rtol(dtype: torch.dtype) -> float:
    return max(_steps(2, dtype), (default(dtype).rtol or 0) / 10)


def _steps(count: int, dtype: torch.dtype) -> float:
    return count * torch.finfo(dtype).eps


def _smallest_step(dtype: torch.dtype) -> float:
    limits = torch.finfo(dtype)
    return limits.smallest_normal * limits.eps


def _finite_max(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0.0, 0.0, 0.0).max())


class Float64(TorchFunctionMode):
    """A mode in which torch computes in float64.

    It also widens the tensors that are no inputs, such as a model's weights, and leaves the
    originals as they are.
    """

    def __init__(self) -> None:
        super().__init__()
        # The original is kept so that its id stays its own.
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Enter the mode, with float64 as torch's default dtype."""
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with self:
                yield
        finally:
            torch.set_default_dtype(default)

    def widened(self, value: Any) -> Any:
        """Return a tensor or a dtype as float64, also within a tuple or a list."""
        if type(value) in (tuple, list):
            return type(value)(map(self.widened, value))
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        if not isinstance(value, torch.Tensor) or value.dtype not in _WIDER:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.to(_WIDER[value.dtype])
        return self._copies[id(value)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: self.widened(value) for name, value in (kwargs or {}).items()}
        widened = self.widened(args)
        result = (torch.Tensor.double if func in _CASTS else func)(*widened, **kwargs)
        # As in `self.weight = self.weight.to(device)`, the copy must not take the original's place.
        return args[0] if func in _CASTS + _MOVES and args and result is widened[0] else result
