"""The variations of numbers: their signs, sizes and offsets.

Each keeps a tensor's masked elements and structural zeros, which a kernel may count on.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from pytest_kernopt.harness.checks.values.variation import Change, Input, Variation

# The factors are powers of two, so that scaling adds no rounding of its own.
_LARGE, _VERY_LARGE, _TINY, _VERY_TINY = 2.0**4, 2.0**12, 2.0**-10, 2.0**-19
_VERY_NEGATIVE = 2.0**14
_PART_TIMES, _OUTLIER_TIMES, _OUTLIER_SHARE = 2.0**5, 2.0**8, 1e-3
# Beyond this and its inverse, the statistics of float64 values leave its range.
_LEAST_SPREAD = 1e-100
# An offset is this many deviations. More would leave nothing of them in half precision.
_OFFSET, _OFFSET_IN_HALF = 2.0**10, 2.0**7


class _Kind(NamedTuple):
    name: str
    cause: str
    change: Change
    suits: Callable[[Input], bool] = lambda given: True
    # If set, it multiplies values, which a tensor that fills its dtype's range has no room for.
    enlarges: bool = False
    # If set, it changes one tensor at a time, since several together would fail sound algorithms.
    is_for_one: bool = False

    def applies_to(self, given: Input) -> bool:
        return self.suits(given) and (not self.enlarges or _room(given) > 1)

    def of(self, inputs: Sequence[Input], is_single: bool) -> Variation:
        change = _keeping(self.change)
        return Variation(self.name, self.cause, change, inputs, is_single, self.enlarges)


def _power_of_two(value: float) -> float:
    return 2.0 ** round(math.log2(value))


def _room(given: Input) -> float:
    """Return the largest power of two that a tensor can be multiplied by without overflow."""
    largest = torch.finfo(given.tensor.dtype).max / float(abs(given.values).max())
    return max(1.0, 2.0 ** math.floor(math.log2(min(largest, 2.0**100)) - 1))


def _scaled(factor: Callable[[Input], float]) -> Change:
    return lambda tensor, given: tensor.mul_(min(factor(given), _room(given)))


def _larger(size: float) -> Change:
    return _scaled(lambda given: max(_LARGE, _power_of_two(size / given.rms)))


def _smaller(size: float) -> Change:
    return _scaled(lambda given: min(1 / _LARGE, _power_of_two(size / given.rms)))


def _very_negative(tensor: torch.Tensor, given: Input) -> None:
    tensor.abs_().add_(_power_of_two(given.rms)).neg_()
    tensor.mul_(min(_power_of_two(_VERY_NEGATIVE / given.rms), _room(given) / 2))


def _centre(tensor: torch.Tensor, given: Input) -> None:
    tensor.sub_(float(given.values.mean())).mul_(_power_of_two(given.rms / given.values.std()))


def _offset(tensor: torch.Tensor, given: Input) -> None:
    deviations = _OFFSET if given.tensor.itemsize > 2 else _OFFSET_IN_HALF
    offset = _power_of_two(deviations * float(given.values.std()))
    tensor.add_(offset - float(given.values.mean()))


def _zero_row(tensor: torch.Tensor, given: Input) -> None:
    (tensor[0] if tensor.ndim > 1 else tensor).zero_()


def _constant(tensor: torch.Tensor, given: Input) -> None:
    tensor.fill_(_power_of_two(given.rms) * (-1 if given.values.max() <= 0 else 1))


def _constant_rows(tensor: torch.Tensor, given: Input) -> None:
    tensor.copy_(tensor[..., :1].clone().expand_as(tensor))


def _outliers(tensor: torch.Tensor, given: Input) -> None:
    least = float(np.quantile(abs(given.values), 1 - _OUTLIER_SHARE, method="higher"))
    factor = min(_OUTLIER_TIMES, _room(given))
    torch.where(tensor.abs() >= least, tensor * factor, tensor, out=tensor)


def _long_axes(tensor: torch.Tensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if size > 1]


def _larger_half(which_axis: int) -> Change:
    def change(tensor: torch.Tensor, given: Input) -> None:
        _, second = tensor.tensor_split(2, _long_axes(tensor)[which_axis])
        second.mul_(min(_PART_TIMES, _room(given)))

    return change


def _larger_ends(tensor: torch.Tensor, given: Input) -> None:
    for axis in _long_axes(tensor):
        # One element in a long sum counts only if it outweighs the others.
        # In float16, though, the product of two such would overflow.
        may_outweigh = given.tensor.dtype != torch.float16
        factor = max(_PART_TIMES, _power_of_two(tensor.shape[axis]) if may_outweigh else 0)
        tensor.select(axis, -1).copy_(given.tensor.select(axis, -1))
        tensor.select(axis, -1).mul_(min(factor, _room(given)))


def _has_places(given: Input) -> bool:
    return not given.repeats_itself


def _is_half_matrix(given: Input) -> bool:
    """Equal terms round the same way each time, which in float32 would fail a right long sum."""
    return given.tensor.itemsize == 2 and given.tensor.ndim > 1 and _has_places(given)


def _is_wide(given: Input) -> bool:
    return given.tensor.itemsize > 1


_OVERFLOW = "an overflow, as in exp with no maximum taken off, or a square in half precision"
_EPSILON = "a missing or wrong epsilon"
_SIGNS = "a missing clamp or abs, a maximum that starts from zero, or a narrow accumulator"
_PARTS = "a part that is never read, or a scale or maximum that parts wrongly share"
# They are tried in this order, so those that find the most faults come first.
_CHEAP = (
    _Kind(
        "all negative values", _SIGNS, lambda x, _: x.abs_().neg_(), lambda x: x.values.max() > 0
    ),
    _Kind("very large values", _OVERFLOW, _larger(_VERY_LARGE), enlarges=True),
    _Kind("tiny values", f"{_EPSILON}, or an underflow", _smaller(_TINY), _is_wide),
    _Kind(
        "a large offset",
        "cancellation, as in E[x^2] - E[x]^2, or an overflow",
        _offset,
        _is_wide,
        enlarges=True,
        is_for_one=True,
    ),
    _Kind("rows that differ in scale", _PARTS, _larger_half(0), _has_places, enlarges=True),
    _Kind("a zero row", f"a division by zero: {_EPSILON}", _zero_row, _has_places),
    _Kind("values of both signs", _SIGNS, _centre, lambda x: x.values.min() * x.values.max() >= 0),
    _Kind(
        "large values",
        f"a wrong constant, or {_OVERFLOW}",
        _scaled(lambda _: _LARGE),
        enlarges=True,
    ),
)
_FURTHER = (
    _Kind(
        "all positive values",
        "a sum that is kept in half precision, a dropped term, or a minimum that starts from zero",
        lambda tensor, _: tensor.abs_(),
        lambda given: given.values.min() < 0,
    ),
    _Kind(
        "very negative values",
        "a maximum or a mask that starts from a finite number",
        _very_negative,
        enlarges=True,
        is_for_one=True,
    ),
    _Kind("small values", "a wrong constant or a dropped term", _scaled(lambda _: 1 / _LARGE)),
    _Kind("very tiny values", f"{_EPSILON}, or an underflow", _smaller(_VERY_TINY), _is_wide),
    _Kind("constant values", f"{_EPSILON}, or a sum that is kept in half precision", _constant),
    _Kind("constant rows", "a sum that is kept in half precision", _constant_rows, _is_half_matrix),
    _Kind("a few large outliers", f"a missing clamp, or {_OVERFLOW}", _outliers, enlarges=True),
    _Kind(
        "columns that differ in scale",
        f"a running sum that is not rescaled, {_PARTS}",
        _larger_half(-1),
        lambda given: _has_places(given) and len(_long_axes(given.tensor)) > 1,
        enlarges=True,
    ),
    _Kind(
        "a large last row and column",
        "a tail that is never read",
        _larger_ends,
        _has_places,
        enlarges=True,
    ),
)


def cheap(inputs: Sequence[Input]) -> Iterator[Variation]:
    """Yield the variations that are tried unasked. Each changes all the tensors together."""
    return _together(_CHEAP, _with_numbers(inputs))


def further(inputs: Sequence[Input], is_read: Callable[[str], bool]) -> Iterator[Variation]:
    """Yield the other variations, and each variation on each tensor in turn.

    `is_read` tells whether the reference reads an argument.
    """
    numbers = _with_numbers(inputs)
    yield from _together(_FURTHER, numbers)
    for kind in (*_CHEAP, *_FURTHER):
        suited = [given for given in numbers if kind.applies_to(given)]
        for given in suited[1:] if kind.is_for_one or len(suited) == 1 else suited:
            yield kind.of([given], is_single=True)
    for given in inputs:
        is_constant = given.sample.min() == given.sample.max()
        if is_constant and given.tensor.is_floating_point() and is_read(given.name):
            cause = "an input or a term that is ignored, since it was all ones or all zeros"
            yield Variation("unequal values", cause, _unequal, [given], is_single=True)
    bytes_ = (given for given in inputs if given.tensor.dtype in (torch.int8, torch.uint8))
    if codes := [given for given in bytes_ if not given.two_values]:
        yield Variation(
            "the extreme value throughout", "an integer that overflows", _extreme, codes
        )


def _together(kinds: Sequence[_Kind], numbers: Sequence[Input]) -> Iterator[Variation]:
    for kind in kinds:
        if suited := [given for given in numbers if kind.applies_to(given)]:
            is_single = kind.is_for_one and len(suited) > 1
            yield kind.of(suited[:1] if is_single else suited, is_single)


def _with_numbers(inputs: Sequence[Input]) -> list[Input]:
    """Return the tensors of floats that vary, without masks, and without labels if others do."""
    floats = (given for given in inputs if given.tensor.is_floating_point())
    numbers = [
        given
        for given in floats
        if not given.two_values and len(given.values) > 1
        if given.values.std() > _LEAST_SPREAD and given.rms < 1 / _LEAST_SPREAD
    ]
    return [given for given in numbers if not given.may_be_indices] or numbers


def _keeping(change: Change) -> Change:
    """Return the change with the tensor's masked elements and structural zeros put back."""

    def changed(tensor: torch.Tensor, given: Input) -> None:
        if len(given.values) == len(given.sample):
            change(tensor, given)
            return
        before = tensor.clone()
        change(tensor, given)
        is_kept = ~before.isfinite()
        for value in (given.fill, 0 if given.keeps_zeros else None):
            if value is not None:
                is_kept |= before == value
        torch.where(is_kept, before, tensor, out=tensor)

    return changed


def _unequal(tensor: torch.Tensor, given: Input) -> None:
    """Spread a constant between half of it and all of it, which keeps its sign and its bound."""
    generator = torch.Generator(tensor.device).manual_seed(given.number)
    tensor.uniform_(0.5, 1, generator=generator).mul_(float(given.sample[0]) or 1)


def _extreme(tensor: torch.Tensor, given: Input) -> None:
    tensor.fill_(int(max(given.sample.max(), given.sample.min(), key=abs)))
