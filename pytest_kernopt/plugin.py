"""The entry point: declares options and fixtures, and picks this process's role.

Every pytest run imports this file, so the rest of the package loads only once a test needs it.
"""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import Any

import pytest

from pytest_kernopt.pytest_side import internals, options
from pytest_kernopt.pytest_side.fixtures import *  # noqa: F403
from pytest_kernopt.pytest_side.fixtures import is_kernel_test

# As it is before collection adds the tests' folders.
_SYS_PATH = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(args: list[str], parser: pytest.Parser) -> Generator[None]:
    if not any(arg.partition("=")[0] == "--kernel" for arg in args):
        return (yield)
    from pytest_kernopt.pytest_side import short_forms

    args[:] = short_forms.expand_options(args)
    result = yield
    # Only now are the conftest files' options known, so that the rest can be dimensions.
    args[:] = short_forms.expand_dimensions(args, parser.parse_known_and_unknown_args(args)[1])
    return result


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for marker in options.MARKERS:
        config.addinivalue_line("markers", marker)
    config.stash[_SYS_PATH] = list(sys.path)
    asked = config.option
    flags = (asked.kernopt_ncu, asked.kernopt_sanitize, asked.kernopt_no_isolation)
    if asked.kernopt_kernel is not None or any(flags) or asked.kernopt_under_ncu:
        _take_role(config)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "shape" in metafunc.fixturenames and internals.needs_shapes(metafunc):
        from pytest_kernopt.pytest_side.markers import parametrize_shapes

        parametrize_shapes(metafunc)


def pytest_itemcollected(item: pytest.Item) -> None:
    if is_kernel_test(item):
        _take_role(item.config)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_benchmark_compare_machine_info(compared_benchmark: dict[str, Any]) -> None:
    """No device is known this early, so each row's is compared instead, once it is timed."""
    compared_benchmark["machine_info"].pop(options.MACHINE_INFO_KEY, None)


def _take_role(config: pytest.Config) -> None:
    """Become the controller, unless this process was started as a worker."""
    if not config.pluginmanager.has_plugin(options.ROLE) and not config.option.help:
        from pytest_kernopt.pytest_side.controller import Controller

        config.pluginmanager.register(Controller(config, config.stash[_SYS_PATH]), options.ROLE)
