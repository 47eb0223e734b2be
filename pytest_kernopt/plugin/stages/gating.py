"""The gate of `--kernopt-baseline`: it fails regressed tests, and a session that compared none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import typed_path
from pytest_kernopt.core.records import CaseRecord, Device, from_plain, to_plain
from pytest_kernopt.core.text import Table
from pytest_kernopt.plugin import benchmarks, internals, options, reports, xdist
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.results import SessionResults
from pytest_kernopt.plugin.stages.commit_timing import CommitTiming, CommitWorker
from pytest_kernopt.plugin.worker.client import Worker
from pytest_kernopt.runs.gate import checkout, verdicts
from pytest_kernopt.runs.gate.checkout import Commit
from pytest_kernopt.runs.gate.verdicts import CaseVerdict, Measured, SavedBaseline, read_saved
from pytest_kernopt.runs.tables import STRICT

# It maps each timed case's key to its measurement, or to why it has no baseline.
Compared = dict[str, Measured | str]
# These are the shares by which a test's time and its peak memory may grow. None is no limit.
Limits = tuple[float, float | None]

_BASELINE = pytest.StashKey["SavedBaseline | Commit | None"]()
_GATE_ID = "kernopt::gate"


def baseline_of(config: pytest.Config) -> SavedBaseline | Commit | None:
    """Return the baseline that the command line names, which is read on first use."""
    if _BASELINE not in config.stash:
        config.stash[_BASELINE] = _read_baseline(config)
    return config.stash[_BASELINE]


def for_nodes(config: pytest.Config) -> dict[str, Any]:
    """Return the baseline as plain data, so that every host has the same and needs no file."""
    if isinstance(baseline := baseline_of(config), Commit):
        return {"commit": baseline.id}
    return {"saved": to_plain(baseline)} if baseline else {}


def open_gate(
    config: pytest.Config, sys_path: Sequence[str], items: Sequence[pytest.Item]
) -> Gate | None:
    """Return the gate for these tests, or None if the session has no baseline."""
    if (baseline := baseline_of(config)) is None:
        return None
    limits = {item: _limits_of(item) for item in items}
    if isinstance(baseline, Commit):
        return Gate(CommitTiming(CommitWorker(config, sys_path, baseline, items)), limits)
    return Gate(baseline, limits)


def close(session: pytest.Session, results: SessionResults) -> Table:
    """Return the gate's table, and fail the session if it compared no case."""
    baseline = baseline_of(session.config)
    assert baseline is not None
    found = [verdict for test in results.tests() for verdict in test.verdicts]
    matched = {verdict.measured.matched for verdict in found if verdict.measured}
    unmatched = baseline.cases.keys() - matched if isinstance(baseline, SavedBaseline) else ()
    table = verdicts.table(found, baseline.name, unmatched)
    if not any(verdict.is_compared for verdict in found) and not session.testsfailed:
        remedy = "A gate needs a case that calls benchmark(), is timed here, and has a baseline."
        failure = "\n".join([table.notes[-1], remedy, *table.notes[:-1]])
        reports.fail_as_a_test(session.config, _GATE_ID, failure)
    return table


class Gate:
    """A plugin that fails a test whose cases are slower than the baseline by over its limit."""

    def __init__(
        self, baseline: SavedBaseline | CommitTiming, limits: dict[pytest.Item, Limits]
    ) -> None:
        self._baseline = baseline
        self._limits = limits
        self._device_name = ""

    def use_device(self, device: Device) -> None:
        """Note the session's device, and refuse a saved baseline that is from another."""
        self._device_name = device.name
        if isinstance(self._baseline, SavedBaseline):
            self._baseline.refuse_another_device(device.name)

    def stop(self) -> None:
        if isinstance(self._baseline, CommitTiming):
            self._baseline.stop()

    def amend_reports(
        self,
        usable_worker: Callable[[], Worker | None],
        item: pytest.Item,
        nextitem: pytest.Item | None,
        ran: Iterable[pytest.TestReport],
    ) -> Iterator[pytest.TestReport]:
        """Yield a worker's reports with the gate's verdicts.

        From a passed call's report on they are held back, since the cases come with the last.
        """
        held = yield from reports.holding_back(ran, _is_passed_call)
        if held and (worker := usable_worker()):
            compare = self._compare_with_saved
            if isinstance(self._baseline, CommitTiming):
                compare = functools.partial(self._baseline.compare, worker, nextitem)
            held[0] = self._judged(item, held[0], reports.attachment_of(held[-1]).cases, compare)
        yield from held

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Judge a test that ran in this process, with no isolation."""
        report = yield
        execution = item.config.pluginmanager.get_plugin(options.EXECUTION)
        if execution is None or not options.is_kernel_test(item) or not _is_passed_call(report):
            return report
        return self._judged(item, report, execution.records(), self._compare_with_saved)

    def _judged(
        self,
        item: pytest.Item,
        report: pytest.TestReport,
        cases: tuple[CaseRecord, ...],
        compare: Callable[[pytest.Item, tuple[CaseRecord, ...]], Compared],
    ) -> pytest.TestReport:
        """Return the call's report with the verdicts attached, or a failed one in its place."""
        try:
            compared = compare(item, cases)
        except SetupError as error:
            return reports.failed_instead(item, report, str(error), "setup")
        name, (limit, memory_limit) = reports.name_in_file(item), self._limits[item]
        found = tuple(
            CaseVerdict(case.label(name), limit, None, result)
            if isinstance(result := compared[case.key], str)
            else CaseVerdict(case.label(name), limit, result, memory_limit=memory_limit)
            for case in cases
            if case.timing
        )
        regressed = (verdict for verdict in found if verdict.outcome == "regressed")
        complaints = [verdict.complaint(self._baseline.name) for verdict in regressed]
        lacking = [verdict.no_baseline_line for verdict in found if verdict.measured is None]
        if lacking and settings_of(item.config).strict:
            complaints += [STRICT, *lacking]
        if complaints:
            report = reports.failed_instead(item, report, "\n".join(complaints), None)
        reports.attach(report, reports.Attachment(verdicts=found, is_kernel_right=bool(complaints)))
        return report

    def _compare_with_saved(self, item: pytest.Item, cases: tuple[CaseRecord, ...]) -> Compared:
        saved, test_id = self._baseline, internals.test_id(item)
        assert isinstance(saved, SavedBaseline)
        return {
            case.key: saved.compare(
                case.label(test_id), case.timing, self._device_name, case.peak_bytes
            )
            or f"{saved.name} has no case of this name"
            for case in cases
            if case.timing
        }


def _read_baseline(config: pytest.Config) -> SavedBaseline | Commit | None:
    settings, sent = settings_of(config), xdist.node_input(config)
    if (text := settings.baseline) is None:
        return None
    if text.startswith(checkout.PREFIX):
        if not settings.isolate:
            raise SetupError("--kernopt-baseline=git: needs worker processes. Leave isolation on.")
        inside = settings.home.parent if settings.home else config.rootpath
        return checkout.find_commit(inside, text.removeprefix(checkout.PREFIX), sent.get("commit"))
    if "saved" in sent:
        return from_plain(SavedBaseline, sent["saved"])
    if not text:
        raise SetupError("--kernopt-baseline is empty. Name a file, or a commit as git:REF.")
    path = typed_path(text, config.invocation_params.dir)
    if path == benchmarks.json_path(config):
        raise SetupError(
            f"--benchmark-json would overwrite the baseline {text}. Name another file."
        )
    return read_saved(path, text)


def _limits_of(item: pytest.Item) -> Limits:
    """Return a test's limits. For each of the two, the closest marker that gives it holds."""
    settings, where = settings_of(item.config), f"the max_regression of {item.nodeid}"
    time_limit = memory_limit = None
    for marker in item.iter_markers("max_regression"):
        if others := marker.kwargs.keys() - {"memory"}:
            raise SetupError(f'{where} has {min(others)}=. It takes a percentage, and memory="5%".')
        if time_limit is None and (marker.args or not marker.kwargs):
            given = marker.args[0] if len(marker.args) == 1 else marker.args
            time_limit = verdicts.parse_limit(given, where)
        if memory_limit is None and marker.kwargs:
            memory_limit = verdicts.parse_limit(marker.kwargs["memory"], f"memory in {where}")
    return (
        settings.max_regression if time_limit is None else time_limit,
        settings.max_memory_regression if memory_limit is None else memory_limit,
    )


def _is_passed_call(report: pytest.TestReport) -> bool:
    return type(report) is pytest.TestReport and report.when == "call" and report.passed
