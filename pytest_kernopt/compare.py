"""Comparisons for problems with more than one right answer. Each returns a function for `compare=`.

docs/comparisons.md describes them.
"""

from pytest_kernopt.harness.comparisons.distribution import distribution
from pytest_kernopt.harness.comparisons.matching import matching
from pytest_kernopt.harness.comparisons.quantised import quantised
from pytest_kernopt.harness.comparisons.ties import ties

__all__ = ["distribution", "matching", "quantised", "ties"]
