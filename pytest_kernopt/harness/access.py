"""When the process that runs kernel tests shares its device, and when it holds it alone."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

import torch

from pytest_kernopt.backends.device import is_capturing, still_works
from pytest_kernopt.backends.lock import Waiting, lock_of
from pytest_kernopt.backends.nvidia import driver
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.torch.autograd import is_in_backward_pass
from pytest_kernopt.core.records import Device

# A test that takes more than this part of a GPU's memory does not run beside others.
_MOST_SHARED_MEMORY = 1 / 32
# A check keeps about this many tensors for each that the generator makes.
_COPIES = 8
# Without a least turn, the first sharer to want a timing would end the others' turn at once.
_LEAST_TURN_S = 0.1


class DeviceAccess:
    """The rules for one process's use of its device's lock."""

    def __init__(self, device: Device, waiting: Waiting) -> None:
        self.lock = lock_of(device.uuid)
        self.lock.waiting = waiting
        self._device = device
        self._is_timing = False
        self._is_compiling = False

    def clock(self) -> float:
        """Return seconds that pass only while no other process keeps this one waiting."""
        return time.perf_counter() - self.lock.waited_s

    @contextlib.contextmanager
    def testing(self) -> Iterator[None]:
        """Share the device for a test."""
        with self.lock.shared(), self.lock.covering_children():
            yield
            if self._has_company() and still_works(self._device):
                self._free_memory()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Hold the device alone, even while something compiles."""
        self._finish_work()
        with self.lock.alone():
            was_timing, self._is_timing = self._is_timing, True
            try:
                yield
            finally:
                self._is_timing = was_timing

    def keeping_shared_memory(self) -> contextlib.AbstractContextManager[None]:
        """Hold the GPU alone if others use it, as their turns wipe what shared memory holds."""
        return self.timing() if self.is_beside_others() else contextlib.nullcontext()

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Let others have the device meanwhile."""
        if self._is_timing or not self._may_switch():
            yield
            return
        self._finish_work()
        # If the lock is released already, the controller may be holding it for this process.
        was_compiling = self._is_compiling
        self._is_compiling |= self.lock.is_held
        with self.lock.released():
            try:
                yield
            finally:
                self._is_compiling = was_compiling

    def keep_alone(self) -> None:
        """Hold a GPU alone for the rest of the test, or of the compile that is under way."""
        is_ours = self.lock.is_shared or self._is_compiling
        # The test's thread waits while autograd's runs a backward pass.
        may_switch = self._may_switch() or (is_in_backward_pass() and not is_capturing())
        if is_ours and self._device.kind == "cuda" and may_switch:
            self._finish_work()
            self.lock.keep_alone()

    def before_allocating(self, nbytes: int) -> None:
        """Stop sharing a GPU if an input of this size would crowd the others."""
        if self._is_much(_COPIES * nbytes):
            self.keep_alone()

    def is_beside_others(self) -> bool:
        """Return whether other tests may be running on this GPU."""
        return self.lock.is_shared and self._has_company() and self._may_switch()

    def make_room(self) -> None:
        """Stop sharing a GPU that is short of memory."""
        self._free_memory()  # Another test that is as short may get its turn first.
        self.keep_alone()

    def before_call(self) -> None:
        """Decide anew whether to share a GPU, and let a timer that waits for it go first."""
        if not self.lock.is_shared or self._device.kind != "cuda":
            return
        # These two choose among kernels by timings that Python does not see.
        if torch.backends.cudnn.benchmark or "jax" in sys.modules:
            self.keep_alone()
        elif self.is_beside_others() and self._is_much(torch.cuda.memory_reserved()):
            self.make_room()
        elif self.lock.is_wanted(after_s=_LEAST_TURN_S) and self._may_switch():
            self._finish_work()
            with self.lock.released():
                pass

    def _is_much(self, nbytes: int) -> bool:
        return nbytes > _MOST_SHARED_MEMORY * (self._device.memory_bytes or sys.maxsize)

    def _has_company(self) -> bool:
        return self._device.kind == "cuda" and self.lock.has_other_members()

    def _may_switch(self) -> bool:
        return threading.current_thread() is threading.main_thread() and not is_capturing()

    def _finish_work(self) -> None:
        """Wait for our launches, which would otherwise run into another process's timing."""
        if self._has_company():
            driver.wait_for_device()

    def _free_memory(self) -> None:
        memory.free_garbage(self._device.kind)
        torch.cuda.empty_cache()
