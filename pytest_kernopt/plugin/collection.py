"""Chooses the tests of `--kernel`: those named, else those beside it, else built-in ones."""

import re
from collections.abc import Iterator
from pathlib import Path

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.sources import read_source
from pytest_kernopt.plugin import internals, markers
from pytest_kernopt.plugin.configuration import as_usage_error, settings_of

_SAW_KERNEL_TEST = pytest.StashKey[bool]()


def uses_kernel(item: pytest.Item) -> bool:
    """Return whether a test uses the plugin's `kernel` fixture."""
    return internals.uses_our_fixture(item, "kernel")


class BuiltinTests(internals.InstalledModule):
    """The built-in tests, which are collected only if no test beside the kernel uses it.

    They stand at the problem's file, so that their ids do not change with the candidate's name.
    """

    module_name = "pytest_kernopt.plugin.builtin_tests"

    def collect(self) -> list[pytest.Item | pytest.Collector]:
        if _SAW_KERNEL_TEST in self.config.stash:
            return []
        # pytest leaves a skipped item in place of an empty list of shapes.
        return [
            node
            for node in super().collect()
            if isinstance(node, pytest.Item)
            and (markers.shape_param(node) is not None or not hasattr(node, "callspec"))
        ]


class LoneKernel(pytest.File):
    """The parent of the built-in tests for a kernel that has no problem file to name them after."""

    def collect(self) -> Iterator[pytest.Collector]:
        yield _make_collector(BuiltinTests, self, self.path.with_name("kernopt"))


class KernelCollection:
    """The collection hooks of a session with `--kernel`, in the controller and in the worker."""

    def __init__(self, config: pytest.Config, kernel: Path) -> None:
        problem = markers.problem_of(config, kernel, settings_of(config).ref)
        self._kernel = kernel
        self._builtin_path = problem.task_file or problem.reference or kernel
        self._chose_paths = False

    def find_tests(self, config: pytest.Config) -> None:
        """Put the tests beside the kernel in place of `testpaths`, unless paths were given."""
        if config.args_source is not pytest.Config.ArgsSource.ARGS:
            self._chose_paths = True
            config.args = [str(path) for path in (*self._test_files(config), self._builtin_path)]

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.File | None:
        # For a .py file pytest asks pytest_pycollect_makemodule.
        return None if file_path.suffix == ".py" else self._builtin_tests(file_path, parent)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(
        self, module_path: Path, parent: pytest.Collector
    ) -> pytest.File | None:
        return self._builtin_tests(module_path, parent)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self._chose_paths and uses_kernel(item) and not item.getparent(BuiltinTests):
            item.config.stash[_SAW_KERNEL_TEST] = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        if session.testsfailed:
            return
        with as_usage_error(config):
            if error := config.stash.get(markers.COLLECTION_ERROR, None):
                raise error
            if not any(map(uses_kernel, items)):
                raise SetupError(
                    "none of these tests uses the `kernel` fixture, so --kernel would do nothing. "
                    "Name no test path to run the built-in tests."
                )
        if self._chose_paths and (others := [item for item in items if not uses_kernel(item)]):
            config.hook.pytest_deselected(items=others)
            items[:] = filter(uses_kernel, items)

    def _builtin_tests(self, path: Path, parent: pytest.Collector) -> pytest.File | None:
        if path != self._builtin_path or not parent.session.isinitpath(path):
            return None
        kind = LoneKernel if path == self._kernel else BuiltinTests
        return _make_collector(kind, parent, path)

    def _test_files(self, config: pytest.Config) -> list[Path]:
        """Return the test files beside the kernel that may be using the fixture."""
        folder = self._kernel.parent
        files = [
            path
            for path in sorted(folder.glob("*.py"))
            if path not in (self._kernel, self._builtin_path)
            and any(map(path.match, config.getini("python_files")))
        ]
        conftests = filter(Path.is_file, (above / "conftest.py" for above in self._kernel.parents))
        if any(map(_mentions_kernel, conftests)):
            return files
        return list(filter(_mentions_kernel, files))


def _make_collector(kind: type[pytest.File], parent: pytest.Collector, path: Path) -> pytest.File:
    if path.is_relative_to(parent.config.rootpath):
        return kind.from_parent(parent, path=path)
    return kind.from_parent(parent, path=path, nodeid=path.name)  # pytest's would be empty.


def _mentions_kernel(path: Path) -> bool:
    return re.search(rb"\bkernel\b", read_source(path)) is not None
