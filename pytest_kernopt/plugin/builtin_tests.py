"""The tests that `--kernel` runs when the kernel has none beside it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

# Imported so that they win over a project's own fixtures of these names.
from pytest_kernopt.plugin.fixtures import kernel, shape  # noqa: F401

if TYPE_CHECKING:
    from pytest_kernopt.harness.case import Case


@pytest.mark.shapes("tests")
def test_check(kernel: Case) -> None:  # noqa: F811
    kernel.check()


@pytest.mark.shapes("benchmarks")
@pytest.mark.ncu(shapes="last")
def test_benchmark(kernel: Case) -> None:  # noqa: F811
    kernel.benchmark()
