"""What the cases of one process share: the device, the timer, and the loaded files."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pytest_kernopt.backends.nvcc.hooks import NativeHooks
from pytest_kernopt.backends.nvidia.helper_kernels import Rig
from pytest_kernopt.backends.torch.hooks import Extensions
from pytest_kernopt.backends.torch.side_streams import SideStreams
from pytest_kernopt.backends.triton.autotune import Pin
from pytest_kernopt.backends.triton.bounds import InterpretedBounds
from pytest_kernopt.backends.triton.interpreter import Interpreter
from pytest_kernopt.backends.triton.triton_hooks import TritonHooks
from pytest_kernopt.core.errors import BuildFailed
from pytest_kernopt.core.records import Device, Stage
from pytest_kernopt.harness.checks import (
    threads,  # noqa: F401  They note how things start.
)
from pytest_kernopt.harness.loading import Loader
from pytest_kernopt.harness.tensors.arena import Arena
from pytest_kernopt.harness.timing.measure import Timer
from pytest_kernopt.harness.timing.timers import WallTimer, choose_gpu_timer
from pytest_kernopt.harness.turns import DeviceTurns

__tracebackhide__ = True

Loaded = TypeVar("Loaded")
EnterStage = Callable[[Stage], contextlib.AbstractContextManager[object]]


class Runtime:
    """`stage` tells whoever keeps the deadlines what this process is busy with."""

    def __init__(
        self, device: Device, timer: str, stage: EnterStage = contextlib.nullcontext
    ) -> None:
        self.device = device
        self.stage = stage
        self.turns = DeviceTurns(device, lambda: stage("waiting"))
        # An import may use the device, so it keeps its turn.
        self.loader = Loader(lambda: stage("build"))
        self.triton = TritonHooks(self.compiling)
        self.autotune_pin = Pin()
        self.extensions = Extensions(device, self.compiling)
        self.interpreter = Interpreter()
        self.arena = Arena()
        self.bounds = InterpretedBounds(self.arena)
        self.side_streams = SideStreams()
        self.native = NativeHooks(self.side_streams.note)
        self._wanted_timer = timer
        self._candidates: dict[tuple[Path, str], Any] = {}
        self._build_errors: dict[Path, str] = {}
        if device.interpreter and device.triton_version:
            # Now, so that a candidate that imports Triton in mid-call is seen to be interpreted.
            self.interpreter.install(has_gpu=device.kind == "cuda")
            self.bounds.install()
        if device.kind == "cuda":
            self.side_streams.install()
        self.triton.install()

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        with self.stage("build"), self.turns.compiling():
            yield

    def once(self, candidate: Path, load: Callable[[], Loaded], variant: str = "") -> Loaded:
        """Load a candidate. One that fails to compile is not compiled again for each shape."""
        if first_error := self._build_errors.get(candidate):
            raise BuildFailed(f"{candidate.name} did not build in an earlier test: {first_error}")
        if (candidate, variant) not in self._candidates:
            try:
                self._candidates[candidate, variant] = load()
            except BuildFailed as error:
                lines = str(error).splitlines()
                errors = (line for line in lines if re.search(r"\berror\b.*:", line))
                self._build_errors[candidate] = next(errors, lines[0])
                raise
        loaded: Loaded = self._candidates[candidate, variant]
        return loaded

    @functools.cached_property
    def rig(self) -> Rig:
        return Rig()

    @functools.cached_property
    def timer(self) -> Timer:
        on_gpu = self.device.kind == "cuda"
        return choose_gpu_timer(self.rig, self._wanted_timer) if on_gpu else WallTimer()
