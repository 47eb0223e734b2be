"""Turns the reports of the kernel tests that this controller runs into the ledger's entries."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Generator, Sequence

import pytest

from pytest_kernopt.core.plain import to_plain
from pytest_kernopt.core.records import TestRecord
from pytest_kernopt.plugin import benchmarks, markers, options, reports, reproduce, xdist
from pytest_kernopt.plugin.fixtures import is_kernel_test
from pytest_kernopt.plugin.ledger import Entry, Ledger
from pytest_kernopt.runs.gate.verdicts import CaseVerdict


def record_name(item: pytest.Item) -> str:
    return f"{item.path.name}::{reports.name_in_file(item)}"


class EntryWriter:
    def __init__(self, config: pytest.Config, ledger: Ledger) -> None:
        self.positions: dict[pytest.Item, int] = {}
        # What has changed in the ledger since it rode on a report.
        self.amended: set[int] = set()
        self._config = config
        self._ledger = ledger
        self._item: pytest.Item | None = None
        self._record = TestRecord("", "passed", None, "", ())
        self._verdicts: tuple[CaseVerdict, ...] = ()

    def number(self, items: Sequence[pytest.Item]) -> None:
        self.positions = {item: n for n, item in enumerate(items) if is_kernel_test(item)}

    def finished(self) -> dict[pytest.Item, Entry]:
        entries = ((item, self._ledger.at(position)) for item, position in self.positions.items())
        return {item: entry for item, entry in entries if entry is not None}

    def amend(self, item: pytest.Item, record: TestRecord) -> None:
        entry = self._ledger.at(self.positions[item])
        assert entry is not None
        rows = entry.rows if record.status == "passed" else ()
        self._ledger.enter(dataclasses.replace(entry, record=record, rows=rows))
        self.amended.add(entry.position)

    def note_afterwards(self, item: pytest.Item, report: pytest.TestReport) -> None:
        """Take in a report on a test that has already finished."""
        entry = self._ledger.at(self.positions[item])
        assert entry is not None
        self.amend(item, self._after(entry.record, item, report, reports.detach(report)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._item = item if is_kernel_test(item) else None
        try:
            return (yield)
        finally:
            self._item = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (item := self._item) is None:
            return
        attachment = reports.detach(report)
        if report.when == "setup":
            self._record, self._verdicts = TestRecord(record_name(item), "passed", None, "", ()), ()
        self._record = self._after(self._record, item, report, attachment)
        self._verdicts += attachment.verdicts
        if report.when == "teardown":
            self._ledger.enter(entry := self._entry(item, report, attachment))
            if xdist.is_node(self._config):
                sent = {"entry": to_plain(entry), "setup_failed": self._ledger.setup_failed}
                report.__dict__[options.XDIST_KEY] = sent

    def _after(
        self,
        record: TestRecord,
        item: pytest.Item,
        report: pytest.TestReport,
        attachment: reports.Attachment,
    ) -> TestRecord:
        if report.failed:
            self._ledger.setup_failed |= attachment.fault == "setup"
            # A machine that cannot profile takes nothing from a test that has passed, and a
            # kernel that is only slower is still right: its times stand.
            cannot_profile = report.when == reports.NCU_PHASE and attachment.fault == "setup"
            is_only_slower = any(each.outcome == "regressed" for each in attachment.verdicts)
            if record.status != "failed" and not cannot_profile and not is_only_slower:
                fault, message = attachment.fault or "failed", reports.message_of(report)
                record = dataclasses.replace(record, status="failed", fault=fault, message=message)
            reproduce.add_command(report, item)
        elif report.skipped and record.status == "passed":
            record = dataclasses.replace(
                record, status="skipped", message=reports.message_of(report)
            )
        return record

    def _entry(
        self, item: pytest.Item, teardown: pytest.TestReport, attachment: reports.Attachment
    ) -> Entry:
        device = self._ledger.device
        assert device is not None
        record = dataclasses.replace(
            self._record, cases=attachment.cases, why_not_run=attachment.why_not_run
        )
        ours = (benchmarks.case_row(item, case, device) for case in record.cases if case.timing)
        kernel = markers.kernel_param(item)
        candidate = markers.candidate_of(item)
        places = (*([str(candidate)] if candidate else []), *attachment.places)
        return Entry(
            position=self.positions[item],
            nodeid=teardown.nodeid,
            record=record,
            device=device,
            rows=(*ours, *attachment.rows) if record.status == "passed" else (),
            stdout=teardown.capstdout,
            stderr=teardown.capstderr,
            kernel=kernel.label if kernel else None,
            name_alone=f"{item.path.name}::{markers.name_without_kernel(item)}",
            places=tuple(os.path.relpath(each, self._config.rootpath) for each in places),
            verdicts=self._verdicts,
        )
