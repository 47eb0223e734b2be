"""The controller: the pytest process that the user started. It leads the session's steps."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import pytest

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.records import Device
from pytest_kernopt.device.gpu import open_device
from pytest_kernopt.isolation.worker import Worker
from pytest_kernopt.pytest_side import benchmarks, markers, options
from pytest_kernopt.pytest_side.collection import KernelCollection
from pytest_kernopt.pytest_side.configuration import as_usage_error, settings_of
from pytest_kernopt.pytest_side.fixtures import is_kernel_test
from pytest_kernopt.pytest_side.isolated import IsolatedRunner
from pytest_kernopt.pytest_side.ledger import Ledger
from pytest_kernopt.pytest_side.preflight import SessionPreflight
from pytest_kernopt.pytest_side.terminal import Terminal

if TYPE_CHECKING:
    from pytest_kernopt.pytest_side.conclusion import Conclusion


class Controller:
    def __init__(self, config: pytest.Config, sys_path: Sequence[str]) -> None:
        self._config = config
        self._sys_path = sys_path
        self._ledger = Ledger(config)
        self._terminal = Terminal(config, self._ledger)
        self._runner: IsolatedRunner | None = None
        self._conclusion: Conclusion | None = None
        self._callers_error = sys.exc_info()[1]  # pytest.main may be called in an except block.
        config.pluginmanager.register(self._ledger)
        config.pluginmanager.register(self._terminal)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Not reached by a suite with no option of ours: there we join during collection."""
        config = self._config
        with as_usage_error():
            settings = settings_of(config)
            self._preflight.check_files()
            if settings.home:
                collection = KernelCollection(config, settings.home)
                collection.find_tests(config)
                config.pluginmanager.register(collection)
            if config.option.collectonly:
                return
            runs_tests = not config.pluginmanager.has_plugin("dsession")
            if runs_tests and settings.isolate and settings.kernel:
                self._isolated_runner().worker()  # It imports torch while we check and collect.
            self._preflight.check_tools()
            if runs_tests and not settings.isolate:
                self._device()  # Before a test file can import Triton.

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config = self._config
        stops_here = session.testsfailed and not config.option.continue_on_collection_errors
        # pytest calls this hook also while an error in collection is on its way out.
        if config.option.collectonly or stops_here or sys.exc_info()[1] is not self._callers_error:
            return
        items = list(filter(is_kernel_test, session.items))
        with as_usage_error():
            settings = settings_of(config)
            if settings.ncu and session.items and not list(filter(markers.wants_profile, items)):
                raise SetupError(
                    "--ncu has nothing to profile: no selected kernel test is marked "
                    "@pytest.mark.ncu. The built-in tests mark the last benchmark shape."
                )
            if items:
                self._prepare(items)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        stops_at_once = settings_of(self._config).kernel and not self._lacks_required_gpu()
        if self._ledger.setup_failed and stops_at_once:
            session = next(iter(self._ledger.tests)).session
            session.shouldfail = "kernopt: the problem or the machine is at fault, not the kernel"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            result = yield
        except session.Failed:  # As with -x. After Ctrl-C nothing is recorded.
            self._conclude(ncu=None)
            raise
        if self._conclusion is not None and not self._ledger.setup_failed:
            self._conclusion.duel(self._worker_for_duels)
        self._conclude(self._preflight.ncu)
        return result

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        ran_to_the_end = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if self._ledger.setup_failed and ran_to_the_end:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if (
            self._conclusion
            and self._preflight.why_no_counters
            and exitstatus == pytest.ExitCode.OK
        ):
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _prepare(self, items: list[pytest.Item]) -> None:
        settings = settings_of(self._config)
        if settings.isolate:
            self._isolated_runner().plan(items)
        # Imported only now, while the worker is busy importing torch.
        from pytest_kernopt.pytest_side.conclusion import Conclusion

        report = self._preflight.check_device(self._device)
        device, lines = self._device(), self._terminal.closing_lines
        if not device.why_not_on_gpu:
            lines += [f"note: {c.name}: {c.detail}" for c in report.checks if c.status == "warning"]
        if why_not := self._preflight.why_no_counters:
            self._terminal.progress(f"kernopt: going on without a profile. {why_not}\n")
            lines.append(f"NOT PROFILED: {why_not}")
        if self._lacks_required_gpu():
            self._ledger.setup_failed = True
            lines.append(
                f"NOT ACCEPTED: --kernopt-require-gpu is given, and {device.why_not_on_gpu}"
            )
        self._conclusion = Conclusion(
            self._config, items, device, report, self._ledger, self._terminal
        )

    @functools.cached_property
    def _preflight(self) -> SessionPreflight:
        return SessionPreflight(self._config)

    def _lacks_required_gpu(self) -> bool:
        device = self._ledger.device
        return bool(settings_of(self._config).require_gpu and device and device.why_not_on_gpu)

    def _isolated_runner(self) -> IsolatedRunner:
        if self._runner is None:
            self._runner = IsolatedRunner(self._config, self._sys_path)
            self._config.pluginmanager.register(self._runner)
        return self._runner

    def _worker_for_duels(self) -> Worker:
        """Also with no isolation: an earlier iteration must not crash this process."""
        self._runner = self._runner or IsolatedRunner(self._config, self._sys_path)
        return self._runner.worker()

    def _device(self) -> Device:
        if self._ledger.device is None:
            settings = settings_of(self._config)
            if settings.isolate:
                self._ledger.device = self._isolated_runner().worker().device()
            else:
                self._ledger.device = self._run_in_this_process()
        return self._ledger.device

    def _run_in_this_process(self) -> Device:
        settings = settings_of(self._config)
        compiles = "triton" in sys.modules and "TRITON_INTERPRET" not in os.environ
        device = open_device(settings.gpu)
        # They import torch, which must wait until the device is chosen.
        from pytest_kernopt.pytest_side.execution import Execution
        from pytest_kernopt.runtime import Runtime

        if compiles and device.interpreter:
            self._terminal.closing_lines.append(
                "Triton was imported too early to be interpreted: set TRITON_INTERPRET=1"
            )
        why_not_timed = benchmarks.why_not_timed(self._config)
        execution = Execution(Runtime(device, settings.timer), why_not_timed, is_worker=False)
        self._config.pluginmanager.register(execution, options.EXECUTION)
        return device

    def _conclude(self, ncu: str | None) -> None:
        if self._runner is not None:
            self._runner.stop()
        if self._conclusion is not None:
            if ncu is not None:
                self._conclusion.profile(ncu, self._sys_path)
            self._conclusion.finish()
