"""Turns the reports of the kernel tests that this controller runs into the results's entries.

The session's finished kernel tests, wherever they ran, and their rows in pytest-benchmark.

The command line that runs some of this session's tests again.
"""

import os
import shlex
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import CaseRecord, Device, Record, TestRecord, to_plain
from pytest_kernopt.harness.result import Result
from pytest_kernopt.plugin import benchmarks, markers, options, reports, xdist
from pytest_kernopt.plugin.collection import LoneKernel
from pytest_kernopt.plugin.configuration import display_path, settings_of
from pytest_kernopt.plugin.options import is_kernel_test
from pytest_kernopt.plugin.reports import NCU_PHASE
from pytest_kernopt.runs.gate.verdicts import CaseVerdict

Value = TypeVar("Value")

_KEPT_OPTIONS = (
    *("seed", "atol", "rtol", "gpu", "timer", "timeout", "checks-on", "checks-off"),
    *("backend", "arch", "nvcc-bin", "nvcc-flags", "ptr-size"),
    *("ncu-bin", "sanitizer-bin", "build-timeout"),
)


class FinishedTest(Record, frozen=True):
    """One finished kernel test. It holds no item, since xdist's coordinator has none."""

    # In the collection, which is the same on every node.
    position: int
    nodeid: str
    record: TestRecord
    device: Device
    rows: tuple[benchmarks.Row, ...]
    stdout: str
    stderr: str
    # Where --kernel names several: this test's, and the record's name without it.
    kernel: str | None
    name_alone: str
    # Where its candidates are written, from rootdir: a kernel's FILE, or a function's FILE:LINE.
    places: tuple[str, ...]
    verdicts: tuple[CaseVerdict, ...]
    # The node, where each runs every test.
    node: str = ""


class SessionResults:
    def __init__(self, config: pytest.Config) -> None:
        self.device: Device | None = None
        self.setup_failed = False
        self._config = config
        self._entries: dict[tuple[int, str], FinishedTest] = {}
        self._values: dict[str, Any] = {}

    def enter(self, entry: FinishedTest) -> None:
        """In place of any earlier entry of that test."""
        cases = tuple(map(self._compact, entry.record.cases))
        record, device = entry.record.replace(cases=cases), self._one_of(entry.device)
        self._entries[entry.position, entry.node] = entry.replace(record=record, device=device)
        self.device = self.device or device

    def at(self, position: int) -> FinishedTest | None:
        return self._entries.get((position, ""))

    def entries(self) -> list[FinishedTest]:
        return [self._entries[key] for key in sorted(self._entries)]

    def device_names(self) -> list[str]:
        return sorted({entry.device.name for entry in self._entries.values()})

    def incomparable(self) -> list[str]:
        rows = (row for entry in self.entries() for row in entry.rows)
        found = (benchmarks.incomparable(self._config, row) for row in rows)
        return list(dict.fromkeys(filter(None, found)))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        """Only now, as a test can still fail under ncu. pytest-benchmark saves in this hook."""
        config, is_node = self._config, xdist.is_node(self._config)
        for entry in () if is_node else self.entries():
            for row in entry.rows:
                benchmarks.add_row(config, row)
            for case in entry.record.cases:
                config.hook.pytest_kernopt_result(
                    config=config,
                    nodeid=entry.nodeid,
                    outcome=entry.record.status,
                    result=Result(case, _refuse_missing_time),
                )
        # The action always asks for a file, and pytest-benchmark warns if it would be empty.
        if is_node or (config.option.kernopt_digest and not benchmarks.has_rows(config)):
            benchmarks.save_nothing(config)
        return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        if self.device is not None:
            output_json["machine_info"][options.MACHINE_INFO_KEY] = to_plain(self.device)

    def _compact(self, case: CaseRecord) -> CaseRecord:
        """Most of a record is the same for every case, and would else be kept anew for each."""
        alike = (
            "reference_flags",
            "candidate_flags",
            "tolerances",
            "checks_off",
            "autotune_choices",
        )
        return case.replace(**{name: self._one_of(getattr(case, name)) for name in alike})

    def _one_of(self, value: Value) -> Value:
        kept: Value = self._values.setdefault(repr(value), value)
        return kept


def selecting_arguments(
    config: pytest.Config, items: Sequence[pytest.Item]
) -> list[tuple[str, Path | None, str]]:
    """Each as the text before a path, the path if there is one, and the text after it."""
    ref = settings_of(config).ref
    options = [f"--kernopt-dim={dim}" for dim in config.option.kernopt_dim or ()]
    for name in _KEPT_OPTIONS:
        if (value := config.getoption(f"--kernopt-{name}")) is not None:
            options.append(f"--kernopt-{name}={value}")
    return [
        *([("--kernopt-ref=", ref, "")] if ref else []),
        *((option, None, "") for option in options),
        *(
            ("", item.path, f"::{markers.name_without_kernel(item)}")
            for item in items
            if not item.getparent(LoneKernel)
        ),
    ]


def add_reproduce_command(report: pytest.TestReport, item: pytest.Item) -> None:
    config, settings = item.config, settings_of(item.config)
    words = ["pytest"]
    if kernel := settings.kernel and (markers.candidate_of(item) or settings.kernel):
        words += [f"--kernel={display_path(config, kernel)}", "--kernopt-no-record"]
    for name in ("baseline", "max-regression"):
        if (value := config.getoption(f"--kernopt-{name}")) is not None:
            words.append(f"--kernopt-{name}={value}")
    if settings.sanitize:
        words.append("--kernopt-sanitize")
    if config.option.kernopt_strict:
        words.append("--kernopt-strict")
    if settings.require_gpu:
        words.append("--kernopt-require-gpu")
    if report.when == NCU_PHASE:
        words.append("--ncu")
    words += [
        f"{prefix}{display_path(config, path) if path else ''}{suffix}"
        for prefix, path, suffix in selecting_arguments(config, [item])
    ]
    if add_section := getattr(report.longrepr, "addsection", None):
        add_section("reproduce", shlex.join(words))
    else:
        report.longrepr = f"{report.longreprtext}\nreplay: {shlex.join(words)}"


def record_name(item: pytest.Item) -> str:
    return f"{item.path.name}::{reports.name_in_file(item)}"


class ResultCollector:
    def __init__(self, config: pytest.Config, results: SessionResults) -> None:
        self.positions: dict[pytest.Item, int] = {}
        # What has changed in the results since it rode on a report.
        self.amended: set[int] = set()
        self._config = config
        self._results = results
        self._item: pytest.Item | None = None
        self._record = TestRecord("", "passed", None, "", ())
        self._verdicts: tuple[CaseVerdict, ...] = ()

    def number(self, items: Sequence[pytest.Item]) -> None:
        self.positions = {item: n for n, item in enumerate(items) if is_kernel_test(item)}

    def finished(self) -> dict[pytest.Item, FinishedTest]:
        entries = ((item, self._results.at(position)) for item, position in self.positions.items())
        return {item: entry for item, entry in entries if entry is not None}

    def amend(self, item: pytest.Item, record: TestRecord) -> None:
        entry = self._results.at(self.positions[item])
        assert entry is not None
        rows = entry.rows if record.status == "passed" else ()
        self._results.enter(entry.replace(record=record, rows=rows))
        self.amended.add(entry.position)

    def note_afterwards(self, item: pytest.Item, report: pytest.TestReport) -> None:
        """Take in a report on a test that has already finished."""
        entry = self._results.at(self.positions[item])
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
            self._results.enter(entry := self._entry(item, report, attachment))
            if xdist.is_node(self._config):
                sent = {"entry": to_plain(entry), "setup_failed": self._results.setup_failed}
                report.__dict__[options.XDIST_KEY] = sent

    def _after(
        self,
        record: TestRecord,
        item: pytest.Item,
        report: pytest.TestReport,
        attachment: reports.Attachment,
    ) -> TestRecord:
        if report.failed:
            self._results.setup_failed |= attachment.fault == "setup"
            # A machine that cannot profile takes nothing from a test that has passed.
            cannot_profile = report.when == reports.NCU_PHASE and attachment.fault == "setup"
            if record.status != "failed" and not cannot_profile and not attachment.is_kernel_right:
                fault, message = attachment.fault or "failed", reports.message_of(report)
                record = record.replace(status="failed", fault=fault, message=message)
            add_reproduce_command(report, item)
        elif report.skipped and record.status == "passed":
            record = record.replace(status="skipped", message=reports.message_of(report))
        return record

    def _entry(
        self, item: pytest.Item, teardown: pytest.TestReport, attachment: reports.Attachment
    ) -> FinishedTest:
        device = self._results.device
        assert device is not None
        record = self._record.replace(cases=attachment.cases, why_not_run=attachment.why_not_run)
        ours = (benchmarks.case_row(item, case, device) for case in record.cases if case.timing)
        kernel = markers.kernel_param(item)
        candidate = markers.candidate_of(item)
        places = (*([str(candidate)] if candidate else []), *attachment.places)
        return FinishedTest(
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


def _refuse_missing_time(reason: str) -> NoReturn:
    raise SetupError(f"{reason}. In pytest_kernopt_result, look at result.timed first.")
