"""The comparison that asks only for a share of the elements to match."""

import numbers
from typing import Any

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import Allowance, Tolerance
from pytest_kernopt.harness.comparisons.calling import Comparison, pairs_of, tolerance_for
from pytest_kernopt.harness.tensors.compare import count_non_finite, count_wrong, describe


def matching(share: float, *, atol: Allowance = None, rtol: Allowance = None) -> Comparison:
    """Return a comparison that passes if enough of each output's elements are within tolerance.

    The others may hold any finite value. It suits a threshold, which a rounding can tip.

    Args:
        share: The least share of matching elements, such as 0.999.
        atol: The absolute tolerance, in place of the dtype's default at the output's scale.
        rtol: The relative tolerance, in place of the dtype's default.
    """
    if not isinstance(share, numbers.Real) or not 0 < float(share) <= 1:
        raise SetupError(f"share is {share!r:.60}. Give a number above 0 and up to 1, as 0.999.")
    declared = Tolerance.checked(atol, rtol)

    def compare(actual: Any, expected: Any, /, *inputs: Any, **named: Any) -> None:
        for pair in pairs_of(actual, expected):
            if count := count_non_finite(pair):
                raise AssertionError(f"{count:,} elements of {pair.name} are NaN or infinite")
            tolerance, total = tolerance_for(pair, declared), pair.expected.numel()
            matches = total - count_wrong(pair.actual, pair.expected, tolerance)
            if total and matches / total < share:
                allowed = f"{tolerance:.3g}, for {100 * share:g}% of the elements"
                raise AssertionError(describe(pair, tolerance, allowed))

    return compare
