"""What the cases of one process share: the device and its lock, the timer and the loaded files."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pytest_kernopt.backends.nvcc.library import NativeHooks
from pytest_kernopt.backends.nvidia.helper_kernels import HelperKernels
from pytest_kernopt.backends.patching import once_imported
from pytest_kernopt.backends.torch import hooks
from pytest_kernopt.backends.torch.cuda_on_cpu import EMULATION
from pytest_kernopt.backends.triton import compiler, interpreter
from pytest_kernopt.backends.triton.autotune import AUTOTUNING, Autotuners
from pytest_kernopt.backends.triton.bounds import InterpretedBounds
from pytest_kernopt.backends.triton.kernels import LAUNCH_NAMES
from pytest_kernopt.core.errors import BuildFailed
from pytest_kernopt.core.records import Cache, Device, Stage
from pytest_kernopt.core.settings import Trial
from pytest_kernopt.harness.access import DeviceAccess
from pytest_kernopt.harness.check import Check
from pytest_kernopt.harness.loading import Loader
from pytest_kernopt.harness.tensors.arena import Arena
from pytest_kernopt.harness.timing.measure import Timer
from pytest_kernopt.harness.timing.timers import WallTimer, choose_gpu_timer

_NEEDED_FOR_ANY_VERDICT = (
    interpreter.LAUNCHES,
    interpreter.ROUNDING,
    compiler.FRESH_BINARIES,
    hooks.COMPILED_CODE,
    hooks.TIMING_EVENTS,
)
_CONVENIENCES = (
    AUTOTUNING,
    EMULATION,
    hooks.EXTENSION_BUILDS,
    hooks.COMPILES,
    LAUNCH_NAMES,
    interpreter.REPAIRS,
    compiler.BUILD_DEADLINE,
    compiler.QUICK_START,
    compiler.STALE_WARNINGS,
)

Value = TypeVar("Value")
EnterStage = Callable[[Stage], contextlib.AbstractContextManager[object]]


class Runtime:
    """The state that the cases of one process share.

    `stage` tells whoever keeps the deadlines what this process is busy with. `on_trial` tells them
    of each `Trial`, and gets None when one has ended well. It is None with no worker.
    """

    def __init__(self, device: Device, stage: EnterStage = contextlib.nullcontext) -> None:
        self.device = device
        self.stage = stage
        self.on_trial: Callable[[Trial | None], None] | None = None
        # If set, torch is in a state that later tests should not inherit.
        self.is_spoiled = False
        self.access = DeviceAccess(device, lambda: stage("waiting"))
        # An import may use the device, so it keeps its turn.
        self.loader = Loader(lambda: stage("build"))
        self.compiler = compiler.Compiler(self.compiling)
        self.autotuners = Autotuners(device.interpreter)
        self.extensions = hooks.Extensions(device, self.compiling)
        self.interpreter = interpreter.Interpreter()
        self.arena = Arena()
        self.bounds = InterpretedBounds(self.arena.name_at)
        self.side_streams = hooks.SideStreams()
        self.native = NativeHooks(self.side_streams.note)
        self.wanted_timer = "auto"
        self.wanted_cache: Cache = "cold"
        self._candidates: dict[tuple[Path, str], Any] = {}
        self._build_errors: dict[Path, str] = {}
        if device.interpreter and device.triton_version:
            # This cannot wait, or a candidate that imports Triton in mid-call would not be seen.
            self.interpreter.install(has_gpu=device.kind == "cuda")
            self.bounds.install()
        if device.kind == "cuda":
            self.side_streams.install()
            hooks.watch_timing_events(self.access.keep_alone)
            hooks.watch_compiles(self.access.compiling)
        hooks.verify_operator_watcher()
        hooks.keep_compiled_code_from_watchers()
        # Candidates that never import Triton do not pay for it.
        once_imported("triton", self._patch_triton)

    def _patch_triton(self) -> None:
        self.compiler.install()
        self.autotuners.install()

    def not_checked(self, checks: Iterable[Check]) -> list[str]:
        """Return what cannot be checked with this torch and Triton, each with the reason."""
        features = [(check.name, feature) for check in checks for feature in check.relies_on]
        features += [(feature.purpose, feature) for feature in _NEEDED_FOR_ANY_VERDICT]
        return [f"{what}, as {needed.why_broken}" for what, needed in features if needed.why_broken]

    def lost_conveniences(self) -> list[str]:
        """Return a line for each broken feature that no verdict rests on."""
        broken = (feature for feature in _CONVENIENCES if feature.why_broken)
        return [f"{feature.purpose} does not work, as {feature.why_broken}" for feature in broken]

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Enter this around a compilation, which has its own deadline and needs no device."""
        with self.stage("build"), self.access.compiling():
            yield

    def load_once(self, candidate: Path, load: Callable[[], Value], variant: str = "") -> Value:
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
        loaded: Value = self._candidates[candidate, variant]
        return loaded

    @functools.cached_property
    def helpers(self) -> HelperKernels:
        return HelperKernels()

    @functools.cached_property
    def timer(self) -> Timer:
        if self.device.kind != "cuda":
            return WallTimer()
        return choose_gpu_timer(self.helpers, self.wanted_timer, self.wanted_cache)
