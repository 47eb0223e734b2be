"""A session's preflight, which ends the session at the first step that it cannot do without."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Device
from pytest_kernopt.plugin import kernel_files
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.worker import remote
from pytest_kernopt.profiling.preflight import COUNTERS, Inspection
from pytest_kernopt.profiling.report import Preflight
from pytest_kernopt.runs.history.layout import RUNS


class SessionPreflight:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = settings_of(config)
        self._inspection = Inspection(
            self._settings, waiting=lambda: remote.telling_of_wait(config)
        )

    @property
    def ncu(self) -> str | None:
        return None if self.why_no_counters else self._inspection.ncu

    @property
    def why_no_counters(self) -> str | None:
        """The one failure that does not stop a session, which still has figures to give."""
        failed = (each for each in self._inspection.report.checks if each.status == "failed")
        return next((each.detail for each in failed if each.name == COUNTERS), None)

    def check_files(self) -> None:
        self._inspection.check_files(as_pair=self._settings.ref is not None)
        self._stop_unless_ready()
        if self._settings.kernels:
            kernel_files.check_together(self._settings.every_kernel, self._settings.ref)
        if self._settings.sanitize and not self._settings.isolate:
            raise SetupError("--kernopt-sanitize needs worker processes. Leave isolation on.")

    def check_tools(self) -> None:
        self._inspection.check_tools()
        self._stop_unless_ready()

    def check_device(self, open_device: Callable[[], Device]) -> Preflight:
        # Under --kernopt-require-gpu the tests still run, so that each can say what it needs.
        self._inspection.check_device(open_device, is_required=False)
        self._stop_unless_ready()
        return self._inspection.report

    def _stop_unless_ready(self) -> None:
        report, settings = self._inspection.report, self._settings
        failures = [check.detail for check in report.checks if check.status == "failed"]
        if failures in ([], [self.why_no_counters]):
            return
        is_recorded = settings.record and not self._config.option.collectonly
        if is_recorded and settings.home and settings.home.is_file():
            with contextlib.suppress(OSError):  # The failures are the thing to tell.
                report.write(settings.run_dir or settings.home.parent / RUNS)
        raise SetupError("\n".join(failures))
