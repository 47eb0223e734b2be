"""What the cases of one process share: the device, the timer, and the loaded files."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable

from pytest_kernopt.base.records import Device
from pytest_kernopt.device.triton_hooks import TritonHooks
from pytest_kernopt.problems.loading import Loader
from pytest_kernopt.timing.measure import Timer

Building = Callable[[], contextlib.AbstractContextManager[None]]


class Runtime:
    """`building` is entered around imports and compiles, which have their own deadline."""

    def __init__(
        self, device: Device, timer: str, building: Building = contextlib.nullcontext
    ) -> None:
        self.device = device
        self.loader = Loader(building)
        self.triton = TritonHooks(building)
        self._wanted_timer = timer
        if device.interpreter and device.triton_version:
            # Now, so that a candidate that imports Triton in mid-call is seen to be interpreted.
            importlib.import_module("triton.runtime.interpreter")
        self.triton.install()

    @functools.cached_property
    def timer(self) -> Timer:
        from pytest_kernopt.timing.timers import choose_timer

        return choose_timer(self.device, self._wanted_timer)
