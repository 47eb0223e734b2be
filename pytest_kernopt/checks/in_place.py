"""Comparing outputs that are written in place, among the arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from pytest_kernopt.base.settings import Tolerance
from pytest_kernopt.checks.compare import differences

Arguments = Mapping[str, Any]

_EXACT = Tolerance(0, 0)
# The default that files of these contracts were written for.
_FLOAT32 = Tolerance(1e-4, 1e-3)


def versions(arguments: Arguments) -> dict[str, int]:
    """torch's count of the writes to each tensor, which also sees those that change nothing."""
    tensors = {name: each for name, each in arguments.items() if isinstance(each, torch.Tensor)}
    return {name: each._version for name, each in tensors.items()}


def written(before: Arguments, versions_before: Mapping[str, int], after: Arguments) -> list[str]:
    return [
        name
        for name, version in versions(after).items()
        if version != versions_before[name] or differences(after[name], before[name], _EXACT)
    ]


def output_differences(
    name: str, before: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor, asked: Tolerance
) -> list[str]:
    tolerance = asked.over(_FLOAT32) if expected.dtype == torch.float32 else asked
    faults = differences(actual, expected, tolerance, name)
    if faults and not differences(actual, before, _EXACT):
        faults.append(f"  the candidate left {name} as it was: did its kernel run?")
    elif faults and not differences(expected, before, _EXACT):
        faults.append(f"  the reference leaves {name} as it was")
    return faults
