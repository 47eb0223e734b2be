"""What the plugin adds to pytest's test reports, and the reports that it makes itself."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, Literal

import pytest

from pytest_kernopt.core import errors
from pytest_kernopt.core.records import CaseRecord, Fault, Record, from_plain, to_plain
from pytest_kernopt.plugin import internals
from pytest_kernopt.plugin.benchmarks import Row
from pytest_kernopt.runs.gate.verdicts import CaseVerdict

Phase = Literal["setup", "call", "teardown"]
# A report on a test's profile has this `when`, and comes after the teardown's report.
NCU_PHASE = "ncu"

_FAULTS: dict[type, Fault] = {
    errors.SetupError: "setup",
    errors.WrongResult: "wrong_result",
    errors.DeviceFault: "crashed",
    errors.BuildFailed: "build_failed",
}


class Attachment(Record, frozen=True):
    """What the plugin knows of a test's phase. It crosses processes on the phase's report."""

    fault: Fault | None = None
    cases: tuple[CaseRecord, ...] = ()
    rows: tuple[Row, ...] = ()
    why_not_run: str | None = None
    is_stray_access: bool = False
    # The test fails only by the gate or by --kernopt-strict, so its times and its verdict stand.
    is_kernel_right: bool = False
    # Each is the FILE:LINE of a function that the test made a case of.
    places: tuple[str, ...] = ()
    verdicts: tuple[CaseVerdict, ...] = ()


def attach(report: pytest.TestReport, attachment: Attachment) -> None:
    report.__dict__["kernopt"] = to_plain(attachment)


def attachment_of(report: pytest.TestReport) -> Attachment:
    return from_plain(Attachment, report.__dict__.get("kernopt", {}))


def detach(report: pytest.TestReport) -> Attachment:
    """Remove the report's attachment and return it."""
    return from_plain(Attachment, report.__dict__.pop("kernopt", {}))


def discard_attachment(report: pytest.TestReport) -> None:
    report.__dict__.pop("kernopt", None)


def fault_of(error: BaseException) -> Fault:
    """Return the kind of fault that an exception stands for, or else that its cause does."""
    for exception in (error, error.__cause__):
        for kind, fault in _FAULTS.items():
            if isinstance(exception, kind):
                return fault
    return "failed"


def show_message_only(report: pytest.TestReport, excinfo: pytest.ExceptionInfo[Any]) -> None:
    """Have a failed report show the exception's message with no traceback."""
    longrepr = excinfo.getrepr(style="value", tbfilter=False, chain=False)
    if longrepr.reprcrash is not None:
        longrepr.reprcrash.message = str(excinfo.value)
    report.longrepr = longrepr


def make_report(
    item: pytest.Item, when: Phase, failure: str | None = None, fault: Fault | None = None
) -> pytest.TestReport:
    """Return a report for a phase that no process lived to report."""

    def phase() -> None:
        if failure is not None:
            raise errors.KernoptError(failure)

    call = pytest.CallInfo.from_call(phase, when)
    report = pytest.TestReport.from_item_and_call(item, call)
    if call.excinfo is not None:
        show_message_only(report, call.excinfo)
    attach(report, Attachment(fault))
    return report


def holding_back(
    ran: Iterable[pytest.TestReport], is_first_held: Callable[[pytest.TestReport], bool]
) -> Generator[pytest.TestReport, None, list[pytest.TestReport]]:
    """Yield a test's reports until `is_first_held` accepts one.

    That one and the rest are returned once the test is over.
    """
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
    """Return a failed report to stand for `call`, with the same output, time and properties."""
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
    """Return a failure's message or a skip's reason, without the traceback if it can."""
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message) if crash else report.longreprtext


def name_in_file(item: pytest.Item) -> str:
    """Return the part of a test's id that follows its file."""
    file_id = next(
        (node.nodeid for node in item.iter_parents() if isinstance(node, pytest.File)), ""
    )
    # A folder's name may have `::` too.
    return "::".join(internals.test_id(item).split("::")[str(file_id).count("::") + 1 :])
