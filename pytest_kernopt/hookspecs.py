"""The hooks by which a conftest.py or a plugin extends pytest-kernopt. See docs/extending.md."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_kernopt.harness.check import Check
    from pytest_kernopt.harness.result import Result
    from pytest_kernopt.problems.format import Format


@pytest.hookspec
def pytest_kernopt_checks(config: pytest.Config) -> Iterable[type[Check]] | None:
    """Return subclasses of `Check`. It is called in the process that runs kernel tests.

    Args:
        config: That process's configuration.
    """


@pytest.hookspec
def pytest_kernopt_formats(config: pytest.Config) -> Iterable[type[Format]] | None:
    """Return subclasses of `Format`. It is called in every process, so it should not import torch.

    Args:
        config: The process's configuration.
    """


@pytest.hookspec
def pytest_kernopt_result(config: pytest.Config, nodeid: str, outcome: str, result: Result) -> None:
    """Take one case's final result. It is called at the end, in the pytest that you started.

    Args:
        config: That process's configuration.
        nodeid: The test that made the case.
        outcome: "passed", "failed" or "skipped", as a run records that test. A test that only the
            gate or --kernopt-strict failed has "passed", since its kernel is right.
        result: What is known of the case. Look at `result.timed` before reading a time.
    """
