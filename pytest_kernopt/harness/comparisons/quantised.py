"""The comparison for quantised codes with their scales, where a rounding can tip a code."""

import math
from typing import Any

import torch

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import Allowance, Tolerance
from pytest_kernopt.harness.comparisons.calling import (
    Comparison,
    first_index,
    pairs_of,
    require_close,
)
from pytest_kernopt.harness.tensors.bits import PACKED_FP4, as_integers, chunks
from pytest_kernopt.harness.tensors.pairing import Pair

# Either side may have rounded its values to bfloat16 before it took their scale.
_SCALE_RTOL = 2**-6
# This share of one-byte scales may be one code off, since a rounding can tip those too.
_MOST_TIPPED_SCALES = 0.05
# Truncation, and rounding down, move the mean code by half a step.
_MOST_BIAS_STEPS = 0.2
_DEVIATIONS = 5


def quantised(*, atol: Allowance = None, rtol: Allowance = None) -> Comparison:
    """Return a comparison for codes in int8, uint8, fp8 or packed fp4, alone or with scales.

    The codes are the largest output of one byte an element, and the scales are the next output
    after them, or else the one before. A code may be one step off, but not mostly to one side.

    Args:
        atol: The absolute tolerance of any further outputs, such as a residual.
        rtol: Their relative tolerance.
    """
    declared = Tolerance.checked(atol, rtol)

    def compare(actual: Any, expected: Any, /, *inputs: Any, **named: Any) -> None:
        pairs = pairs_of(actual, expected)
        narrow = [at for at, pair in enumerate(pairs) if _may_be_codes(pair)]
        if not narrow:
            raise SetupError("compare.quantised needs an output in int8, uint8, fp8 or packed fp4.")
        at = max(narrow, key=lambda at: pairs[at].expected.numel())
        codes = pairs.pop(at)
        scales = pairs.pop(min(at, len(pairs) - 1)) if pairs else None
        _compare_codes(codes, None if scales is None else _tipped_scales(scales))
        for pair in pairs:
            require_close(pair, declared)

    return compare


def _may_be_codes(pair: Pair) -> bool:
    return pair.expected.itemsize == 1 and pair.precision != torch.bool


def _tipped_scales(scales: Pair) -> torch.Tensor | None:
    """Raise unless the scales agree. If some are one code off, return a mask of those."""
    if scales.expected.itemsize > 1:
        require_close(scales, Tolerance(0.0, _SCALE_RTOL))
        return None
    got, want = (as_integers(side).int() for side in (scales.actual, scales.expected))
    apart = (got - want).abs()
    count = int(apart.count_nonzero())
    if count and (int(apart.max()) > 1 or count > max(1, _MOST_TIPPED_SCALES * apart.numel())):
        raise AssertionError(
            f"{count:,} of {apart.numel():,} scales differ in {scales.name}, by up to "
            f"{int(apart.max())} codes. At most {_MOST_TIPPED_SCALES:.0%} may, by one"
        )
    return apart != 0 if count else None


def _compare_codes(codes: Pair, tipped: torch.Tensor | None) -> None:
    got, want = (_steps_from_zero(side, codes.precision) for side in (codes.actual, codes.expected))
    if tipped is not None:  # A block with another scale has other codes.
        got = got.where(~_spread_over(tipped, want, codes.name), want)
    # The largest integers also move by the difference between the scales.
    is_integer = not codes.precision.is_floating_point
    allowed = 1 + (want.abs() >= 1 / _SCALE_RTOL).to(want.dtype) if is_integer else 1
    if (wrong := (got - want).abs() > allowed).any():
        at = first_index(wrong)
        raise AssertionError(
            f"{int(wrong.count_nonzero()):,} of {wrong.numel():,} codes in {codes.name} are more "
            f"than a step off, such as the one at {list(at)}, by {int(got[at] - want[at]):+}"
        )
    higher = larger = squares = 0
    for ours, theirs in chunks(got, want):
        apart = (ours - theirs).int()
        higher += int(apart.sum())
        larger += int((apart * (ours + theirs).sign()).sum())
        squares += int(apart.square().sum())
    limit = _MOST_BIAS_STEPS * want.numel() + _DEVIATIONS * math.sqrt(squares)
    for total, words in (
        (larger, ("nearer to zero", "further out")),
        (higher, ("lower", "higher")),
    ):
        if abs(total) > limit:
            raise AssertionError(
                f"the codes in {codes.name} are biased: they lie {abs(total) / want.numel():.2f} "
                f"steps {words[total > 0]} on average. Round to nearest, and look at the scale"
            )


def _steps_from_zero(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return signed integers that differ by one for neighbouring codes."""
    if not dtype.is_floating_point:
        return codes.short()
    bits, sign = as_integers(codes).short(), 0x80
    if dtype == PACKED_FP4:
        bits, sign = torch.stack([bits & 0xF, bits >> 4], -1).view(*bits.shape[:-1], -1), 0x8
    steps = torch.where(bits >= sign, sign - bits, bits)
    # NaN's code lies next to the largest number's.
    return steps if dtype == PACKED_FP4 else steps.where(codes.float().isfinite(), 1000)


def _spread_over(tipped: torch.Tensor, codes: torch.Tensor, name: str) -> torch.Tensor:
    """Repeat a mask of scales over the blocks of codes that they stand for."""
    tipped = tipped.reshape(*tipped.shape, *[1] * (codes.ndim - tipped.ndim))
    sizes = list(zip(codes.shape, tipped.shape, strict=False))
    if tipped.ndim != codes.ndim or any(size % blocks for size, blocks in sizes):
        raise AssertionError(f"some scales are a code off, and their shape does not tile {name}")
    for axis, (size, blocks) in enumerate(sizes):
        tipped = tipped.repeat_interleave(size // blocks, axis)
    return tipped
