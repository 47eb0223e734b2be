"""`--kernopt-baseline=git:REF`: a test runs again in two workers, which are timed in turns.

The commit's has a process of its own, with its own fixtures and imports. In one process, today's
constants, enums and settings would reach the old code, and make a regression look like a tie.

A worker that runs this session's tests in an earlier commit's files.
"""

from __future__ import annotations

import contextlib
import os
import random
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import pytest

from pytest_kernopt.backends.lock import lock_of
from pytest_kernopt.core import stats
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.introspection import file_of_module
from pytest_kernopt.core.records import CaseRecord, Timing
from pytest_kernopt.core.stats import STORED_MARGINS
from pytest_kernopt.core.text import one_line
from pytest_kernopt.harness.timing.measure import Times, pairs_until_precise
from pytest_kernopt.plugin import benchmarks, markers, reports
from pytest_kernopt.plugin.collection import BuiltinTests
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.options import ENVIRONMENT
from pytest_kernopt.plugin.worker import client, protocol
from pytest_kernopt.plugin.worker.client import Worker, WorkerLost
from pytest_kernopt.runs.gate.checkout import Commit, Overlay, lay_out
from pytest_kernopt.runs.gate.verdicts import Measured, marks_of

Reply = TypeVar("Reply")

_FROM_A_WAITING_TEST = (protocol.Arrived, protocol.Warm, protocol.Taken, protocol.Failed)
_MAX_REASON = 300
# A short call's first sample after the other process's turn is slow, so it gets several.
_SAMPLES_A_TURN, _SHORT_CALL_US = 5, 1000


class NoBaseline(Exception):
    pass


class CommitWorker:
    def __init__(
        self,
        config: pytest.Config,
        sys_path: Sequence[str],
        commit: Commit,
        items: Sequence[pytest.Item],
    ) -> None:
        self._config = config
        self._sys_path = sys_path
        self._scratch = Path(tempfile.mkdtemp(prefix="kernopt-commit-")).resolve()
        self._worker: Worker | None = None
        self._why_no_worker: str | None = None
        config.add_cleanup(self.stop)
        self.overlay = Overlay(lay_out(commit, self._scratch))
        self._checkout = self.overlay.checkout
        self._imported = {
            name: Path(file)
            for name, module in list(sys.modules.items())
            if (file := file_of_module(module)) and self._checkout.name_today(file)
        }
        self._new_kernels: set[Path] = set()
        self._test_files: dict[Path, list[Path]] = {}
        self._files: list[str] = []
        self._add_todays_files(items)
        self._worker = self._start()

    def find(self, item: pytest.Item) -> tuple[Worker, protocol.TestKey]:
        if (kernel := markers.candidate_of(item)) in self._new_kernels:
            raise NoBaseline(f"there was no {kernel.name} then")
        worker = self._collected()
        collected, paths = worker.collect(self._files), self._places_of(item.path)
        for key in ((str(path), reports.name_in_file(item)) for path in paths):
            if key in collected.tests:
                return worker, key
        errors = [text for file, text in collected.errors if Path(file) in paths]
        raise NoBaseline(f"this test is not collected there{_last_error(errors)}")

    def stop(self) -> None:
        self._stop_worker()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _add_todays_files(self, items: Sequence[pytest.Item]) -> None:
        overlay = self.overlay
        bound = {kernel: item for item in items if (kernel := markers.candidate_of(item))}
        self._new_kernels = {kernel for kernel in bound if not overlay.add_kernel(kernel)}
        for problem in (markers.bind(item).problem for item in bound.values()):
            overlay.replace(
                f for f in (problem.reference, problem.task_file) if f and f not in bound
            )
            overlay.add_missing(path.absolute() for path in problem.files())
        for path in dict.fromkeys(i.path for i in items if not i.getparent(BuiltinTests)):
            self._test_files[path] = overlay.add_test(path)
            above = (
                each / name for each in path.parents for name in ("conftest.py", "__init__.py")
            )
            beside = (file for file in self._imported.values() if file.parent == path.parent)
            overlay.add_missing([*above, *beside])
        overlay.add_missing(filter(None, [self._config.inipath]))
        for file in map(Path, client.files_of(items)):
            self._files += map(str, self._places_of(file))

    def _places_of(self, test_file: Path) -> list[Path]:
        return self._test_files.get(test_file) or [self._checkout.place_of(test_file)]

    def _collected(self) -> Worker:
        if self._worker is not None and not self._worker.usable:
            self._stop_worker()
        if self._why_no_worker is None:
            self._worker = self._worker or self._start()
            try:
                self._worker.collect(self._files)
                return self._worker
            except SetupError as error:
                self._why_no_worker = f"pytest does not start there{_last_error([str(error)])}"
        raise NoBaseline(self._why_no_worker)

    def _start(self) -> Worker:
        config, settings, place_of = (
            self._config,
            settings_of(self._config),
            self._checkout.place_of,
        )
        start = client.start_message(config)
        options = {
            "kernopt_kernel": [str(place_of(each)) for each in settings.every_kernel] or None,
            "kernopt_ref": str(place_of(settings.ref)) if settings.ref else None,
        }
        # An editable install may lead to its package by a hook, and not by sys.path.
        roots = dict.fromkeys(
            root
            for name, file in self._imported.items()
            for root in file.parents[name.count(".") + (file.name == "__init__.py") :][:1]
        )
        here = config.invocation_params.dir
        folders = (*(here / each for each in self._sys_path), *roots, self._checkout.commit.root)
        args = start.args
        if place_of(here) == here:  # From outside the repository, they would lead to today's files.
            args = tuple(_made_absolute(each, here) for each in args)
        start = start.replace(
            args=tuple(map(self._checkout.with_old_paths, args)),
            options={**start.options, **options},
            coverage=None,
            sys_path=tuple(str(place_of(each)) for each in folders),
        )
        place_of(here).mkdir(parents=True, exist_ok=True)
        environment = config.stash.get(ENVIRONMENT, None)  # Without what today's imports have set.
        return client.launch(config, self._sys_path, start, place_of(here), environment=environment)

    def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()


def _made_absolute(argument: str, here: Path) -> str:
    option, equals, value = argument.partition("=") if argument[:2] == "--" else ("", "", argument)
    is_path = bool(value) and os.path.exists(here / value.partition("::")[0])
    return f"{option}{equals}{os.path.normpath(here / value)}" if is_path else argument


def _last_error(texts: Sequence[str]) -> str:
    lines = [line for text in texts for line in text.splitlines() if line.strip()]
    return f": {lines[-1].removeprefix('E ').strip()}" if lines else ""


class CommitTiming:
    def __init__(
        self,
        config: pytest.Config,
        sys_path: Sequence[str],
        commit: Commit,
        items: Sequence[pytest.Item],
    ) -> None:
        self.name = commit.name
        self._config = config
        self._commit = CommitWorker(config, sys_path, commit, items)
        self._then: _TestRun | None = None

    def compare(
        self,
        worker: Worker,
        nextitem: pytest.Item | None,
        item: pytest.Item,
        cases: tuple[CaseRecord, ...],
    ) -> dict[str, Measured | str]:
        """Raises if today's side fails. Only the commit's failures leave no baseline."""
        if not (timed := {case.name: case for case in cases if case.timing}):
            return {}
        request = protocol.RunTest(
            client.key_of(item),
            client.key_of(nextitem) if nextitem else None,
            settings_of(self._config).tool_timeout_s,
            protocol.Capture(cases, tool="commit"),
        )
        today, failure = _TestRun(self._config, worker, request, _todays_failure), None
        found: dict[str, Measured | str] = {}
        try:
            while found.keys() != timed.keys():
                name = today.ask(protocol.Leave(), protocol.Arrived).case
                if name in timed.keys() - found.keys():
                    try:
                        then = self._commit_at(name, item, request)
                        found[name] = self._time_both(item, timed[name], today, then)
                    except NoBaseline as error:
                        found[name] = self._reason(error)
        except SetupError as error:
            failure = error
        self._let_commit_finish()  # Not after Ctrl-C, when the workers are killed.
        today.finish()
        if failure is not None:
            raise failure
        return found

    def stop(self) -> None:
        self._commit.stop()

    def _commit_at(self, case: str, item: pytest.Item, todays: protocol.RunTest) -> _TestRun:
        """Its test starts over if it has passed that case, or ended in search of another."""
        if self._then is not None:
            with contextlib.suppress(NoBaseline):
                return self._then.go_to(case)
        self._let_commit_finish()
        worker, test = self._commit.find(item)
        request = todays.replace(test=test, next_test=None)
        self._then = _TestRun(self._config, worker, request, _commits_failure)
        return self._then.go_to(case)

    def _let_commit_finish(self) -> None:
        then, self._then = self._then, None
        if then is not None:
            then.finish()

    def _time_both(
        self, item: pytest.Item, case: CaseRecord, today: _TestRun, then: _TestRun
    ) -> Measured:
        assert case.timing is not None
        mine = today.ask(protocol.WarmUp({}), protocol.Warm)
        theirs = then.ask(protocol.WarmUp(mine.choices), protocol.Warm)
        device, is_kernel_file = today.worker.device(), case.source_hash is not None
        if why_not := self._commit.overlay.why_no_baseline(theirs.files, is_kernel_file):
            raise NoBaseline(why_not)
        if theirs.timer != mine.timer or (device.interpreter and theirs.files.triton_kernels):
            raise NoBaseline("it cannot be timed there as it is here")
        if theirs.inputs != mine.inputs:
            raise NoBaseline(f"its inputs were {theirs.inputs}, and are {mine.inputs}")
        max_time_s = benchmarks.sampling_for(item, settings_of(self._config)).max_time_s
        lock = lock_of(device.uuid)
        lock.waiting = lambda: client.telling_of_wait(self._config)
        with lock.alone():
            now, before = _in_turns(today, then, case.timing, 2 * max_time_s)
        return Measured(
            baseline_us=statistics.median(before),
            now_us=statistics.median(now),
            ratio=stats.of_pairs(now, before),
            margin=STORED_MARGINS[case.timing.timer],
            doubts=marks_of(case.timing.notes),
        )

    def _reason(self, error: NoBaseline) -> str:
        folder = self._commit.overlay.checkout.folder
        return one_line(str(error).replace(f"{folder}/", ""), _MAX_REASON)


class _TestRun:
    """One side's run of the test, which begins when it is first needed."""

    def __init__(
        self,
        config: pytest.Config,
        worker: Worker,
        request: protocol.RunTest,
        failure: Callable[[str], Exception],
    ) -> None:
        self.worker = worker
        self._config = config
        self._messages = worker.run(request)
        self._failure = failure
        self._why_over = ""
        self._is_waiting = False

    def go_to(self, case: str) -> _TestRun:
        while self.ask(protocol.Leave(), protocol.Arrived).case != case:
            pass
        return self

    def ask(self, message: object, kind: type[Reply]) -> Reply:
        if not isinstance(reply := self._next(message), kind):
            raise self._failure(self._why_over or "it times no such case")
        return reply

    def finish(self) -> None:
        while self._is_waiting:
            self._next(protocol.Leave())
        self.worker.process.take_output()

    def _next(self, message: object) -> object:
        """None once the test is over."""
        if self._is_waiting:
            self._is_waiting = False
            self.worker.process.send(message)
        try:
            for reply in self._messages:
                if isinstance(reply, protocol.Failed):
                    self._why_over = reply.why.partition("\n")[0]
                if isinstance(reply, _FROM_A_WAITING_TEST):
                    self._is_waiting = True
                    return reply
                if isinstance(reply, protocol.Report):
                    self._note(reply)
        except WorkerLost as lost:
            self._why_over = str(lost).partition("\n")[0]
        return None

    def _note(self, sent: protocol.Report) -> None:
        config = self._config
        report = config.hook.pytest_report_from_serializable(config=config, data=sent.data)
        if not report.passed and not self._why_over:
            self._why_over = reports.message_of(report).strip().partition("\n")[0]


def _in_turns(today: _TestRun, then: _TestRun, timing: Timing, max_time_s: float) -> Times:
    is_short = max(timing.median_us, timing.host_us) < _SHORT_CALL_US
    take, order = protocol.Take(_SAMPLES_A_TURN if is_short else 1), random.Random()

    def take_pair() -> Times:
        times: Times = [], []
        for side in order.sample((0, 1), 2):
            times[side].append((today, then)[side].ask(take, protocol.Taken).median_us)
        return times

    return pairs_until_precise(take_pair, max_time_s)


def _todays_failure(why: str) -> Exception:
    return SetupError(
        f"the gate runs a test a second time, and this one did not get as far again: {why}\n"
        "Make it repeatable, or gate on a saved baseline."
    )


def _commits_failure(why: str) -> Exception:
    return NoBaseline(f"the test does not get as far there: {why}")
