"""`--kernopt-baseline=git:REF`: a test runs again in two workers, which are timed in turns.

The commit's has a process of its own, with its own fixtures and imports. In one process, today's
constants, enums and settings would reach the old code, and make a regression look like a tie.
"""

from __future__ import annotations

import contextlib
import dataclasses
import random
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

import pytest

from pytest_kernopt.backends.lock import lock_of
from pytest_kernopt.core import stats
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import CaseRecord, Timing
from pytest_kernopt.core.stats import STORED_MARGINS
from pytest_kernopt.core.text import one_line
from pytest_kernopt.harness.timing.interleave import Times, pairs_until_precise
from pytest_kernopt.plugin import benchmarks, reports
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.stages.commit_worker import CommitWorker, NoBaseline
from pytest_kernopt.plugin.worker import meeting, protocol, remote
from pytest_kernopt.plugin.worker.client import Worker, WorkerLost
from pytest_kernopt.runs.gate.checkout import Commit
from pytest_kernopt.runs.gate.saved import marks_of
from pytest_kernopt.runs.gate.verdicts import Measured

Reply = TypeVar("Reply")

_FROM_A_WAITING_TEST = (meeting.Arrived, meeting.Warm, meeting.Taken, meeting.Failed)
_MAX_REASON = 300
# A short call's first sample after the other process's turn is slow, so it gets several.
_SAMPLES_A_TURN, _SHORT_CALL_US = 5, 1000


class CommitDuels:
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
        self._then: _Party | None = None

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
            remote.key_of(item),
            remote.key_of(nextitem) if nextitem else None,
            settings_of(self._config).tool_timeout_s,
            protocol.Capture(cases, tool="meeting"),
        )
        today, failure = _Party(self._config, worker, request, _todays_failure), None
        found: dict[str, Measured | str] = {}
        try:
            while found.keys() != timed.keys():
                name = today.ask(meeting.Leave(), meeting.Arrived).case
                if name in timed.keys() - found.keys():
                    try:
                        then = self._commit_at(name, item, request)
                        found[name] = self._meet(item, timed[name], today, then)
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

    def _commit_at(self, case: str, item: pytest.Item, todays: protocol.RunTest) -> _Party:
        """Its test starts over if it has passed that case, or ended in search of another."""
        if self._then is not None:
            with contextlib.suppress(NoBaseline):
                return self._then.go_to(case)
        self._let_commit_finish()
        worker, test = self._commit.find(item)
        request = dataclasses.replace(todays, test=test, next_test=None)
        self._then = _Party(self._config, worker, request, _commits_failure)
        return self._then.go_to(case)

    def _let_commit_finish(self) -> None:
        then, self._then = self._then, None
        if then is not None:
            then.finish()

    def _meet(self, item: pytest.Item, case: CaseRecord, today: _Party, then: _Party) -> Measured:
        assert case.timing is not None
        mine = today.ask(meeting.WarmUp({}), meeting.Warm)
        theirs = then.ask(meeting.WarmUp(mine.choices), meeting.Warm)
        device, is_kernel_file = today.worker.device(), case.source_hash is not None
        if why_not := self._commit.overlay.why_no_baseline(theirs, is_kernel_file):
            raise NoBaseline(why_not)
        if theirs.timer != mine.timer or (device.interpreter and theirs.kernels_in):
            raise NoBaseline("it cannot be timed there as it is here")
        if theirs.inputs != mine.inputs:
            raise NoBaseline(f"its inputs were {theirs.inputs}, and are {mine.inputs}")
        max_time_s = benchmarks.sampling_for(item, settings_of(self._config)).max_time_s
        lock = lock_of(device.uuid)
        lock.waiting = lambda: remote.telling_of_wait(self._config)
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


class _Party:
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

    def go_to(self, case: str) -> _Party:
        while self.ask(meeting.Leave(), meeting.Arrived).case != case:
            pass
        return self

    def ask(self, message: object, kind: type[Reply]) -> Reply:
        if not isinstance(reply := self._next(message), kind):
            raise self._failure(self._why_over or "it times no such case")
        return reply

    def finish(self) -> None:
        while self._is_waiting:
            self._next(meeting.Leave())
        self.worker.process.take_output()

    def _next(self, message: object) -> object:
        """None once the test is over."""
        if self._is_waiting:
            self._is_waiting = False
            self.worker.process.send(message)
        try:
            for reply in self._messages:
                if isinstance(reply, meeting.Failed):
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


def _in_turns(today: _Party, then: _Party, timing: Timing, max_time_s: float) -> Times:
    is_short = max(timing.median_us, timing.host_us) < _SHORT_CALL_US
    take, order = meeting.Take(_SAMPLES_A_TURN if is_short else 1), random.Random()

    def take_pair() -> Times:
        times: Times = [], []
        for side in order.sample((0, 1), 2):
            times[side].append((today, then)[side].ask(take, meeting.Taken).median_us)
        return times

    return pairs_until_precise(take_pair, max_time_s)


def _todays_failure(why: str) -> Exception:
    return SetupError(
        f"the gate runs a test a second time, and this one did not get as far again: {why}\n"
        "Make it repeatable, or gate on a saved baseline."
    )


def _commits_failure(why: str) -> Exception:
    return NoBaseline(f"the test does not get as far there: {why}")
