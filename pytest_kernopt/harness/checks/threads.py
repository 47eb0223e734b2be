"""The `threads` check: a thread that is still at work when the candidate returns."""

import contextlib
import linecache
import re
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal

from pytest_kernopt.core.introspection import file_of, is_users
from pytest_kernopt.harness.candidate import CandidateRunner, CheckedCall
from pytest_kernopt.harness.check import Check
from pytest_kernopt.harness.tensors.cloning import snapshot
from pytest_kernopt.harness.tensors.compare import identical
from pytest_kernopt.harness.tensors.pairing import OUTPUT

# New threads are held back this long, so that a quick one cannot finish first by luck.
_DELAY_S = 0.02
_PATIENCE_S = 2.0
_POLL_S = 0.001
_WAITS_FOR_WORK = re.compile(r"\.(get|wait|acquire|recv|select|poll|accept)\(")

# These threads were there first, or were waited for in vain.
_ignored = weakref.WeakSet(threading.enumerate())


class Threads(Check):
    name = "threads"
    order = 90
    remedy = "join the thread, or wait for its future, before returning"

    @contextlib.contextmanager
    def around_call(self, runner: CandidateRunner, call: CheckedCall) -> Iterator[None]:
        threads = ThreadWatch()
        with threads:
            yield
        if runner.spec.forbids_new_threads and threads.new:
            name = min(thread.name for thread in threads.new)
            self.fail(f"the thread {name} outlives the call, which the problem's rules forbid")
        result = {OUTPUT: call.returned, **call.arguments.tensors}
        on_return = snapshot(result) if threads.alive else None
        late = threads.settle()
        call.wait()
        if late:
            self.fail(f"the thread {late} is at work after the call")
        if on_return is not None and not identical(result, on_return):
            self.fail("its result changes after the call has returned")


class ThreadWatch:
    """A watch on the threads of one call.

    One that waits for work, as a pool's does, is no fault.
    """

    def __init__(self) -> None:
        self._before = set(threading.enumerate())
        self._begun: set[threading.Thread] = set()
        self._may_begin = threading.Event()
        self._delay_ends: float | None = None
        self._profiler = threading.getprofile()

    def __enter__(self) -> None:
        threading.setprofile(self._hold_back)

    def __exit__(self, *error: object) -> None:
        threading.setprofile(self._profiler)
        others = set(threading.enumerate()) - {threading.current_thread()}
        self.alive = [thread for thread in others if thread not in _ignored]
        self.new = set(filter(_runs_users_code, set(self.alive) - self._before))
        self._not_begun = self.new - self._begun

    def settle(self) -> str | None:
        """Wait until the threads have ended or are idle, and name one that outlived the call."""
        self._may_begin.set()
        deadline, working = time.monotonic() + _PATIENCE_S, self.alive
        while working and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            working = [thread for thread in self.alive if self._state(thread) != "idle"]
        _ignored.update(working)
        late = [thread for thread in self._not_begun if not thread.is_alive()]
        new = (thread for thread in working if thread in self.new)
        late += [thread for thread in new if self._state(thread) == "busy"]
        return late[0].name if late else None

    def _hold_back(self, frame: FrameType, event: str, arg: Any) -> None:
        sys.setprofile(self._profiler)
        self._delay_ends = self._delay_ends or time.monotonic() + _DELAY_S
        self._may_begin.wait(self._delay_ends - time.monotonic())
        self._begun.add(threading.current_thread())

    def _state(self, thread: threading.Thread) -> Literal["idle", "asleep", "busy"]:
        if not thread.is_alive() or (frame := sys._current_frames().get(thread.ident or 0)) is None:
            return "idle"
        if thread in self._not_begun and thread not in self._begun:
            return "busy"
        files = [caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)]
        if thread not in self.new and not any(map(is_users, files)):
            return "idle"
        if any(file.endswith("/queue.py") for file in files):
            return "idle"
        if files[0] == threading.__file__ and frame.f_code.co_name == "wait":
            return "idle" if frame.f_locals.get("timeout") is None else "asleep"
        line = linecache.getline(files[0], frame.f_lineno or 0)
        if _WAITS_FOR_WORK.search(line):
            return "idle"
        return "asleep" if "sleep(" in line else "busy"


def _runs_users_code(thread: threading.Thread) -> bool:
    """Return whether a thread runs the user's code.

    A function with no Python source, such as a tensor's method, counts as the user's.
    """
    target = getattr(thread, "_target", None) or getattr(thread, "function", None) or thread.run
    file = file_of(target)
    return file is None or is_users(file)
