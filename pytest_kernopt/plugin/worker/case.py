"""A case that takes its samples when the controller says, in turns with another process's."""

from __future__ import annotations

import contextlib
import statistics
import sys
from collections.abc import Callable
from types import FrameType

from pytest_kernopt.backends.device import synchronize
from pytest_kernopt.backends.triton.autotune import sharing
from pytest_kernopt.backends.triton.kernels import file_of_launch
from pytest_kernopt.core.introspection import file_of_module, is_users
from pytest_kernopt.core.records import CaseRecord
from pytest_kernopt.harness.case import Conditions
from pytest_kernopt.harness.rerun import Side, TimedAgain
from pytest_kernopt.harness.result import Result
from pytest_kernopt.harness.spec import Subject
from pytest_kernopt.harness.timing.measure import Call, Workload
from pytest_kernopt.plugin.worker import meeting

__tracebackhide__ = True

# Says something to the controller, and returns what that says next.
Exchange = Callable[[object], object]


class MeetingCase(TimedAgain):
    """Today's has passed its checks, as `earlier` records. The commit's is not checked."""

    def __init__(
        self,
        title: str,
        earlier: CaseRecord,
        load: Callable[[], Subject],
        conditions: Conditions,
        exchange: Exchange,
    ) -> None:
        super().__init__(title, earlier, load, conditions)
        self._exchange = exchange

    def benchmark(self) -> Result:
        if isinstance(asked := self._say(meeting.Arrived(self._earlier.name)), meeting.WarmUp):
            with self._reporting():
                side = self._side(self._referee)
                warm = self._warm_up(side, asked.choices)
                with self._runtime.turns.lock.released():
                    self._take_turns(side, warm)
        return Result(self._earlier, self._conditions.skip)

    def _take_turns(self, side: Side, reply: object) -> None:
        while isinstance(asked := self._exchange(reply), meeting.Take):
            try:
                reply = meeting.Taken(self._median_us(side, asked.count))
            except BaseException as error:
                self._exchange(meeting.Failed(f"{type(error).__name__}: {error}"))
                raise

    def _say(self, message: object) -> object:
        synchronize(self._runtime.device)
        with self._runtime.turns.lock.released():
            return self._exchange(message)

    def _warm_up(self, side: Side, choices: dict[str, str]) -> meeting.Warm:
        with sharing(choices) as chosen:
            side.warm_up({})
        functions, kernels = _files_run_by(side)
        timer = self._runtime.timer
        self._median_us(side, 1)  # What the timer sets up must not fall outside this turn.
        tensors = self._referee.first.arguments.tensors.values()
        inputs = ", ".join(f"{each.dtype}{list(each.shape)}" for each in tensors)
        files = filter(None, map(file_of_module, list(sys.modules.values())))
        imported = frozenset(filter(is_users, files))
        return meeting.Warm(
            chosen, timer.name, inputs.replace("torch.", ""), functions, kernels, imported
        )

    def _median_us(self, side: Side, count: int) -> float:
        ready: list[Call] = []
        with contextlib.ExitStack() as turn:

            def prepare() -> None:
                turn.close()
                ready[:] = [turn.enter_context(side.ready())]

            work = Workload(lambda: ready[0](), prepare)
            samples = self._runtime.timer.sample(work, count, side.host_us)
        synchronize(self._runtime.device)
        return statistics.median(each.duration_us for each in samples)


def _files_run_by(side: Side) -> tuple[frozenset[str], frozenset[str]]:
    functions, kernels = set(), set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            functions.add(frame.f_code.co_filename)
            if kernel := file_of_launch(frame):
                kernels.add(kernel)

    with side.ready() as call:
        before = sys.getprofile()
        sys.setprofile(note)
        try:
            call()
        finally:
            sys.setprofile(before)
    return frozenset(functions), frozenset(kernels)
