"""What the plugin adds to pytest's test reports, and the reports that it makes itself."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, Literal

import pytest

from pytest_kernopt.core.errors import (
    BuildFailed,
    DeviceFault,
    KernoptError,
    SetupError,
    WrongResult,
)
from pytest_kernopt.core.records import CaseRecord, Fault, Record, from_plain, to_plain
from pytest_kernopt.plugin import internals
from pytest_kernopt.plugin.benchmarks import Row
from pytest_kernopt.runs.gate.verdicts import CaseVerdict

Phase = Literal["setup", "call", "teardown"]
# The `when` of a report on a test's profile, which comes after its teardown's.
NCU_PHASE = "ncu"


class Attachment(Record, frozen=True):
    """Rides on a report as plain data, so that it crosses processes with it."""

    fault: Fault | None = None
    cases: tuple[CaseRecord, ...] = ()
    rows: tuple[Row, ...] = ()
    why_not_run: str | None = None
    is_stray_access: bool = False
    # The test fails only by the gate or by --kernopt-strict, so its times and its verdict stand.
    is_kernel_right: bool = False
    # Where the functions that the test made cases of are written, as FILE:LINE.
    places: tuple[str, ...] = ()
    verdicts: tuple[CaseVerdict, ...] = ()


def attach(report: pytest.TestReport, attachment: Attachment) -> None:
    report.__dict__["kernopt"] = to_plain(attachment)


def attachment_of(report: pytest.TestReport) -> Attachment:
    return from_plain(Attachment, report.__dict__.get("kernopt", {}))


def detach(report: pytest.TestReport) -> Attachment:
    return from_plain(Attachment, report.__dict__.pop("kernopt", {}))


def discard_attachment(report: pytest.TestReport) -> None:
    report.__dict__.pop("kernopt", None)


def fault_of(error: BaseException) -> Fault:
    kinds: dict[type, Fault] = {
        SetupError: "setup",
        WrongResult: "wrong_result",
        DeviceFault: "crashed",
        BuildFailed: "build_failed",
    }
    matches = (
        kind for each in (error, error.__cause__) for kind in kinds if isinstance(each, kind)
    )
    return next((kinds[kind] for kind in matches), "failed")


def show_message_only(report: pytest.TestReport, excinfo: pytest.ExceptionInfo[Any]) -> None:
    longrepr = excinfo.getrepr(style="value", tbfilter=False, chain=False)
    if longrepr.reprcrash is not None:
        longrepr.reprcrash.message = str(excinfo.value)
    report.longrepr = longrepr


def make_report(
    item: pytest.Item, when: Phase, failure: str | None = None, fault: Fault | None = None
) -> pytest.TestReport:
    """A report for a phase that no process lived to report."""

    def phase() -> None:
        if failure is not None:
            raise KernoptError(failure)

    call = pytest.CallInfo.from_call(phase, when)
    report = pytest.TestReport.from_item_and_call(item, call)
    if call.excinfo is not None:
        show_message_only(report, call.excinfo)
    attach(report, Attachment(fault))
    return report


def holding_back(
    ran: Iterable[pytest.TestReport], is_first_held: Callable[[pytest.TestReport], bool]
) -> Generator[pytest.TestReport, None, list[pytest.TestReport]]:
    """Yields a test's reports up to that one, and returns the rest once the test is over."""
    held: list[pytest.TestReport] = []
    for report in ran:
        if held or is_first_held(report):
            held.append(report)
        else:
            yield report
    return held


def failed_instead(
    item: pytest.Item, call: pytest.TestReport, message: str, fault: Fault | None
) -> pytest.TestReport:
    report = make_report(item, "call", message, fault)
    report.sections, report.duration = call.sections, call.duration
    report.user_properties = call.user_properties
    return report


def fail_as_a_test(config: pytest.Config, nodeid: str, failure: str) -> None:
    """Report a failure of the whole session as a test's, so that JUnit and all others show it."""
    file, _, name = nodeid.partition("::")
    phases: dict[Phase, str | None] = {"setup": None, "call": failure, "teardown": None}
    for when, text in phases.items():
        outcome: Literal["passed", "failed"] = "passed" if text is None else "failed"
        report = pytest.TestReport(nodeid, (file, None, name), {}, outcome, text, when)
        config.hook.pytest_runtest_logreport(report=report)
    internals.forget_failure(config, nodeid)


def message_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message) if crash else report.longreprtext


def name_in_file(item: pytest.Item) -> str:
    return internals.test_id(item).partition("::")[2]
