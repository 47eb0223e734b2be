"""The two benchmarks' own tests of a result."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import LargestErrors
from pytest_kernopt.harness.spec import Inputs
from pytest_kernopt.harness.tensors.bits import PACKED_FP4, chunks, same_bits
from pytest_kernopt.harness.tensors.pairing import OUTPUT, Pair, pair_up
from pytest_kernopt.problems.definitions.schema import DefinedProblem, Workload, WorkloadTolerance

_MOE_SHARE = 0.95
_TINY = 1e-8


@dataclass
class BenchmarksCheck:
    """A workload's tolerance, as a problem's own check."""

    problem: DefinedProblem
    workload: Workload
    # These go on the case's record. The first result that is judged is the candidate's.
    facts: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._adds_up = self.workload.tolerance is not None or not self.problem.is_flashinfers
        share = _MOE_SHARE if self.problem.definition.op_type == "moe" else 1.0
        flashinfers = WorkloadTolerance(required_matched_ratio=share, allow_negative_inf=True)
        default = WorkloadTolerance() if self._adds_up else flashinfers
        self._limits = self.workload.tolerance or default

    def __call__(self, inputs: Inputs, output: Any, expected: Any) -> str | None:
        """Return what the benchmark would have against an output, or None."""
        pairing = pair_up({OUTPUT: output}, {OUTPUT: expected}, convert=True)
        if faults := pairing.misfits + pairing.odd_forms:
            return faults[0]
        verdicts = list(map(self._judge, pairing.pairs))
        errors = [own for _, own in verdicts]
        largest = LargestErrors(
            max(one.absolute for one in errors), max(one.relative for one in errors)
        )
        is_first = self.facts.setdefault("largest_errors", largest) is largest
        complaint = next((said for said, _ in verdicts if said), None)
        if complaint and is_first and self.problem.definition.op_type == "sampling":
            raise SetupError(
                "a sampling op draws its own numbers, so no tolerance can judge it. Write a test "
                "that passes check(compare=...) a test of its distribution."
            )
        return complaint

    def _judge(self, pair: Pair) -> tuple[str | None, LargestErrors]:
        limits, wrong, not_finite, absolute, relative = self._limits, 0, 0, 0.0, 0.0
        if pair.expected.dtype == PACKED_FP4 or not pair.expected.numel():
            is_same = same_bits(pair.actual, pair.expected)
            return None if is_same else f"{pair.name} has other codes", LargestErrors(0.0, 0.0)
        floor = (limits.max_atol if self._adds_up else 0) or _TINY
        for actual, expected in chunks(pair.actual, pair.expected):
            wide = (
                torch.float32
                if expected.is_floating_point() and expected.itemsize < 8
                else torch.float64
            )
            actual, expected = actual.detach().to(wide), expected.detach().to(wide)
            error, size = (actual - expected).abs(), expected.abs()
            if limits.allow_negative_inf:
                error[(actual == -math.inf) & (expected == -math.inf)] = 0
            not_finite += int((~error.isfinite()).count_nonzero())
            allowed = limits.max_rtol * size
            allowed = allowed + limits.max_atol if self._adds_up else allowed.clamp(limits.max_atol)
            wrong += int((error > allowed).count_nonzero())
            absolute = max(absolute, float(error.nan_to_num(0, 0).max()))
            relative = max(relative, float((error / size.clamp(floor)).nan_to_num(0, 0).max()))
        complaint = self._complaint(pair, wrong, not_finite, absolute)
        return complaint, LargestErrors(absolute, relative)

    def _complaint(self, pair: Pair, wrong: int, not_finite: int, largest: float) -> str | None:
        limits, total = self._limits, pair.expected.numel()
        given = limits.required_matched_ratio
        share = limits.required_match_ratio if given is None else given
        if not_finite:
            return f"{not_finite:,} elements of {pair.name}, or the reference's, are not finite"
        if 1 - wrong / total < share:
            return (
                f"{wrong:,} of {total:,} elements of {pair.name} are outside "
                f"atol={limits.max_atol:g}, rtol={limits.max_rtol:g}; "
                f"{100 * share:g}% must be within"
            )
        if limits.max_error_cap is not None and largest > limits.max_error_cap:
            return f"{pair.name} is off by {largest:.3g}; max_error_cap is {limits.max_error_cap:g}"
        return None
