"""The three timers, and the choice between them."""

import time
from collections.abc import Callable
from typing import Literal

import torch

from pytest_kernopt.backends.nvidia.helper_kernels import HelperKernels
from pytest_kernopt.backends.torch import trace
from pytest_kernopt.backends.torch.trace import Activity, idle_us, span_us, split_calls
from pytest_kernopt.core.errors import NoLaunch, SetupError
from pytest_kernopt.core.records import TimerName
from pytest_kernopt.harness.timing.measure import Action, Sample, Timer, Workload

_TRACE_ATTEMPTS = 3


def choose_gpu_timer(helpers: HelperKernels, wanted: str) -> Timer:
    """Return the wanted timer. For "auto" that is CUPTI's, or events if it gives no trace."""
    if wanted == "events":
        return EventTimer(helpers)
    timer = CuptiTimer(helpers)
    try:
        timer.trace_calls(Workload(lambda: None), 1, host_us=0)
    except (SetupError, RuntimeError, AssertionError, AttributeError) as error:
        if wanted == "cupti":
            raise SetupError(f"no CUPTI trace can be had: {error}") from error
        return EventTimer(helpers, notes=(f"timed by events, since CUPTI gave no trace: {error}",))
    return timer


class WallTimer:
    """The timer for the CPU, which reads the host's clock."""

    name: TimerName = "wall"
    cache: Literal["cold", "warm"] = "warm"
    notes: tuple[str, ...] = ()

    def __init__(self, clock_ns: Callable[[], int] = time.perf_counter_ns) -> None:
        self._clock_ns = clock_ns

    def synchronize(self) -> None:
        """Do nothing, since a call on the CPU has finished when it returns."""

    def sample(self, work: Workload, count: int, host_us: float) -> list[Sample]:
        samples = []
        for _ in range(count):
            work.prepare()
            start_ns = self._clock_ns()
            work.call()
            samples.append(Sample(max(1, self._clock_ns() - start_ns) / 1000))
        return samples


class _GpuTimer:
    """The base of the GPU's timers, which time each call on an empty L2 cache."""

    cache: Literal["cold", "warm"] = "cold"

    def __init__(self, helpers: HelperKernels, notes: tuple[str, ...] = ()) -> None:
        self._helpers = helpers
        self.notes = notes

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def _run_cold(self, call: Action, host_us: float) -> bool:
        """Make a call on an empty L2 cache, and return whether its stream was held throughout."""
        self._helpers.flush()
        # A call that waits for the GPU pays the whole limit on every sample, hence the cap.
        return self._helpers.run_held(call, limit_us=min(1000 + 4 * host_us, 50_000))


class EventTimer(_GpuTimer):
    """The timer that puts a CUDA event before and after each call."""

    name: TimerName = "events"

    def sample(self, work: Workload, count: int, host_us: float) -> list[Sample]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def between_events() -> None:
            start.record()
            work.call()
            end.record()

        samples = []
        for _ in range(count):
            work.prepare()
            held = self._run_cold(between_events, host_us)
            samples.append(Sample(start.elapsed_time(end) * 1000, held=held))
        return samples


class CuptiTimer(_GpuTimer):
    """The timer that reads the span of each call's GPU activities from a CUPTI trace."""

    name: TimerName = "cupti"

    def sample(self, work: Workload, count: int, host_us: float) -> list[Sample]:
        calls = self.trace_calls(work, count, host_us)
        if empty := sum(not activities for activities, _ in calls):
            raise NoLaunch(
                f"{empty} of {count} timed calls launched nothing on the GPU, so they have no "
                "device time. Look for a cached result, an empty grid, or tensors on the CPU."
            )
        return [Sample(span_us(call), len(call), held, idle_us(call)) for call, held in calls]

    def trace_calls(
        self, work: Workload, count: int, host_us: float
    ) -> list[tuple[list[Activity], bool]]:
        """Return each call's activities, and whether its stream was held.

        A trace with holes is taken again.
        """
        held: list[bool] = []

        def run_calls() -> None:
            held.clear()
            for _ in range(count):
                work.prepare()
                held.append(self._run_cold(work.call, host_us))
                self._helpers.fence()
            self.synchronize()

        for _ in range(_TRACE_ATTEMPTS):
            calls = split_calls(trace.trace(run_calls))
            if len(calls) == count:
                return list(zip(calls, held, strict=True))
        raise SetupError(
            f"the trace held {len(calls)} of {count} calls. Another profiler may be using CUPTI: "
            "stop it, or pass --kernopt-timer=events."
        )
