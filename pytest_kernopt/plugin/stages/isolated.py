"""Sends kernel tests to the worker, and replaces the worker when a test has ruined it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import DEFAULT_TIMEOUT_S, VariationPlan
from pytest_kernopt.plugin import internals, markers, reports, xdist
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.options import is_kernel_test
from pytest_kernopt.plugin.stages.gating import Gate
from pytest_kernopt.plugin.stages.sanitizing import Sanitizing
from pytest_kernopt.plugin.worker import client, protocol

# Each costs a start of torch.
_MOST_LOSSES = 3
_PYTEST_TIMEOUT_S = pytest.StashKey[float]()


class IsolatedRunner:
    """A plugin that runs each kernel test in the worker, and logs its reports here."""

    def __init__(
        self,
        config: pytest.Config,
        sys_path: Sequence[str],
        plan_variations: Callable[[pytest.Item], VariationPlan],
    ) -> None:
        self._plan_variations = plan_variations
        self.gate: Gate | None = None
        self._config = config
        self._sys_path = sys_path
        self._worker: client.Worker | None = None
        self._files: list[str] = []
        self._unbuilt: tuple[Path, ...] = ()
        self._next_test: dict[pytest.Item, pytest.Item] = {}
        self._sanitizing = Sanitizing(config, sys_path)
        config.add_cleanup(self.stop)

    def plan(self, items: Sequence[pytest.Item]) -> None:
        """Note the kernel tests that will run, and start the worker if there is none yet."""
        self._files = self._sanitizing.files = client.files_of(items)
        self._next_test = dict(itertools.pairwise(items))
        if xdist.is_node(self._config):
            candidates = dict.fromkeys(filter(None, map(markers.candidate_of, items)))
            self._unbuilt = tuple(path for path in candidates if path.suffix == ".cu")
        self.worker()

    def worker(self) -> client.Worker:
        """Return a usable worker, which is started if need be."""
        if self._usable_worker() is None:
            self._stop_worker()
        if self._worker is None:
            self._worker = client.start_worker(self._config, self._sys_path)
        return self._worker

    def stop(self) -> None:
        self._sanitizing.stop()
        if self.gate is not None:
            self.gate.stop()
        self._stop_worker()

    def _usable_worker(self) -> client.Worker | None:
        return self._worker if self._worker is not None and self._worker.usable else None

    def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if not is_kernel_test(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        teardown = None
        for report in self._run(item, nextitem):
            if report.when == "teardown":
                teardown = report
            else:
                item.ihook.pytest_runtest_logreport(report=report)
        # Tests that ran here before may have left fixtures up for this one.
        local = pytest.CallInfo.from_call(
            lambda: internals.tear_down_for(item.session, nextitem), "teardown"
        )
        if local.excinfo is not None:
            teardown = pytest.TestReport.from_item_and_call(item, local)
        item.ihook.pytest_runtest_logreport(report=teardown)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """Adopt pytest-timeout's deadline. Its own timer would fire in this waiting process."""
        if not is_kernel_test(item):
            return None
        item.stash[_PYTEST_TIMEOUT_S] = settings.timeout
        return True

    def _run(self, item: pytest.Item, nextitem: pytest.Item | None) -> Iterator[pytest.TestReport]:
        if not xdist.is_node(self._config):
            nextitem = self._next_test.get(item)
        elif nextitem is not None and not is_kernel_test(nextitem):
            nextitem = None  # xdist does not say what comes after it.
        try:
            self._build_ahead()
            self.worker().collect(self._files)
        except SetupError as error:
            item.session.shouldfail = "kernopt has no worker process"
            yield reports.make_report(item, "setup", str(error), "setup")
            yield reports.make_report(item, "teardown")
            return
        limits = (settings_of(self._config).timeout_s, item.stash.get(_PYTEST_TIMEOUT_S, None))
        shape = markers.shape_param(item)
        tasks_limit_s = shape.timeout_s if shape is not None else None
        timeout_s = min(filter(None, limits), default=tasks_limit_s or DEFAULT_TIMEOUT_S)
        ran = self._sanitizing.amend_reports(item, self._attempt(item, nextitem, timeout_s))
        if self.gate is not None:
            ran = self.gate.amend_reports(self._usable_worker, item, nextitem, ran)
        yield from ran
        if self._usable_worker() is None:
            self._stop_worker()  # A hung kernel must not go on while other tests run.

    def _attempt(
        self, item: pytest.Item, nextitem: pytest.Item | None, timeout_s: float
    ) -> Iterator[pytest.TestReport]:
        """Run a test, and start it again in a new worker whenever it ends in a `Trial`."""
        plan = dataclasses.replace(self._plan_variations(item), deadline_s=timeout_s)
        while True:
            worker = self.worker()
            ran = client.run_in_worker(worker, item, nextitem, timeout_s, variations=plan)
            if plan.lost:  # The first attempt's setup has been reported.
                ran = (report for report in ran if report.when != "setup" or not report.passed)
            held = yield from reports.holding_back(ran, lambda _: worker.trial is not None)  # noqa: B023
            if worker.trial is None or not held:
                yield from held
                return
            lost = {**plan.lost, worker.trial: reports.attachment_of(held[0]).fault or "failed"}
            plan = dataclasses.replace(plan, lost=lost, may_begin_trials=len(lost) < _MOST_LOSSES)
            worker.usable = False
            try:
                self.worker().collect(self._files)
            except SetupError:  # The next test will say why there is no worker.
                yield from held
                return

    def _build_ahead(self) -> None:
        """Build a node's .cu files before its first test.

        xdist hands neighbouring tests to all nodes, which would otherwise wait for the same build.
        """
        files, self._unbuilt = self._unbuilt, ()
        if files:
            self.worker().collect(self._files)
            with contextlib.suppress(client.WorkerLost):  # That file's own tests will say why.
                list(self.worker().run(protocol.Build(files, DEFAULT_TIMEOUT_S)))
