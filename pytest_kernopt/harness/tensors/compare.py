"""Comparing the values of two tensors of one form, a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.tensors.bits import chunks, is_inexact, same_bits, widen
from pytest_kernopt.harness.tensors.locate import describe_region
from pytest_kernopt.harness.tensors.pairing import Pair, pair_up

EXACT = Tolerance(0.0, 0.0)
# Saying where the wrong elements lie takes a few bytes for each element.
_MOST_TO_LOCATE = 1 << 27


def agree(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> bool:
    return not any(_wrong(got, want, tolerance).any() for got, want in chunks(actual, expected))


def identical(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two results have the same form and the same bits."""
    if one.keys() != other.keys():
        return False
    pairing = pair_up(one, other, convert=False)
    return pairing.has_same_form and all(
        same_bits(pair.actual, pair.expected) for pair in pairing.pairs
    )


def describe(pair: Pair, tolerance: Tolerance, allowed: str | None = None) -> str:
    """A paragraph on a pair that does not agree. `allowed` is the tolerance in words."""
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

    index = tuple(int(i) for i in np.unravel_index(worst_at, tuple(expected.shape)))
    got_value, want_value = (_number(tensor[index].item()) for tensor in (actual, expected))
    place = f" at {list(index)}" if index else ""
    dtype = str(expected.dtype).removeprefix("torch.")
    lines = [
        f"{count:,} of {total:,} elements differ ({100 * count / total:.3g}%) "
        f"in {pair.name} ({dtype}, shape {list(expected.shape)})",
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


def _wrong(got: torch.Tensor, want: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    if not is_inexact(want) and not tolerance.atol:
        return got != want
    atol, rtol = tolerance.atol or 0.0, tolerance.rtol or 0.0
    return ~torch.isclose(widen(got), widen(want), rtol, atol, equal_nan=True)


def _number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.8g}"


def count_non_finite(pair: Pair) -> int:
    """The elements that are NaN or infinite where the expected ones are not."""
    parts = ((widen(got), widen(want)) for got, want in chunks(pair.actual, pair.expected))
    return sum(int((~got.isfinite() & want.isfinite()).count_nonzero()) for got, want in parts)
