"""When the process that runs kernel tests holds its device's lock."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from pytest_kernopt.backends.device import is_capturing, still_works
from pytest_kernopt.backends.lock import Waiting, lock_of
from pytest_kernopt.backends.nvidia import driver
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.core.records import Device

__tracebackhide__ = True


class DeviceTurns:
    def __init__(self, device: Device, waiting: Waiting) -> None:
        self.lock = lock_of(device.uuid)
        self.lock.waiting = waiting
        self._device = device
        self._is_timing = False

    @contextlib.contextmanager
    def testing(self) -> Iterator[None]:
        """A GPU is kept for the whole test, since autotuners and some checks also time it."""
        if self._device.kind == "cpu":
            with self.lock.shared(), self.lock.covering_children():
                yield
            return
        with self.lock.alone(), self.lock.covering_children():
            yield
            if self.lock.has_company() and still_works(self._device):
                memory.free_garbage(self._device.kind)
                torch.cuda.empty_cache()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        with self.lock.alone():
            self._is_timing = True
            try:
                yield
            finally:
                self._is_timing = False

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Others may have the device meanwhile, once this process has nothing running on it."""
        is_tests_thread = threading.current_thread() is threading.main_thread()
        if self._is_timing or not is_tests_thread or is_capturing():
            yield
            return
        if self._device.kind == "cuda" and self.lock.has_company():
            driver.wait_for_device()
        with self.lock.released():
            yield
