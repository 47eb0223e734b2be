"""The `outputs` check: a result of another form, and NaN that a problem's own check passes."""

import math

from pytest_kernopt.harness.check import Check
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.comparer import Comparer
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.tensors.bits import filled_like, is_inexact
from pytest_kernopt.harness.tensors.compare import count_non_finite
from pytest_kernopt.harness.tensors.pairing import OutputMap, Pair, leaves


class Outputs(Check):
    name = "outputs"
    order = 40
    remedy = "return plain tensors, with the reference's structure, shapes, dtypes and devices"
    _own_check_passes_nan = False

    def before_comparison(
        self, comparer: Comparer, inputs: InputSet, result: OutputMap, expected: OutputMap
    ) -> None:
        pairing = comparer.pair(inputs, result, expected, convert=False)
        if odd := pairing.misfits + pairing.odd_forms:
            self.fail("\n".join(odd))

    def after_comparison(self, comparer: Comparer, inputs: InputSet, pairs: list[Pair]) -> None:
        for pair in pairs:
            if self._own_check_passes_nan and (count := count_non_finite(pair)):
                self.fail(
                    f"{count:,} elements of {pair.name} are NaN or infinite where the "
                    f"reference's are not, which {comparer.own_check_name} lets through",
                    "look for an overflow, a division by zero, or unwritten elements",
                )

    def make_calls(self, checker: Checker) -> None:
        """Try NaN on the problem's own check, since `error > tolerance` is false for it."""
        comparer, first = checker.comparer, checker.first
        if not (checker.compares_values and comparer.uses_own_check):
            return
        with checker.optional(self, f"trying NaN on {comparer.own_check_name}"):
            self._own_check_passes_nan = any(
                comparer.would_accept(first, name, filled_like(pair.expected, math.nan))
                for name, pair in leaves(checker.reference_results.expected(first)).items()
                if pair.expected.numel() and is_inexact(pair.expected)
            )
            if self._own_check_passes_nan:
                checker.compare_again()
