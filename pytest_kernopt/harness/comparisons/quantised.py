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
from pytest_kernopt.harness.tensors.bits import PACKED_FP4, as_integers, is_inexact
from pytest_kernopt.harness.tensors.pairing import Pair

_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Either side may have rounded its values to bfloat16, more than once, before it quantised them.
_ROUNDED_BEFORE = 2**-6
# This share of one-byte scales may be one code off, since a rounding can tip those too.
_MOST_TIPPED_SCALES = 0.05
# Truncation moves the mean by half a step, and a lost bit gives an L2 distance of 0.71 steps.
_MOST_BIAS_STEPS, _MOST_DISTANCE_STEPS = 0.2, 0.55
_MOST_SCALE_BIAS = 0.012
_DEVIATIONS = 5


def quantised(*, atol: Allowance = None, rtol: Allowance = None) -> Comparison:
    """Return a comparison for codes in int8, uint8, fp8 or packed fp4, alone or with scales.

    The codes are the largest output of one byte an element, and the scales are the next output
    after them, or else the one before. Integers of the scales' shape after those are zero points.
    A value may be one step off, but not most of them, and not mostly to one side.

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
        following = pairs[at : at + 1] if scales is not None else []
        zeros = next((pair for pair in following if _are_zero_points(pair, scales)), None)
        _compare_values(codes, scales, zeros)
        for pair in pairs:
            require_close(pair, Tolerance(1, 0) if pair is zeros else declared)

    return compare


def _may_be_codes(pair: Pair) -> bool:
    return pair.expected.itemsize == 1 and pair.precision != torch.bool


def _are_zero_points(pair: Pair, scales: Pair | None) -> bool:
    fits = scales is not None and pair.expected.shape == scales.expected.shape
    return fits and not is_inexact(pair.expected)


def _compare_values(codes: Pair, scales: Pair | None, zeros: Pair | None) -> None:
    """Compare what the codes stand for, in units of the reference's scale."""
    (got, got_steps), (want, steps) = (
        _decoded(side, codes.precision) for side in (codes.actual, codes.expected)
    )
    if zeros is not None:
        got = got - _spread_over(zeros.actual.float(), want, 0.0)
        want = want - _spread_over(zeros.expected.float(), want, 0.0)
    ratios = _spread_over(_scale_ratios(scales), want, 1.0) if scales is not None else 1.0
    got, steps = got * ratios, torch.maximum(steps, got_steps * ratios)
    if not want.numel():
        return
    apart = (got - want).where(~(got.isnan() & want.isnan()), 0.0)
    want = want.nan_to_num(0.0, 0.0, 0.0)
    size = want.square().mean().sqrt()
    # Near zero, fp8's steps are finer than the rounding of terms that cancel there.
    if (wrong := ~(apart.abs() <= steps + _ROUNDED_BEFORE * (want.abs() + size))).any():
        at = first_index(wrong)
        raise AssertionError(
            f"{int(wrong.count_nonzero()):,} of {wrong.numel():,} codes in {codes.name} are more "
            f"than a step off, such as {float(got[at]):g} for {float(want[at]):g} at {list(at)}"
        )
    if why := _fault_as_a_whole(apart, want, steps.clamp(min=float(_ROUNDED_BEFORE * size))):
        raise AssertionError(f"the codes in {codes.name} {why}")


def _fault_as_a_whole(apart: torch.Tensor, want: torch.Tensor, steps: torch.Tensor) -> str | None:
    in_steps, count = apart / steps, apart.numel()
    distance = float(in_steps.square().mean().sqrt())
    ways = {
        ("nearer to zero", "further out"): float((in_steps * (2 * want + apart).sign()).mean()),
        ("lower", "higher"): float(in_steps.mean()),
    }
    for words, mean in ways.items():
        if abs(mean) > _MOST_BIAS_STEPS + _DEVIATIONS * distance / math.sqrt(count):
            where = f"{abs(mean):.2f} steps {words[mean > 0]}"
            return f"lie {where} on average. Round to nearest, and look at the scale"
    if distance > _MOST_DISTANCE_STEPS * (1 + _DEVIATIONS / math.sqrt(count)):
        return f"lie {distance:.2f} steps from the reference's in L2 norm, as if a bit were lost"
    products, energy = apart * want, float(want.square().sum())
    bias, chance = float(products.sum()), _DEVIATIONS * float(products.norm())
    if abs(bias) > _MOST_SCALE_BIAS * energy + chance:
        return f"stand for values that are off by {bias / energy:+.1%} on the whole"
    return None


def _scale_ratios(scales: Pair) -> torch.Tensor:
    """Return the candidate's scales over the reference's, or raise if they are too far apart."""
    got, want = scales.actual, scales.expected
    if want.itemsize > 1:
        require_close(scales, Tolerance(0.0, _ROUNDED_BEFORE))
    else:
        apart = as_integers(got).int() - as_integers(want).int()
        count, worst = int(apart.count_nonzero()), int(apart.abs().max()) if apart.numel() else 0
        if worst > 1 or count > max(1, _MOST_TIPPED_SCALES * apart.numel()):
            raise AssertionError(
                f"{count:,} of {apart.numel():,} scales differ in {scales.name}, by up to "
                f"{worst} codes. At most {_MOST_TIPPED_SCALES:.0%} may, by one"
            )
        if not is_inexact(want):  # They are exponents.
            return torch.exp2(apart.float())
    return (got.double() / want.double()).nan_to_num(1.0, 1.0, 1.0).float()


def _decoded(codes: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the codes' values, and the step from each to the next that is further from zero."""
    if dtype == PACKED_FP4:
        bits = torch.stack([codes & 0xF, codes >> 4], -1).reshape(*codes.shape[:-1], -1).long()
        sizes = torch.tensor(_FP4_VALUES, device=codes.device)
        values, eps, least = torch.cat([sizes, -sizes])[bits], 0.5, 1.0
    elif dtype.is_floating_point:
        values, eps, least = codes.float(), torch.finfo(dtype).eps, torch.finfo(dtype).tiny
    else:
        return codes.float(), torch.ones_like(codes, dtype=torch.float32)
    return values, eps * values.nan_to_num(0.0, 0.0, 0.0).abs().clamp(
        min=least
    ).log2().floor().exp2()


def _spread_over(
    blocks: torch.Tensor, codes: torch.Tensor, otherwise: float
) -> torch.Tensor | float:
    """Repeat each block's value over its codes. If they do not tile, give `otherwise`."""
    blocks = blocks.reshape(*blocks.shape, *[1] * (codes.ndim - blocks.ndim)).to(codes.device)
    sizes = list(zip(codes.shape, blocks.shape, strict=False))
    if blocks.ndim != codes.ndim or any(not count or size % count for size, count in sizes):
        return otherwise
    for axis, (size, count) in enumerate(sizes):
        blocks = blocks.repeat_interleave(size // count, axis) if count > 1 else blocks
    return blocks
