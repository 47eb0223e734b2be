"""The lock that keeps the plugin's processes off a device while one of them times on it.

It is made of POSIX record locks on the bytes of one file. They end with their process, however it
dies, and unlike flock's they do not pass to a forked child.
"""

import contextlib
import fcntl
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import FOLDER_VARIABLE, machine_folder

# This names the lock that a parent holds on this process's behalf.
_HELD_VARIABLE = "KERNOPT_LOCK_HELD"
MAX_WAIT_S = 3600.0
_POLL_S = 0.002

# The next timer holds the queue, and each one that waits holds a byte of its own. Sharers stay out
# until all of those have had their turn, and then enter together. Let in one at a time, each would
# keep the next timer waiting by itself.
_QUEUE, _DEVICE = 0, 1
_MEMBERS = range(16, 272)
_TIMERS = range(512, 768)
_FIRST_SLOT = 1024

Waiting = Callable[[], contextlib.AbstractContextManager[object]]


class DeviceLock:
    """One device's lock, which processes share for checks and hold alone for timing.

    Get it from `lock_of`, since closing a second handle would drop all of this process's locks.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        # This is entered for as long as another process keeps this one waiting.
        self.waiting: Waiting = contextlib.nullcontext
        self.waited_s = 0.0
        self._file = _open(path)
        self._is_held_by_parent = os.environ.get(_HELD_VARIABLE) == str(path)
        self._mode = fcntl.LOCK_UN
        self._is_member = False
        self._taken_at = 0.0

    @property
    def is_shared(self) -> bool:
        return self._mode == fcntl.LOCK_SH

    @property
    def is_held(self) -> bool:
        return self._mode != fcntl.LOCK_UN

    def shared(self) -> contextlib.AbstractContextManager[None]:
        return self._holding(fcntl.LOCK_SH)

    def alone(self) -> contextlib.AbstractContextManager[None]:
        return self._holding(fcntl.LOCK_EX)

    def released(self) -> contextlib.AbstractContextManager[None]:
        return self._holding(fcntl.LOCK_UN)

    def keep_alone(self) -> None:
        """Hold the lock alone until the innermost of those three blocks ends."""
        self._switch(fcntl.LOCK_EX)

    def is_wanted(self, after_s: float) -> bool:
        """Return whether a timer waits, and this process has had the lock for that long."""
        return time.monotonic() - self._taken_at >= after_s and self._has_waiting_timer()

    @contextlib.contextmanager
    def covering_children(self) -> Iterator[None]:
        """Let the sessions that start in this block use the lock that this process holds.

        They would otherwise wait for their own parent.
        """
        before = os.environ.get(_HELD_VARIABLE, "")
        os.environ[_HELD_VARIABLE] = str(self.path)
        try:
            yield
        finally:
            os.environ[_HELD_VARIABLE] = before

    def join(self) -> None:
        """Count this process among ours that have the device open, for as long as it lives."""
        self._is_member = self._is_member or any(map(self._take, _MEMBERS))

    def join_if_cuda_started(self) -> None:
        """Join if a test file or another test has started CUDA, as may happen in the controller."""
        cuda = sys.modules.get("torch.cuda")
        if cuda is not None and cuda.is_initialized():
            self.join()

    def has_other_members(self) -> bool:
        return self._is_taken(_MEMBERS.start, len(_MEMBERS))

    def members(self) -> int:
        """Return how many of the plugin's processes have the device open."""
        others = sum(map(self._is_taken, _MEMBERS)) if self.has_other_members() else 0
        return self._is_member + others

    def claim_slot(self, slot: int) -> bool:
        """Take this numbered slot for as long as the process lives. Return whether it was free."""
        return self._take(_FIRST_SLOT + slot)

    @contextlib.contextmanager
    def _holding(self, mode: int) -> Iterator[None]:
        before = self._mode
        self._switch(mode)
        try:
            yield
        finally:
            self._switch(before)

    def _switch(self, mode: int) -> None:
        if mode == self._mode or self._is_held_by_parent:
            return
        may_stay = self._mode == fcntl.LOCK_EX and not self._has_waiting_timer()
        if mode == fcntl.LOCK_UN or may_stay:
            self._take(_DEVICE, mode)  # Giving way never has to wait.
        else:
            self._switch(fcntl.LOCK_UN)  # Two sharers would otherwise wait for each other.
            if mode == fcntl.LOCK_SH:
                self._wait_until(
                    lambda: not self._has_waiting_timer() and self._take(_DEVICE, mode)
                )
            else:
                self._wait_to_be_alone()
        self._mode, self._taken_at = mode, time.monotonic()

    def _has_waiting_timer(self) -> bool:
        return self._is_taken(_TIMERS.start, len(_TIMERS)) or self._is_taken(_QUEUE)

    def _wait_to_be_alone(self) -> None:
        own = next(filter(self._take, _TIMERS), _QUEUE)
        try:
            self._wait_until(lambda: self._take(_QUEUE) and self._take(_DEVICE))
        finally:
            for byte in (own, _QUEUE):
                self._take(byte, fcntl.LOCK_UN)

    def _wait_until(self, take: Callable[[], bool]) -> None:
        if take():
            return
        began = time.monotonic()
        with self.waiting():
            while not take():
                if time.monotonic() > began + MAX_WAIT_S:
                    raise SetupError(
                        f"another session has kept the device for {MAX_WAIT_S / 60:g} minutes. "
                        f"It may be stopped in a debugger: `lslocks` shows who holds {self.path}."
                    )
                time.sleep(_POLL_S)
        self.waited_s += time.monotonic() - began

    def _take(self, byte: int, mode: int = fcntl.LOCK_EX) -> bool:
        """Set the mode of one byte's lock without waiting. Return whether that succeeded."""
        command = mode if mode == fcntl.LOCK_UN else mode | fcntl.LOCK_NB
        try:
            fcntl.lockf(self._file, command, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        except OSError as error:
            raise _unusable(self.path, error) from None
        return True

    def _is_taken(self, first: int, count: int = 1) -> bool:
        """Return whether another process holds any of these bytes."""
        os.lseek(self._file, first, os.SEEK_SET)
        try:
            os.lockf(self._file, os.F_TEST, count)
        except OSError:
            return True
        return False


def lock_of(uuid: str | None) -> DeviceLock:
    """Return the lock of the GPU with this UUID, or the CPU's for None."""
    return _lock_at(machine_folder() / f"pytest-kernopt-{uuid or 'cpu'}.lock")


def claim_least_used(uuids: Sequence[str]) -> int:
    """Return the index of the GPU with the fewest processes, and count this one on it for life."""
    slots = ((slot, index) for slot in itertools.count() for index in range(len(uuids)))
    return next(index for slot, index in slots if lock_of(uuids[index]).claim_slot(slot))


_lock_at = functools.cache(DeviceLock)


def _open(path: Path) -> int:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        except FileExistsError:  # Linux refuses O_CREAT for another user's file in /tmp.
            return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        os.fchmod(file, 0o666)  # It stays empty, and every user of the GPU must lock it.
        return file
    except OSError as error:
        raise _unusable(path, error) from None


def _unusable(path: Path, error: OSError) -> SetupError:
    return SetupError(
        f"the device's lock {path} cannot be used: {error.strerror}. "
        f"Set {FOLDER_VARIABLE} to a local folder that every user of the device can write."
    )
