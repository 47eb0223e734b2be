"""Times a test in turns with an earlier commit's, for `--kernopt-baseline=git:REF`.

The test runs again in two workers. The commit's has a process of its own, with its own fixtures and
imports. In one process, the current constants, enums and settings would reach the old code, and
make a regression look like a tie.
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
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pytest

from pytest_kernopt.backends.lock import lock_of
from pytest_kernopt.core import stats
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.introspection import file_of_module
from pytest_kernopt.core.records import CaseRecord, Timing
from pytest_kernopt.core.text import one_line
from pytest_kernopt.harness.timing.turns import Times, pairs_until_precise
from pytest_kernopt.plugin import benchmarks, markers, reports
from pytest_kernopt.plugin.collection import BuiltinTests
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.options import ENVIRONMENT
from pytest_kernopt.plugin.worker import client, protocol
from pytest_kernopt.plugin.worker.client import Worker, WorkerLost
from pytest_kernopt.plugin.worker.process import WorkerProcess
from pytest_kernopt.plugin.worker.progress import announcing_wait
from pytest_kernopt.runs.gate.checkout import Commit, Overlay, lay_out
from pytest_kernopt.runs.gate.verdicts import Measured, marks_of

Reply = TypeVar("Reply")

_FROM_A_WAITING_TEST = (
    protocol.AtBenchmark,
    protocol.WarmedUp,
    protocol.SamplesTaken,
    protocol.SamplingFailed,
)
_FOLDER_FILES = ("conftest.py", "__init__.py")
_MAX_REASON = 300
# A short call's first sample after the other process's turn is slow, so it gets several.
_SAMPLES_A_TURN, _SHORT_CALL_US = 5, 1000


class NoBaseline(Exception):
    """The commit cannot give a baseline for a case, for the reason in the message."""


@dataclass
class CommitWorker:
    """A worker that runs this session's tests in a checkout of an earlier commit."""

    config: pytest.Config
    sys_path: Sequence[str]
    commit: Commit
    items: Sequence[pytest.Item]

    def __post_init__(self) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="kernopt-commit-")).resolve()
        self._worker: Worker | None = None
        self._why_no_worker: str | None = None
        self.config.add_cleanup(self.stop)
        self.overlay = Overlay(lay_out(self.commit, self._scratch))
        self._checkout = self.overlay.checkout
        self._imported = {
            name: Path(file)
            for name, module in list(sys.modules.items())
            if (file := file_of_module(module)) and self._checkout.name_today(file)
        }
        self._new_kernels: set[Path] = set()
        self._test_files: dict[Path, list[Path]] = {}
        self._files: list[str] = []
        self._add_current_files(self.items)
        self._worker = self._start()

    def find(self, item: pytest.Item) -> tuple[Worker, protocol.TestKey]:
        """Return the worker and its key for a test, or raise NoBaseline if it has no such test."""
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

    def _add_current_files(self, items: Sequence[pytest.Item]) -> None:
        """Put the current tests and problems into the checkout, with the files that they need."""
        overlay = self.overlay
        bound = {kernel: item for item in items if (kernel := markers.candidate_of(item))}
        self._new_kernels = {kernel for kernel in bound if not overlay.add_kernel(kernel)}
        for problem in (markers.bind(item).problem for item in bound.values()):
            files = (problem.reference, problem.task_file)
            overlay.replace(file for file in files if file and file not in bound)
            overlay.add_missing(path.absolute() for path in problem.files())
        for path in dict.fromkeys(item.path for item in items if not item.getparent(BuiltinTests)):
            self._test_files[path] = overlay.add_test(path)
            above = (folder / name for folder in path.parents for name in _FOLDER_FILES)
            beside = (file for file in self._imported.values() if file.parent == path.parent)
            overlay.add_missing([*above, *beside])
        overlay.add_missing(filter(None, [self.config.inipath]))
        for file in map(Path, client.files_of(items)):
            self._files += map(str, self._places_of(file))

    def _places_of(self, test_file: Path) -> list[Path]:
        return self._test_files.get(test_file) or [self._checkout.place_of(test_file)]

    def _collected(self) -> Worker:
        """Return a usable worker that has collected the tests, or raise NoBaseline."""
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
        """Start a worker on this session's command line, with its paths moved to the checkout."""
        settings, place_of = settings_of(self.config), self._checkout.place_of
        start = client.start_message(self.config)
        options = {
            "kernopt_kernel": [str(place_of(kernel)) for kernel in settings.every_kernel] or None,
            "kernopt_ref": str(place_of(settings.ref)) if settings.ref else None,
        }
        # An editable install may lead to its package by a hook, and not by sys.path.
        roots = []
        for name, file in self._imported.items():
            depth = name.count(".") + 1 if file.name == "__init__.py" else name.count(".")
            if depth < len(file.parents):
                roots.append(file.parents[depth])
        here = self.config.invocation_params.dir
        folders = [here / folder for folder in self.sys_path]
        folders += [*dict.fromkeys(roots), self._checkout.commit.root]
        args, cwd = start.args, place_of(here)
        if cwd == here:  # From outside the repository, they would lead to the current files.
            args = tuple(_made_absolute(arg, here) for arg in args)
        start = start.replace(
            args=tuple(map(self._checkout.with_old_paths, args)),
            options={**start.options, **options},
            coverage=None,
            sys_path=tuple(str(place_of(folder)) for folder in folders),
        )
        cwd.mkdir(parents=True, exist_ok=True)
        environment = self.config.stash.get(ENVIRONMENT, None)  # It lacks what our imports set.
        process = WorkerProcess.start(self.sys_path, cwd, environment=environment)
        return Worker(self.config, start, process)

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
    """The gate's baseline for a commit, which is timed in turns with the current version."""

    def __init__(self, commit_worker: CommitWorker) -> None:
        self.name = commit_worker.commit.name
        self._config = commit_worker.config
        self._commit = commit_worker
        self._old: _TestRun | None = None

    def compare(
        self,
        worker: Worker,
        nextitem: pytest.Item | None,
        item: pytest.Item,
        cases: tuple[CaseRecord, ...],
    ) -> dict[str, Measured | str]:
        """Return each timed case's measurement by its key, or why it has no baseline.

        It raises SetupError if the current version fails. Only the commit's failures leave a case
        with no baseline.
        """
        if not (timed := {case.key: case for case in cases if case.timing}):
            return {}
        timeout_s = settings_of(self._config).tool_timeout_s
        rerun = protocol.Rerun(cases, purpose="commit")
        request = client.run_request(item, nextitem, timeout_s, rerun)
        current, failure = _TestRun(self._config, worker, request, _current_failure), None
        found: dict[str, Measured | str] = {}
        try:
            while found.keys() != timed.keys():
                name = current.ask(protocol.Continue(), protocol.AtBenchmark).case
                if name in timed.keys() - found.keys():
                    try:
                        old = self._commit_at(name, item, request)
                        found[name] = self._time_both(item, timed[name], current, old)
                    except NoBaseline as error:
                        found[name] = self._reason(error)
        except SetupError as error:
            failure = error
        self._let_commit_finish()  # Ctrl-C skips this, and the workers are killed.
        current.finish()
        if failure is not None:
            raise failure
        return found

    def stop(self) -> None:
        self._commit.stop()

    def _commit_at(self, case: str, item: pytest.Item, request: protocol.RunTest) -> _TestRun:
        """Bring the commit's test to a case's `benchmark()`.

        The test starts over if it has passed that case, or ended in search of another.
        """
        if self._old is not None:
            with contextlib.suppress(NoBaseline):
                return self._old.go_to(case)
        self._let_commit_finish()
        worker, test = self._commit.find(item)
        request = request.replace(test=test, next_test=None)
        self._old = _TestRun(self._config, worker, request, _commits_failure)
        return self._old.go_to(case)

    def _let_commit_finish(self) -> None:
        old, self._old = self._old, None
        if old is not None:
            old.finish()

    def _time_both(
        self, item: pytest.Item, case: CaseRecord, current: _TestRun, old: _TestRun
    ) -> Measured:
        assert case.timing is not None
        ours = current.ask(protocol.WarmUp({}), protocol.WarmedUp)
        theirs = old.ask(protocol.WarmUp(ours.choices), protocol.WarmedUp)
        device, is_kernel_file = current.worker.device(), case.source_hash is not None
        if why_not := self._commit.overlay.why_no_baseline(theirs.files, is_kernel_file):
            raise NoBaseline(why_not)
        if theirs.timer != ours.timer or (device.interpreter and theirs.files.triton_kernels):
            raise NoBaseline("it cannot be timed there as it is here")
        if theirs.inputs != ours.inputs:
            raise NoBaseline(f"its inputs were {theirs.inputs}, and are {ours.inputs}")
        max_time_s = benchmarks.sampling_for(item, settings_of(self._config)).max_time_s
        lock = lock_of(device.uuid)
        lock.waiting = lambda: announcing_wait(self._config)
        with lock.alone():
            now, before = _in_turns(current, old, case.timing, 2 * max_time_s)
        return Measured(
            baseline_us=statistics.median(before),
            now_us=statistics.median(now),
            ratio=stats.of_pairs(now, before),
            margin=stats.STORED_MARGINS[case.timing.timer],
            doubts=marks_of(case.timing.notes),
            baseline_bytes=theirs.peak_bytes,
            now_bytes=ours.peak_bytes,
        )

    def _reason(self, error: NoBaseline) -> str:
        folder = self._commit.overlay.checkout.folder
        return one_line(str(error).replace(f"{folder}/", ""), _MAX_REASON)


@dataclass
class _TestRun:
    """One version's run of the test, which begins when it is first needed."""

    config: pytest.Config
    worker: Worker
    request: protocol.RunTest
    make_error: Callable[[str], Exception]

    def __post_init__(self) -> None:
        self._messages = self.worker.run(self.request)
        self._why_over = ""
        self._is_waiting = False

    def go_to(self, case: str) -> _TestRun:
        """Let the test go on until it waits in this case's `benchmark()`."""
        while self.ask(protocol.Continue(), protocol.AtBenchmark).case != case:
            pass
        return self

    def ask(self, message: object, kind: type[Reply]) -> Reply:
        """Send a message and return the reply, or raise if the reply is not of this kind."""
        if not isinstance(reply := self._next(message), kind):
            raise self.make_error(self._why_over or "it times no such case")
        return reply

    def finish(self) -> None:
        while self._is_waiting:
            self._next(protocol.Continue())
        self.worker.process.take_output()

    def _next(self, message: object) -> object:
        """Send a message if the test waits for one. Return its reply, or None once it is over."""
        if self._is_waiting:
            self._is_waiting = False
            self.worker.process.send(message)
        try:
            for reply in self._messages:
                if isinstance(reply, protocol.SamplingFailed):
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
        """Keep the first line of the first failure or skip, as the reason why the test is over."""
        report = self.config.hook.pytest_report_from_serializable(
            config=self.config, data=sent.data
        )
        if not report.passed and not self._why_over:
            self._why_over = reports.message_of(report).strip().partition("\n")[0]


def _in_turns(current: _TestRun, old: _TestRun, timing: Timing, max_time_s: float) -> Times:
    """Return the two versions' times, taken in pairs of random order until they are precise."""
    is_short = max(timing.median_us, timing.host_us) < _SHORT_CALL_US
    request, order = protocol.TakeSamples(_SAMPLES_A_TURN if is_short else 1), random.Random()
    runs = current, old

    def take_pair(kept: int) -> Times:
        times: Times = [], []
        for side in order.sample((0, 1), 2):
            times[side].append(runs[side].ask(request, protocol.SamplesTaken).median_us)
        return times

    return pairs_until_precise(take_pair, max_time_s)


def _current_failure(why: str) -> Exception:
    return SetupError(
        f"the gate runs a test a second time, and this one did not get as far again: {why}\n"
        "Make it repeatable, or gate on a saved baseline."
    )


def _commits_failure(why: str) -> Exception:
    return NoBaseline(f"the test does not get as far there: {why}")
