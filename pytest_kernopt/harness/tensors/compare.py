"""The comparison of two tensors' values, a chunk at a time, and the words for a mismatch."""

import math
from typing import Any

import numpy as np
import torch

from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.tensors.bits import (
    FOR_THE_HOST,
    PACKED_FP4,
    chunks,
    is_inexact,
    same_bits,
    widen,
)
from pytest_kernopt.harness.tensors.pairing import OutputMap, Pair, pair_up

EXACT = Tolerance(0.0, 0.0)
# Saying where the wrong elements lie takes a few bytes for each element.
_MOST_TO_LOCATE = 1 << 27
_MOST_TO_LIST = 4


def agree(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> bool:
    """Return whether two tensors of one form are within the tolerance. NaN agrees with NaN."""
    return not any(_wrong(got, want, tolerance).any() for got, want in chunks(actual, expected))


def identical(one: OutputMap, other: OutputMap) -> bool:
    """Return whether two results have the same form and the same bits."""
    if one.keys() != other.keys():
        return False
    pairing = pair_up(one, other, convert=False)
    return pairing.has_same_form and all(
        same_bits(pair.actual, pair.expected) for pair in pairing.pairs
    )


def count_non_finite(pair: Pair) -> int:
    """Count the elements that are NaN or infinite where the expected ones are not."""
    parts = ((widen(got), widen(want)) for got, want in chunks(pair.actual, pair.expected))
    return sum(int((~got.isfinite() & want.isfinite()).count_nonzero()) for got, want in parts)


class Interval:
    """A tolerance around a small tensor, worked out once to test hundreds of timed results."""

    def __init__(self, expected: torch.Tensor, tolerance: Tolerance) -> None:
        self._form = _form(expected)
        centre = expected.detach().cpu().double().numpy()
        radius = (tolerance.atol or 0.0) + (tolerance.rtol or 0.0) * abs(centre)
        self._low, self._high = centre - radius, centre + radius

    @staticmethod
    def suits(expected: Any) -> bool:
        """Return whether this is a small tensor of finite floats, as an interval needs."""
        is_small = is_plain(expected) and expected.numel() <= FOR_THE_HOST
        is_small_float = is_small and is_inexact(expected) and not expected.is_complex()
        return is_small_float and bool(expected.cpu().float().isfinite().all())

    def holds(self, actual: Any) -> bool:
        """Return whether this is a plain tensor of the expected form, within the tolerance."""
        if type(actual) is not torch.Tensor or vars(actual) or _form(actual) != self._form:
            return False
        values = actual.detach().cpu().double().numpy()
        return bool(((self._low <= values) & (values <= self._high)).all())


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.layout, tensor.shape, tensor.dtype, tensor.device, tensor.is_neg()


def describe(pair: Pair, tolerance: Tolerance, allowed: str | None = None) -> str:
    """Return a paragraph on a pair that does not agree. `allowed` is the tolerance in words."""
    actual, expected, total = pair.actual, pair.expected, pair.expected.numel()
    worst_error, worst_at, start, count, nans, zeros = -1.0, 0, 0, 0, 0, 0
    masks = []
    for got, want in chunks(actual, expected):
        wrong = _wrong(got, want, tolerance)
        got, want = widen(got), widen(want)
        errors = (got - want).abs().nan_to_num(math.inf, math.inf).where(wrong, -1.0)
        if (error := float(errors.max())) > worst_error:
            worst_error, worst_at = error, start + int(errors.argmax())
        start += len(wrong)
        count += int(wrong.count_nonzero())
        nans += int((got.isnan() & wrong).count_nonzero())
        zeros += int(((got == 0) & wrong).count_nonzero())
        if 1 < total <= _MOST_TO_LOCATE:
            masks.append(wrong.cpu())

    index = tuple(map(int, np.unravel_index(worst_at, tuple(expected.shape))))
    got_value, want_value = (_number(tensor[index].item()) for tensor in (actual, expected))
    place = f" at {list(index)}" if index else ""
    lines = [
        f"{count:,} of {total:,} elements differ ({100 * count / total:.3g}%) in {title_of(pair)}",
        f"  worst error: {worst_error:.3g}{place}: got {got_value}, expected {want_value}",
    ]
    if masks:
        lines.append(f"  where: {describe_region(torch.cat(masks).reshape(expected.shape))}")
    if nans:
        lines.append(f"  {nans:,} of them are NaN")
    elif zeros == count:
        lines.append("  all of them are zero: were they written?")
    if allowed:
        lines.append(f"  allowed: {allowed}")
    return "\n".join(lines)


def title_of(pair: Pair) -> str:
    """Return an output's name, with its dtype and shape."""
    is_packed = pair.precision == PACKED_FP4
    dtype = "fp4 codes, two to a byte" if is_packed else str(pair.expected.dtype)
    return f"{pair.name} ({dtype.removeprefix('torch.')}, shape {list(pair.expected.shape)})"


def count_wrong(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> int:
    """Count the elements that are not within the tolerance."""
    parts = chunks(actual, expected)
    return sum(int(_wrong(got, want, tolerance).count_nonzero()) for got, want in parts)


def _wrong(got: torch.Tensor, want: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    if not is_inexact(want) and not tolerance.atol:
        return got != want
    atol, rtol = tolerance.atol or 0.0, tolerance.rtol or 0.0
    return ~torch.isclose(widen(got), widen(want), rtol, atol, equal_nan=True)


def _number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.8g}"


def describe_region(wrong: torch.Tensor) -> str:
    """Say where the True elements of a mask lie. It must have at least one."""
    count = int(wrong.count_nonzero())
    if count == wrong.numel():
        return "every element"
    axes = [_positions(wrong, axis) for axis in range(wrong.ndim)]
    if count == 1:
        return f"only {[int(positions[0]) for positions in axes]}"

    box = math.prod(map(len, axes))
    if box != count:
        flat = wrong.reshape(-1)
        if bool(flat[-count:].all()):
            return f"the last {count:,} elements, in row-major order"
        if bool(flat[:count].all()):
            return f"the first {count:,} elements, in row-major order"
    if box == wrong.numel():
        return "scattered over the whole tensor"
    region = _describe_box(axes, wrong.shape)
    return region if box == count else f"scattered within {region}"


def _positions(wrong: torch.Tensor, axis: int) -> torch.Tensor:
    others = tuple(other for other in range(wrong.ndim) if other != axis)
    return (wrong.any(dim=others) if others else wrong).nonzero().flatten()


def _describe_box(axes: list[torch.Tensor], shape: torch.Size) -> str:
    if len(axes) == 1:
        return _describe_axis(axes[0], shape[0], "element", "elements")
    columns = _describe_axis(axes[-1], shape[-1], "column", "columns")
    rows = _describe_axis(axes[-2], shape[-2], "row", "rows")
    outer = [
        f"{_describe_axis(positions, shape[axis], 'index', 'indices')} of dimension {axis}"
        for axis, positions in enumerate(axes[:-2])
        if len(positions) < shape[axis]
    ]
    if len(axes[-1]) < shape[-1]:
        plane = f"{columns} of {rows}"
    else:
        plane = rows if len(axes[-2]) < shape[-2] else "everything"
    return f"{plane} at {' and '.join(outer)}" if outer else plane


def _describe_axis(positions: torch.Tensor, size: int, one: str, many: str) -> str:
    count, first, last = len(positions), int(positions[0]), int(positions[-1])
    if count == size:
        return f"every {one}"
    if last - first + 1 == count:
        amount = one if count == 1 else f"{count:,} {many}"
        if last == size - 1:
            return f"the last {amount}"
        if first == 0:
            return f"the first {amount}"
        return f"{one} {first}" if count == 1 else f"{many} {first} to {last}"
    if count <= _MOST_TO_LIST:
        return f"{many} {', '.join(map(str, positions.tolist()))}"
    steps = positions.diff()
    if bool((steps == steps[0]).all()):
        return f"{many} {first} to {last} in steps of {int(steps[0])}"
    return f"{count:,} {many} between {first} and {last}"
