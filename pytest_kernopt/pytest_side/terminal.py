"""The header and the summary."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_kernopt import tables
from pytest_kernopt.base.profiles import KernelProfile
from pytest_kernopt.diagnosis import text
from pytest_kernopt.pytest_side.configuration import display_path, is_distributed, settings_of
from pytest_kernopt.pytest_side.ledger import Ledger
from pytest_kernopt.pytest_side.reports import NCU_PHASE


class Terminal:
    def __init__(self, config: pytest.Config, ledger: Ledger) -> None:
        self.closing_lines: list[str] = []
        self._config = config
        self._ledger = ledger
        self._profile_lines: list[str] = []

    def progress(self, step: str) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter is not None and self._config.get_verbosity() >= 0:
            reporter.write(f"\n{step}", flush=True)

    def show_profile(self, kernels: Sequence[KernelProfile], folder: Path | None) -> None:
        self._profile_lines = [
            "Nsight Compute, one warmed call; compute, memory and DRAM are shares of their peaks",
            *text.describe(kernels),
            *([f"reports: {display_path(self._config, folder)}"] if folder else []),
        ]

    def pytest_report_header(self) -> str | None:
        if is_distributed(self._config):
            return "kernopt: under pytest-xdist kernels are checked, but not timed or recorded"
        return None

    def pytest_report_collectionfinish(self) -> str | None:
        """The header line. It comes after collection because only the worker knows the device."""
        device = self._ledger.device
        if device is None or self._config.get_verbosity() < 0:
            return None
        return f"kernopt: {tables.describe_device(device)}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return ("error", "E", "ERROR") if report.when == NCU_PHASE else None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:  # After pytest-benchmark's table, which raises on a regression.
            self._summarise(terminalreporter)

    def _summarise(self, reporter: Any) -> None:
        device, tests = self._ledger.device, list(self._ledger.tests.values())
        if device is None or not tests:
            return
        verdicts = [*tables.coverage_lines(tests), *self._ledger.warnings, *self.closing_lines]
        if device.why_no_gpu:
            verdicts.insert(0, f"NOT RUN ON A GPU: {device.why_no_gpu}")
        kernel, tolerance = settings_of(self._config).kernel, settings_of(self._config).tolerance
        if tolerance.given:
            verdicts.insert(0, f"note: the command line sets the tolerance: {tolerance}")
        reporter.section(f"kernopt: {kernel.name if kernel else 'kernel tests'} on {device.name}")
        figures = tables.build_table(tests), tables.timing_table(tests)
        profile = self._profile_lines or tables.footprint_table(tests)
        blocks = filter(None, (*figures, profile, verdicts))
        for line in "\n\n".join(map("\n".join, blocks)).splitlines():
            is_alarming = line.startswith(("WEAK CHECK", "TOO FAST"))
            is_caveat = line.startswith(("NOT ", "note:"))
            reporter.line(line, red=is_alarming, bold=is_alarming, yellow=is_caveat)
