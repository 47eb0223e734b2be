"""The pytest that the user started, under pytest-xdist. It runs no test, and needs no GPU.

Each node is a controller with a worker of its own. A test's entry comes on its last report, so
that it outlives a node's crash; the duels and profiles come when the node is done.
"""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import from_plain
from pytest_kernopt.core.text import plural
from pytest_kernopt.plugin import options
from pytest_kernopt.plugin.configuration import as_usage_error, settings_of
from pytest_kernopt.plugin.controller import SessionOwner, SessionPreflight
from pytest_kernopt.plugin.results import FinishedTest
from pytest_kernopt.plugin.stages import gating
from pytest_kernopt.plugin.stages.ending import (
    ControllerReport,
    SessionEnd,
    add_reports,
    identify,
    merged,
    new_reports_folder,
)
from pytest_kernopt.plugin.stages.recording import Plan, Recording, read_version
from pytest_kernopt.runs.history.assessment import WhyNotPaired
from pytest_kernopt.runs.history.run import Version


class Coordinator(SessionOwner):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self._version: Version | None = None
        self._recording: Recording | None = None
        self._shares: list[ControllerReport] = []
        self._reports: Path | None = None
        self._nodes: set[str] = set()
        self._lost_a_node = False
        self._was_stopped_by_a_node = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """Not reached by a suite with no option of ours: there we join at the first entry."""
        with as_usage_error():
            settings = settings_of(self._config)
            SessionPreflight(self._config).check_files()
            gating.baseline_of(self._config)
            if settings.kernel and settings.record:
                self._version = read_version(settings)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[options.XDIST_KEY] = gating.for_nodes(self._config)

    def take_entry(self, node: Any, sent: dict[str, Any]) -> None:
        self._nodes.add(node.gateway.id)
        self._results.setup_failed |= sent["setup_failed"]
        self._enter(node, sent["entry"])

    def take_report(self, node: Any, sent: dict[str, Any]) -> None:
        config = self._config
        self._results.setup_failed |= sent["setup_failed"]
        self._shares.append(share := from_plain(ControllerReport, sent["share"]))
        self._lacks_counters |= share.lacks_counters
        lines = self._terminal.closing_lines
        lines += [line for line in sent["lines"] if line not in lines]
        for entry in sent["amended"]:
            self._enter(node, entry)
        if sent["reports"]:
            self._reports = self._reports or new_reports_folder(config, self._version is None)
            add_reports(self._reports, sent["reports"])
        for data in sent["late_failures"]:
            report = config.hook.pytest_report_from_serializable(config=config, data=data)
            report.node = node
            config.hook.pytest_runtest_logreport(report=report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._lost_a_node |= error is not None and node.gateway.id in self._nodes

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            result = yield
        except KeyboardInterrupt as stop:
            # xdist ends with a subclass of its own, as after -x. After Ctrl-C nothing is recorded.
            self._was_stopped_by_a_node = type(stop) is not KeyboardInterrupt
            if self._was_stopped_by_a_node:
                self._close(session)
            raise
        self._close(session)
        return result

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        ran_to_the_end = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if gpus := {entry.device.uuid for entry in self._results.entries()} - {None}:
            where = plural(len(self._nodes), "xdist worker"), plural(len(gpus), "GPU")
            self._terminal.closing_lines.insert(0, "{} took turns on {}".format(*where))
        self._blame_the_machine(session, ran_to_the_end or self._was_stopped_by_a_node)

    def _enter(self, node: Any, data: object) -> None:
        entry = from_plain(FinishedTest, data)
        if self._config.getoption("dist") == "each":
            name = node.gateway.id
            record = entry.record.replace(name=f"{entry.record.name}@{name}")
            rows = tuple(r.replace(name=f"{r.name}@{name}") for r in entry.rows)
            entry = entry.replace(record=record, rows=rows, node=name)
        self._results.enter(entry)

    def _close(self, session: pytest.Session) -> None:
        closing, settings = (
            SessionEnd(session, self._results, self._terminal),
            settings_of(self._config),
        )
        if self._lost_a_node and settings.ncu:
            self._terminal.closing_lines.append("NOT PROFILED: the tests of a crashed xdist worker")
        if self._shares:
            closing.conclude(self._whole(), self._reports, self._open_recording)
        elif self._version and self._results.entries():
            self._terminal.closing_lines.append("NOT RECORDED: no xdist worker came to its end")
        closing.close_gate()

    def _whole(self) -> ControllerReport:
        share = merged(self._shares)
        order = {
            case.label(entry.record.name): entry.position
            for entry in self._results.entries()
            for case in entry.record.cases
        }
        kernels = tuple(sorted(share.profile, key=lambda each: order.get(each.case or "", 0)))
        why_not_paired = share.why_not_paired
        if self._lost_a_node:
            why_not_paired = why_not_paired or WhyNotPaired("an xdist worker crashed")
        if share.plan and self._version and not self._nodes_saw_our_run(share.plan):
            why_not_paired = WhyNotPaired("the xdist workers do not all see this run's folder")
            for entry in self._results.entries():
                cases = tuple(case.replace(paired_timings=()) for case in entry.record.cases)
                record = entry.record.replace(cases=cases)
                self._results.enter(entry.replace(record=record))
        return share.replace(profile=kernels, why_not_paired=why_not_paired)

    def _nodes_saw_our_run(self, plan: Plan) -> bool:
        """Another host may have a run of its own, whose iterations are not ours."""
        try:
            ours = identify(self._open_recording(plan).other_versions())
        except SetupError:
            return True  # The nodes met it too, or recording will.
        return all(share.other_versions in (None, ours) for share in self._shares)

    def _open_recording(self, plan: Plan) -> Recording:
        assert self._version is not None
        if any(share.plan and share.plan.scope != plan.scope for share in self._shares):
            raise SetupError("the xdist workers differ in their problem files or GPU models.")
        if self._recording is None:
            self._recording = Recording(self._config, plan, self._version, self._results)
        return self._recording
