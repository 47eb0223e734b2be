"""The header and the summary."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_kernopt.core.formatting import Table, plural
from pytest_kernopt.core.profiles import KernelProfile
from pytest_kernopt.plugin.configuration import display_path, settings_of
from pytest_kernopt.plugin.ledger import Ledger
from pytest_kernopt.plugin.reports import NCU_PHASE
from pytest_kernopt.profiling.diagnosis import text
from pytest_kernopt.runs import tables


class Terminal:
    def __init__(self, config: pytest.Config, ledger: Ledger) -> None:
        self.closing_lines: list[str] = []
        self.standings = self.gate = Table()
        self.profile: Sequence[KernelProfile] = ()
        self._config = config
        self._ledger = ledger
        self._profile_lines: list[str] = []

    def progress(self, step: str) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter is not None and self._config.get_verbosity() >= 0:
            reporter.write(f"\n{step}", flush=True)

    def show_profile(self, kernels: Sequence[KernelProfile], folder: Path | None) -> None:
        self.profile = kernels
        self._profile_lines = [
            "Nsight Compute, one warmed call; compute, memory and DRAM are shares of their peaks",
            *text.describe(kernels),
            *([f"reports: {display_path(self._config, folder)}"] if folder else []),
        ]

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

    def title(self) -> str:
        settings = settings_of(self._config)
        what = settings.kernel.name if settings.kernel else "kernel tests"
        what = plural(len(settings.kernels), "kernel") if settings.kernels else what
        where = " and ".join(self._ledger.device_names())
        return f"{what} on {where}" if where else what

    def blocks(self) -> list[Table]:
        """The summary's parts, in order."""
        entries = self._ledger.entries()
        tests = [entry.record for entry in entries]
        verdicts = [
            *tables.coverage_lines(tests),
            *self._ledger.incomparable(),
            *self.closing_lines,
        ]
        reasons = dict.fromkeys(filter(None, (entry.device.why_no_gpu for entry in entries)))
        verdicts[:0] = [f"NOT RUN ON A GPU: {reason}" for reason in reasons]
        if (tolerance := settings_of(self._config).tolerance).given:
            verdicts.insert(0, f"note: the command line sets the tolerance: {tolerance}")
        blocks = (
            Table(notes=tuple(tables.build_table(tests))),
            tables.timing_table(tests),
            Table(notes=tuple(self._profile_lines or tables.footprint_table(tests))),
            Table(notes=tuple(verdicts if entries else ())),
            self.standings,
            self.gate,
        )
        return [block for block in blocks if block.rows or block.notes]

    def _summarise(self, reporter: Any) -> None:
        if not self._ledger.entries():
            return
        reporter.section(f"kernopt: {self.title()}")
        for line in "\n\n".join("\n".join(each.lines()) for each in self.blocks()).splitlines():
            is_alarming = line.startswith(("WEAK CHECK", "TOO FAST", "GATE FAILED"))
            is_caveat = line.startswith(("NOT ", "NO ", "note:"))
            reporter.line(line, red=is_alarming, bold=is_alarming, yellow=is_caveat)
