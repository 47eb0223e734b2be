"""What the cases of one process share: the device, the timer, and the loaded files."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable

from pytest_kernopt.base.records import Device, Stage
from pytest_kernopt.device.triton_hooks import TritonHooks
from pytest_kernopt.problems.loading import Loader
from pytest_kernopt.timing.measure import Timer

EnterStage = Callable[[Stage], contextlib.AbstractContextManager[object]]


class Runtime:
    """`stage` tells whoever keeps the deadlines what this process is busy with."""

    def __init__(
        self, device: Device, timer: str, stage: EnterStage = contextlib.nullcontext
    ) -> None:
        self.device = device
        self.stage = stage
        self.loader = Loader(lambda: stage("build"))
        self.triton = TritonHooks(lambda: stage("build"))
        self._wanted_timer = timer
        if device.interpreter and device.triton_version:
            # Now, so that a candidate that imports Triton in mid-call is seen to be interpreted.
            importlib.import_module("triton.runtime.interpreter")
        self.triton.install()

    @functools.cached_property
    def timer(self) -> Timer:
        from pytest_kernopt.timing.timers import choose_timer

        return choose_timer(self.device, self._wanted_timer)
