"""The facts that a session produces. They cross processes, so they hold no tensors."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pytest_kernopt.core.profiles import Footprint

TimerName = Literal["cupti", "events", "wall"]
# What a worker is busy with, which decides its deadline and whom a hang is held against.
Stage = Literal["test", "build", "problem", "waiting"]
# How a task's shapes make one figure: the last shape's time, the mean, or the geometric mean.
Ranking = Literal["last", "mean", "geom"]
Status = Literal["passed", "failed", "skipped"]
# "setup" blames the command, the problem or the machine; the others blame the candidate.
Fault = Literal[
    "wrong_result", "crashed", "hung", "build_failed", "failed", "profile_failed", "setup"
]


@dataclass(frozen=True)
class Device:
    kind: Literal["cuda", "cpu"]
    name: str
    torch_version: str
    triton_version: str | None
    interpreter: bool
    compute_capability: str | None = None
    memory_bytes: int | None = None
    uuid: str | None = None
    driver_cuda_version: str | None = None
    why_no_gpu: str | None = None

    @property
    def why_not_on_gpu(self) -> str | None:
        """Why some kernels will not run on a GPU, even if there is one."""
        return self.why_no_gpu or ("TRITON_INTERPRET is set" if self.interpreter else None)


@dataclass(frozen=True)
class KernelResources:
    """What ptxas gave one kernel."""

    name: str
    registers: int
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int
    static_shared_bytes: int


@dataclass(frozen=True)
class Build:
    arch: str
    cached: bool
    seconds: float
    kernels: tuple[KernelResources, ...]
    warnings: tuple[str, ...]


# How the notes on a GPU's state begin.
GPU_MARKS = BUSY, THROTTLED = "busy GPU", "throttled GPU"


@dataclass(frozen=True)
class GpuState:
    """What the driver said of the GPU while it was timed. None where it did not say."""

    sm_clock_mhz: int | None
    max_sm_clock_mhz: int | None
    memory_clock_mhz: int | None
    throttled_by: tuple[str, ...] | None
    other_processes: int | None

    def since(self, before: GpuState) -> GpuState:
        """A process that was there only at one end may have been one of ours, on its way out."""
        reasons = self.throttled_by
        if before.throttled_by:
            reasons = tuple(dict.fromkeys([*before.throttled_by, *(reasons or ())]))
        others = self.other_processes and min(self.other_processes, before.other_processes or 0)
        return replace(self, throttled_by=reasons, other_processes=others)

    @property
    def doubts(self) -> tuple[str, ...]:
        doubts = []
        if self.other_processes:
            doubts.append(f"{BUSY}: other processes had it open ({self.other_processes})")
        if self.throttled_by:
            is_known = self.sm_clock_mhz and self.max_sm_clock_mhz
            clock = f", at {self.sm_clock_mhz} of {self.max_sm_clock_mhz} MHz" if is_known else ""
            doubts.append(f"{THROTTLED}: by {' and '.join(self.throttled_by)}{clock}")
        return tuple(doubts)


@dataclass(frozen=True)
class Timing:
    timer: TimerName
    cache: Literal["cold", "warm"]
    samples_us: tuple[float, ...]
    host_samples_us: tuple[float, ...]
    warmup_samples: int
    launches: int | None
    stopped_by: str
    notes: tuple[str, ...]
    gpu_state: GpuState | None = None

    def __post_init__(self) -> None:
        if not self.samples_us or not self.host_samples_us:
            raise ValueError("a timing has no samples")

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def host_us(self) -> float:
        return statistics.median(self.host_samples_us)


@dataclass(frozen=True)
class Duel:
    """The candidate and an earlier iteration, timed in turns. Samples pair up by position."""

    against: int
    candidate_us: tuple[float, ...]
    rival_us: tuple[float, ...]


@dataclass(frozen=True)
class CaseRecord:
    """What is known of one candidate on one shape. `name` tells a test's cases apart."""

    name: str = ""
    shape: dict[str, Any] = field(default_factory=dict)
    source_hash: str | None = None
    has_reference: bool = True
    called: bool = False
    checked: bool = False
    interpreted: bool = False
    build: Build | None = None
    notes: tuple[str, ...] = ()
    # What makes a pass or a time worth less.
    warnings: tuple[str, ...] = ()
    checks_off: tuple[str, ...] = ()
    failed_check: str | None = None
    sanitized_by: tuple[str, ...] = ()
    # For each output, in words.
    tolerances: dict[str, str] = field(default_factory=dict)
    reference_flags: dict[str, Any] = field(default_factory=dict)
    candidate_flags: dict[str, Any] = field(default_factory=dict)
    timing: Timing | None = None
    reference_timing: Timing | None = None
    duels: tuple[Duel, ...] = ()
    footprint: Footprint | None = None
    why_not_timed: str | None = None
    why_no_speedup: str | None = None
    autotune_choices: dict[str, str] = field(default_factory=dict)

    @property
    def speedup(self) -> float | None:
        if self.timing is None or self.reference_timing is None:
            return None
        return self.reference_timing.median_us / self.timing.median_us

    def label(self, test: str) -> str:
        return f"{test}/{self.name}" if self.name else test


@dataclass(frozen=True)
class TestRecord:
    """One kernel test. `name` is its id without the folders, which change with rootdir."""

    name: str
    status: Status
    fault: Fault | None
    message: str
    cases: tuple[CaseRecord, ...]
    # Why it was skipped, if that was for want of a GPU.
    why_not_run: str | None = None

    @property
    def name_in_file(self) -> str:
        return self.name.partition("::")[2]
