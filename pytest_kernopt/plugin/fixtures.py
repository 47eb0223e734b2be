"""The fixtures. Their work is done in modules that are imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from pytest_kernopt.plugin.options import EXECUTION, is_kernel_test

if TYPE_CHECKING:
    from pytest_kernopt.harness.case import Case
    from pytest_kernopt.plugin.worker.cases import Cases, Kernopt
    from pytest_kernopt.problems.request import Reference

__all__ = ["_kernopt_cases", "kernel", "kernopt", "reference", "shape"]


@pytest.fixture
def _kernopt_cases(request: pytest.FixtureRequest) -> Cases:
    """Return the test's cases. Depending on this fixture is what makes a test a kernel test."""
    execution = request.config.pluginmanager.get_plugin(EXECUTION)
    if execution is None or not is_kernel_test(request.node):
        pytest.fail(
            "kernopt must see at collection that a test needs it. Name the `kernel`, `reference` "
            "or `kernopt` fixture as an argument or in usefixtures, not only in getfixturevalue.",
            pytrace=False,
        )
    cases: Cases = execution.cases(request.node)
    return cases


@pytest.fixture
def shape(request: pytest.FixtureRequest) -> dict[str, Any]:
    """Return the test's dimensions as a dict, from its `shapes` marker or its problem."""
    from pytest_kernopt.plugin.markers import shape_of

    return shape_of(request)


@pytest.fixture
def kernel(shape: dict[str, Any], _kernopt_cases: Cases) -> Case:
    """Return the candidate on the test's shape. Call it, `check()` it or `benchmark()` it."""
    return _kernopt_cases.kernel(shape)


@pytest.fixture
def reference(_kernopt_cases: Cases) -> Reference:
    """Return the problem's reference. Call it, or use its module's names, as `generate_input`."""
    return _kernopt_cases.reference()


@pytest.fixture
def kernopt(_kernopt_cases: Cases) -> Kernopt:
    """Check and time functions that a project already has, through `kernopt.case(...)`."""
    from pytest_kernopt.plugin.worker.cases import Kernopt

    return Kernopt(_kernopt_cases)
