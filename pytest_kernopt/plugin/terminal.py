"""Writes the session's header and summary, and the digest of them that `kernopt github` reads."""

import os
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_kernopt.core.files import write_record
from pytest_kernopt.core.introspection import is_users
from pytest_kernopt.core.records import KernelProfile
from pytest_kernopt.core.text import Table, plural
from pytest_kernopt.plugin import reports
from pytest_kernopt.plugin.configuration import display_path, from_root, settings_of
from pytest_kernopt.plugin.results import FinishedTest, SessionResults
from pytest_kernopt.profiling.diagnosis import text
from pytest_kernopt.runs import tables
from pytest_kernopt.runs.comparison.table import has_baselines
from pytest_kernopt.runs.github import Digest, Remark, locate, split_place

Report = pytest.TestReport | pytest.CollectReport


class Terminal:
    """A plugin that prints the summary. The session's steps add their lines and tables to it."""

    def __init__(self, config: pytest.Config, results: SessionResults) -> None:
        self.closing_lines: list[str] = []
        self.standings = self.gate = Table()
        self.profile: Sequence[KernelProfile] = ()
        self._config = config
        self._results = results
        self._profile_lines: list[str] = []

    def progress(self, step: str) -> None:
        """Say what the session is busy with, unless it is quiet."""
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter is not None and self._config.get_verbosity() >= 0:
            reporter.write(f"\n{step}", flush=True)

    def show_profile(self, kernels: Sequence[KernelProfile], folder: Path | None) -> None:
        """Add the profile to the summary, with the folder that holds ncu's reports."""
        self.profile = kernels
        self._profile_lines = [
            "Nsight Compute, one warmed call; compute, memory and DRAM are shares of their peaks",
            *text.describe(kernels),
        ]
        if folder:
            self._profile_lines.append(f"reports: {display_path(self._config, folder)}")

    def pytest_report_collectionfinish(self) -> str | None:
        """Return the header line. It follows collection, as only the worker knows the device."""
        device = self._results.device
        if device is None or self._config.get_verbosity() < 0:
            return None
        return f"kernopt: {tables.describe_device(device)}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return ("error", "E", "ERROR") if report.when == reports.NCU_PHASE else None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:  # pytest-benchmark's table comes first, and raises on a regression.
            self._summarise(terminalreporter)

    def title(self) -> str:
        settings = settings_of(self._config)
        what = settings.kernel.name if settings.kernel else "kernel tests"
        what = plural(len(settings.kernels), "kernel") if settings.kernels else what
        where = " and ".join(self._results.device_names())
        return f"{what} on {where}" if where else what

    def blocks(self) -> list[Table]:
        """Return the summary's parts, in order."""
        finished = self._results.tests()
        tests = [test.record for test in finished]
        notes = []
        if (tolerance := settings_of(self._config).tolerance).given:
            notes.append(f"note: the command line sets the tolerance: {tolerance}")
        reasons = dict.fromkeys(filter(None, (test.device.why_no_gpu for test in finished)))
        notes += [f"NOT RUN ON A GPU: {reason}" for reason in reasons]
        notes += [*tables.coverage_lines(tests), *self._results.incomparable(), *self.closing_lines]
        blocks = (
            *tables.baseline_tables(self._results.compared_cases()),
            Table(notes=tuple(tables.build_table(tests))),
            tables.timing_table(tests),
            Table(notes=tuple(self._profile_lines or tables.footprint_table(tests))),
            Table(notes=tuple(notes if tests else ())),
            self.standings,
            self.gate,
        )
        return [block for block in blocks if block.rows or block.notes]

    def _summarise(self, reporter: Any) -> None:
        if not self._results.tests():
            return
        reporter.section(f"kernopt: {self.title()}")
        for line in "\n\n".join("\n".join(block.lines()) for block in self.blocks()).splitlines():
            is_alarming = line.startswith(("WEAK CHECK", "STALE BINARY", "TOO FAST", "GATE FAILED"))
            is_caveat = line.startswith(("NOT ", "NO ", "FRAGILE", "note:"))
            reporter.line(line, red=is_alarming, bold=is_alarming, yellow=is_caveat)


class DigestWriter:
    """A plugin that writes the summary, the failures and the bottlenecks to a file."""

    def __init__(self, config: pytest.Config, results: SessionResults, terminal: Terminal) -> None:
        self._config = config
        self._results = results
        self._terminal = terminal
        self._failed: list[Report] = []
        self._outcomes: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: Report) -> None:
        if report.failed:
            self._failed.append(report)
        if self._outcomes.get(report.nodeid) != "failed" and (
            report.when == "call" or not report.passed
        ):
            self._outcomes[report.nodeid] = report.outcome

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        tests = {test.nodeid: test for test in self._results.tests()}
        digest = Digest(
            title=self._terminal.title(),
            counts=dict(sorted(Counter(self._outcomes.values()).items())),
            blocks=tuple(self._terminal.blocks()),
            failures=tuple(
                self._failure(report, tests.get(report.nodeid)) for report in self._failed
            ),
            bottlenecks=tuple(dict.fromkeys(self._bottlenecks())),
            ran_on_gpu=not any(test.device.why_not_on_gpu for test in tests.values()),
            compared=tuple(
                case for case in self._results.compared_cases() if has_baselines([case])
            ),
        )
        write_record(Path(self._config.option.kernopt_digest), digest)

    def _absolute(self, path: str) -> str:
        return from_root(self._config, path)

    def _failure(self, report: Report, test: FinishedTest | None) -> Remark:
        """Place a failure at the user's line that raised, else in the kernel, else in the test."""
        message = reports.message_of(report)
        test_file = self._absolute(report.nodeid.partition("::")[0])
        crash = getattr(report.longrepr, "reprcrash", None)
        crashed_in = self._absolute(crash.path) if crash and is_users(crash.path) else None
        file: str | None = test_file if os.path.isfile(test_file) else None
        line = None
        is_kernels_fault = test is not None and test.places and test.record.fault != "setup"
        if crash and crashed_in and (crashed_in != test_file or not is_kernels_fault):
            file, line = crashed_in, crash.lineno
        elif test is not None and is_kernels_fault:
            path, line = locate(
                list(map(self._absolute, test.places)), message, report.longreprtext
            )
            file = str(path)
        return Remark(report.nodeid, message, file, line)

    def _bottlenecks(self) -> Iterator[Remark]:
        """Yield each profiled kernel's first finding, at its hottest line in a candidate's file."""
        places = (place for test in self._results.tests() for place in test.places)
        files = {path.name: path for path, _ in map(split_place, map(self._absolute, places))}
        for kernel in self._terminal.profile:
            for finding in kernel.findings[:1]:
                advice = [finding.evidence]
                advice += [f"try: {change.text}" for change in finding.changes[:1]]
                hot = [line for line in finding.lines if Path(line.file).name in files]
                place = (str(files[Path(hot[0].file).name]), hot[0].line) if hot else (None, None)
                yield Remark(f"{kernel.name}: {finding.id}", "\n".join(advice), *place)
