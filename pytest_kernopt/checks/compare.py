"""Comparing a candidate's output with the reference's."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from pytest_kernopt.base.settings import Tolerance
from pytest_kernopt.checks.locate import describe_region

# Bounds the float64 copies that a comparison makes.
_CHUNK = 1 << 23

# By the width of a real number, in bytes; bfloat16 has the precision of neither neighbour.
_DEFAULTS = {
    8: Tolerance(1e-7, 1e-7),
    4: Tolerance(1e-4, 1e-4),
    2: Tolerance(1e-3, 2e-3),
    1: Tolerance(1e-2, 0.25),
}
_BFLOAT16 = Tolerance(1e-2, 1.6e-2)


def differences(
    actual: Any, expected: Any, tolerance: Tolerance, name: str = "output"
) -> list[str]:
    """A paragraph for each part of `actual` that differs from `expected`."""
    if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        return _tensor_differences(actual.detach(), expected.detach(), tolerance, name)
    if actual is expected:  # A module or a handle among the inputs.
        return []
    if any(_both(kind, actual, expected) for kind in (np.ndarray, (numbers.Number, np.generic))):
        pair = (torch.from_numpy(np.array(value)) for value in (actual, expected))
        return differences(next(pair), next(pair), tolerance, name)
    if _both((tuple, list), actual, expected):
        if len(actual) != len(expected):
            return [f"{name} has {len(actual)} items; the reference's has {len(expected)}"]
        keys: Any = range(len(expected))
    elif _both(Mapping, actual, expected):
        if actual.keys() != expected.keys():
            return [f"{name} has the keys {list(actual)}; the reference's has {list(expected)}"]
        keys = expected.keys()
    elif type(actual) is not type(expected):
        hint = ". Does the candidate return its output?" if actual is None else ""
        return [f"{name} is {_kind(actual)}; the reference's is {_kind(expected)}{hint}"]
    elif hasattr(expected, "__dict__") and vars(expected):
        return differences(vars(actual), vars(expected), tolerance, name)
    else:
        return [] if actual == expected else [f"{name} is {actual!r}, not {expected!r}"]
    return [
        difference
        for key in keys
        for difference in differences(actual[key], expected[key], tolerance, f"{name}[{key!r}]")
    ]


def default_tolerance(dtype: torch.dtype) -> Tolerance:
    if dtype == torch.bfloat16:
        return _BFLOAT16
    if dtype.is_complex:
        return _DEFAULTS[dtype.itemsize // 2]
    return _DEFAULTS[dtype.itemsize] if dtype.is_floating_point else Tolerance(0.0, 0.0)


def _both(kind: Any, actual: Any, expected: Any) -> bool:
    return isinstance(actual, kind) and isinstance(expected, kind)


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _tensor_differences(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, name: str
) -> list[str]:
    for trait, ours, theirs in (
        ("shape", list(actual.shape), list(expected.shape)),
        ("dtype", actual.dtype, expected.dtype),
        ("device", actual.device, expected.device),
    ):
        if ours != theirs:
            return [f"{name} has {trait} {ours}; the reference's has {theirs}"]

    # A tolerance is meant for the floating-point outputs; indices beside them stay exact.
    inexact = expected.is_floating_point() or expected.is_complex()
    tolerance = (tolerance if inexact else Tolerance()).over(default_tolerance(expected.dtype))
    wrong = torch.empty(expected.numel(), dtype=torch.bool, device=expected.device)
    for part, got, want in _chunks(actual, expected):
        if inexact:
            atol, rtol = tolerance.atol or 0.0, tolerance.rtol or 0.0
            wrong[part] = ~torch.isclose(_widen(got), _widen(want), rtol, atol, equal_nan=True)
        else:
            wrong[part] = got != want
    if not wrong.any():
        return []
    return [_describe(name, actual, expected, wrong, tolerance)]


def _chunks(
    actual: torch.Tensor, expected: torch.Tensor
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    for start in range(0, len(expected), _CHUNK):
        part = slice(start, start + _CHUNK)
        yield part, actual[part], expected[part]


def _widen(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _describe(
    name: str,
    actual: torch.Tensor,
    expected: torch.Tensor,
    wrong: torch.Tensor,
    tolerance: Tolerance,
) -> str:
    worst_error, worst_at, nans, zeros = -1.0, 0, 0, 0
    for part, got, want in _chunks(actual, expected):
        got, want = _widen(got), _widen(want)
        errors = (got - want).abs().nan_to_num(math.inf, math.inf).where(wrong[part], -1.0)
        if (error := float(errors.max())) > worst_error:
            worst_error, worst_at = error, part.start + int(errors.argmax())
        nans += int((got.isnan() & wrong[part]).count_nonzero())
        zeros += int(((got == 0) & wrong[part]).count_nonzero())

    count, total = int(wrong.count_nonzero()), wrong.numel()
    index = tuple(int(i) for i in np.unravel_index(worst_at, tuple(expected.shape)))
    got_value, want_value = (_number(tensor[index].item()) for tensor in (actual, expected))
    place = f" at {list(index)}" if index else ""
    dtype = str(expected.dtype).removeprefix("torch.")
    lines = [
        f"{count:,} of {total:,} elements differ ({100 * count / total:.3g}%) "
        f"in {name} ({dtype}, shape {list(expected.shape)})",
        f"  worst error: {worst_error:.3g}{place}: got {got_value}, expected {want_value}",
    ]
    if total > 1:
        lines.append(f"  where: {describe_region(wrong.reshape(expected.shape))}")
    if nans:
        lines.append(f"  {nans:,} of them are NaN")
    elif zeros == count:
        lines.append("  all of them are zero: were they written?")
    lines.append(f"  allowed: {tolerance}")
    return "\n".join(lines)


def _number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.8g}"
