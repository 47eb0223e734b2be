"""The pytest that the user started under pytest-xdist. It runs no test, and needs no GPU.

Each node is a controller with a worker of its own. A finished test comes on its last pytest report,
so that it outlives a node's crash. Paired timings and profiles come when the node is done.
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
from pytest_kernopt.plugin.stages import ending, gating
from pytest_kernopt.plugin.stages.recording import Plan, Recording, read_version
from pytest_kernopt.runs.history.assessment import WhyNotPaired
from pytest_kernopt.runs.history.run import Version


class Coordinator(SessionOwner):
    """The role of the process that gathers the xdist nodes' results and ends the session."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self._version: Version | None = None
        self._recording: Recording | None = None
        self._node_reports: list[ending.ControllerReport] = []
        self._ncu_folder: Path | None = None
        self._nodes: set[str] = set()
        self._lost_a_node = False
        self._was_stopped_by_a_node = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """Check the files. A suite with no option of ours skips this: we join at its first test."""
        with as_usage_error(self._config):
            settings = settings_of(self._config)
            SessionPreflight(self._config).check_files()
            gating.baseline_of(self._config)
            if settings.kernel and settings.record:
                self._version = read_version(settings)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[options.XDIST_KEY] = gating.for_nodes(self._config)

    def take_test(self, node: Any, sent: dict[str, Any]) -> None:
        """Take in the finished test that came on a node's teardown report."""
        self._nodes.add(node.gateway.id)
        self._results.setup_failed |= sent["setup_failed"]
        self._add_test(node, sent["test"])

    def take_report(self, node: Any, sent: dict[str, Any]) -> None:
        """Take in what a node sent at its end."""
        config = self._config
        self._results.setup_failed |= sent["setup_failed"]
        self._node_reports.append(from_plain(ending.ControllerReport, sent["report"]))
        self._lacks_counters |= self._node_reports[-1].lacks_counters
        lines = self._terminal.closing_lines
        lines += [line for line in sent["lines"] if line not in lines]
        for test in sent["amended"]:
            self._add_test(node, test)
        if sent["ncu_files"]:
            stays = self._version is None
            self._ncu_folder = self._ncu_folder or ending.new_reports_folder(config, stays)
            ending.add_ncu_files(self._ncu_folder, sent["ncu_files"])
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
        if gpus := {test.device.uuid for test in self._results.tests()} - {None}:
            nodes = plural(len(self._nodes), "xdist worker")
            line = f"{nodes} took turns on {plural(len(gpus), 'GPU')}"
            self._terminal.closing_lines.insert(0, line)
        self._set_exit_code(session, ran_to_the_end or self._was_stopped_by_a_node)

    def _add_test(self, node: Any, data: object) -> None:
        test = from_plain(FinishedTest, data)
        if self._config.getoption("dist") == "each":
            name = node.gateway.id
            record = test.record.replace(name=f"{test.record.name}@{name}")
            rows = tuple(row.replace(name=f"{row.name}@{name}") for row in test.rows)
            test = test.replace(record=record, rows=rows, node=name)
        self._results.add(test)

    def _close(self, session: pytest.Session) -> None:
        session_end = ending.SessionEnd(session, self._results, self._terminal)
        if self._lost_a_node and settings_of(self._config).ncu:
            self._terminal.closing_lines.append("NOT PROFILED: the tests of a crashed xdist worker")
        if self._node_reports:
            session_end.conclude(self._merged_report(), self._ncu_folder, self._open_recording)
        elif self._version and self._results.tests():
            self._terminal.closing_lines.append("NOT RECORDED: no xdist worker came to its end")
        session_end.close_gate()

    def _merged_report(self) -> ending.ControllerReport:
        """Merge the nodes' reports, and drop paired timings that were against another run."""
        report = ending.merged(self._node_reports)
        order = {
            case.label(test.record.name): test.position
            for test in self._results.tests()
            for case in test.record.cases
        }
        kernels = tuple(sorted(report.profile, key=lambda kernel: order.get(kernel.case or "", 0)))
        why_not_paired = report.why_not_paired
        if self._lost_a_node:
            why_not_paired = why_not_paired or WhyNotPaired("an xdist worker crashed")
        if report.plan and self._version and not self._nodes_saw_our_run(report.plan):
            why_not_paired = WhyNotPaired("the xdist workers do not all see this run's folder")
            for test in self._results.tests():
                cases = tuple(case.replace(paired_timings=()) for case in test.record.cases)
                self._results.add(test.replace(record=test.record.replace(cases=cases)))
        return report.replace(profile=kernels, why_not_paired=why_not_paired)

    def _nodes_saw_our_run(self, plan: Plan) -> bool:
        """Return whether all nodes saw our iterations. Another host may have a run of its own."""
        try:
            ours = ending.identify(self._open_recording(plan).run.other_versions())
        except SetupError:
            return True  # The nodes met it too, or recording will.
        return all(report.other_versions in (None, ours) for report in self._node_reports)

    def _open_recording(self, plan: Plan) -> Recording:
        assert self._version is not None
        if any(report.plan and report.plan.scope != plan.scope for report in self._node_reports):
            raise SetupError("the xdist workers differ in their problem files or GPU models.")
        if self._recording is None:
            self._recording = Recording(self._config, plan, self._version, self._results)
        return self._recording
