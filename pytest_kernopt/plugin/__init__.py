"""The plugin itself, which declares options and fixtures and picks this process's role.

Every pytest run imports this file, so the rest of the package loads only once a test needs it.
"""

import functools
import itertools
import os
import sys
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import pytest

import pytest_kernopt.hookspecs as hookspecs
from pytest_kernopt.plugin import internals, options
from pytest_kernopt.plugin.fixtures import *  # noqa: F403

# This is sys.path as it was before collection added the tests' folders.
_SYS_PATH = pytest.StashKey[list[str]]()


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_kernopt_checks() -> Iterable[type]:
    from pytest_kernopt.harness.checks import built_in_checks

    return built_in_checks()


def pytest_kernopt_formats() -> Iterable[type]:
    from pytest_kernopt.problems.formats import built_in_formats

    return built_in_formats()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    internals.stop_rewriting_our_modules(pluginmanager)
    # If a conftest.py loads the plugin, it is too late to rewrite the arguments.
    is_late = any(name.endswith("conftest.py") for name, _ in pluginmanager.list_name_plugin())
    options.declare(parser, with_short_names=is_late)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, args: list[str], parser: pytest.Parser
) -> Generator[None]:
    """Rewrite `--kernel`, `--ncu` and the short forms into options that pytest knows."""
    early_config.stash[options.ENVIRONMENT] = dict(os.environ)
    # pytest has taken the value of an option that it does not know for a path with tests.
    paths = early_config.known_args_namespace.file_or_dir
    for arg, value in itertools.pairwise(args):
        if arg == "--kernel" and value in paths:
            paths.remove(value)
    result = yield
    # Only now are the conftest files' options known.
    args[:] = options.spelled_out(args, early_config, parser)
    if any(arg.partition("=")[0] == options.KERNEL for arg in args):
        _expand_short_forms(early_config, args, parser)
    return result


def _expand_short_forms(config: pytest.Config, args: list[str], parser: pytest.Parser) -> None:
    from pytest_kernopt.plugin import configuration, extensions, kernel_files
    from pytest_kernopt.problems.format import fits_a_format

    with configuration.as_usage_error():
        fits = functools.partial(fits_a_format, extensions.known_formats(config))
    args[:] = kernel_files.gather_kernels(args, config.getini("python_files"), fits)
    args[:] = kernel_files.expand_options(args)
    args[:] = kernel_files.expand_dimensions(args, parser.parse_known_and_unknown_args(args)[1])


@pytest.hookimpl(specname="pytest_configure", tryfirst=True)
def pytest_configure_warnings(config: pytest.Config) -> None:
    """Silence pytest-benchmark before 5.3, since kernels are timed under xdist all the same."""
    if config.option.kernopt_kernel:
        internals.ignore_warning(config, "Benchmarks are automatically disabled")


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for marker in options.MARKERS:
        config.addinivalue_line("markers", marker)
    config.stash[_SYS_PATH] = list(sys.path)
    option = config.option
    flags = (
        option.kernopt_ncu,
        option.kernopt_sanitize,
        option.kernopt_no_isolation,
        option.kernopt_under_ncu,
        option.kernopt_digest,
        option.kernopt_sweep,
    )
    values = (
        option.kernopt_kernel,
        option.kernopt_baseline,
        option.kernopt_csv,
        option.kernopt_plot,
        option.kernopt_max_regression,
        option.kernopt_max_memory_regression,
    )
    if any(flags) or any(value is not None for value in values):
        _take_role(config)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "shape" in metafunc.fixturenames and internals.needs_shapes(metafunc):
        from pytest_kernopt.plugin.markers import parametrize_shapes

        parametrize_shapes(metafunc)
    if metafunc.config.option.kernopt_kernel and internals.uses_our_fixture(
        metafunc.definition, "kernel"
    ):
        from pytest_kernopt.plugin.markers import parametrize_kernels

        parametrize_kernels(metafunc)


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """Skip a cached build's link to its source's folder, which pytest would follow in circles."""
    if not collection_path.is_symlink():
        return None
    from pytest_kernopt.core import cache

    names = collection_path.parent.parent.name, collection_path.name
    return names == (cache.CUDA_BUILDS, cache.SOURCE_LINK) or None


def pytest_itemcollected(item: pytest.Item) -> None:
    if options.is_kernel_test(item):
        _take_role(item.config)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """Pass a node's finished test to xdist's coordinator.

    That process collects nothing, so this may be the first that it sees of the plugin.
    """
    if hasattr(report, "node") and (sent := report.__dict__.pop(options.XDIST_KEY, None)):
        _take_role(report.node.config).take_test(report.node, sent)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Pass on what an xdist node sent at its end: a usage error, or its report."""
    sent = getattr(node, "workeroutput", {}).pop(options.XDIST_KEY, {})
    if "refusal" in sent:
        raise pytest.UsageError(sent["refusal"])
    if sent:
        _take_role(node.config).take_report(node, sent)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_benchmark_compare_machine_info(compared_benchmark: dict[str, Any]) -> None:
    """Drop the saved device. Ours is not known yet, so each row's is compared once it is timed."""
    compared_benchmark["machine_info"].pop(options.MACHINE_INFO_KEY, None)


def _take_role(config: pytest.Config) -> Any:
    """Become the controller or xdist's coordinator, unless this process was started as a worker."""
    plugins = config.pluginmanager
    if not plugins.has_plugin(options.ROLE) and not config.option.help:
        from pytest_kernopt.plugin.xdist import is_coordinator

        if is_coordinator(config):
            from pytest_kernopt.plugin.coordinator import Coordinator

            plugins.register(Coordinator(config), options.ROLE)
        else:
            from pytest_kernopt.plugin.controller import Controller

            plugins.register(Controller(config, config.stash[_SYS_PATH]), options.ROLE)
    return plugins.get_plugin(options.ROLE)
