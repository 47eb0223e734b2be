"""Gathers the kernel tests' reports into records, and their times into pytest-benchmark."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from typing import Any

import pytest

from pytest_kernopt.base.plain import to_plain
from pytest_kernopt.base.records import Device, TestRecord
from pytest_kernopt.pytest_side import benchmarks, options, replay, reports
from pytest_kernopt.pytest_side.fixtures import is_kernel_test


def record_name(item: pytest.Item) -> str:
    return f"{item.path.name}::{reports.name_in_file(item)}"


class Ledger:
    def __init__(self, config: pytest.Config) -> None:
        self.device: Device | None = None
        self.tests: dict[pytest.Item, TestRecord] = {}
        self.printed: dict[pytest.Item, tuple[str, str]] = {}
        self.warnings: dict[str, None] = {}
        self.setup_failed = False
        self._config = config
        self._item: pytest.Item | None = None

    def log_afterwards(self, item: pytest.Item, report: pytest.TestReport) -> None:
        """Report on a test that has already finished."""
        self._item = item
        item.ihook.pytest_runtest_logreport(report=report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._item = item if is_kernel_test(item) else None
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (item := self._item) is None:
            return
        findings = reports.detach(report)
        if report.when == "setup":
            self.tests[item] = TestRecord(record_name(item), "passed", None, "", ())
        record = self.tests[item]
        if report.failed:
            self.setup_failed |= findings.fault == "setup"
            # A machine that cannot profile takes nothing from a test that has passed.
            excused = report.when == reports.NCU_PHASE and findings.fault == "setup"
            if record.status != "failed" and not excused:
                benchmarks.withdraw_rows(self._config, {c.label(item.nodeid) for c in record.cases})
                fault, message = findings.fault or "failed", reports.message_of(report)
                record = dataclasses.replace(record, status="failed", fault=fault, message=message)
            replay.add_command(report, item)
        elif report.skipped and record.status == "passed":
            message = reports.message_of(report)
            record = dataclasses.replace(record, status="skipped", message=message)
        if report.when == "teardown":
            record = dataclasses.replace(
                record, cases=findings.cases, why_not_run=findings.why_not_run
            )
            self.printed[item] = report.capstdout, report.capstderr
            if record.status == "passed":
                self._add_rows(item, findings)
        self.tests[item] = record

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Generator[None]:
        """--benchmark-only keeps tests that name the `benchmark` fixture, so ours pose as such."""
        posing = list(filter(is_kernel_test, items)) * benchmarks.runs_only_benchmarks(self._config)
        for item in posing:
            item.fixturenames = [*item.fixturenames, "benchmark"]
        try:
            return (yield)
        finally:
            for item in posing:
                item.fixturenames.pop()

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        if self.device is not None:
            output_json["machine_info"][options.MACHINE_INFO_KEY] = to_plain(self.device)

    def _add_rows(self, item: pytest.Item, findings: reports.Findings) -> None:
        assert self.device is not None
        ours = [benchmarks.case_row(item, c, self.device) for c in findings.cases if c.timing]
        for row in (*ours, *findings.rows):
            benchmarks.add_row(self._config, row)
            if warning := benchmarks.incomparable(self._config, row):
                self.warnings[warning] = None
