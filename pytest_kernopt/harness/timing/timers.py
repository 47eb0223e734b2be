"""The three timers, and the choice between them."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from pytest_kernopt.backends.nvidia.helper_kernels import HelperKernels
from pytest_kernopt.backends.torch import memory, trace
from pytest_kernopt.backends.torch.trace import Activity, idle_us, span_us, split_calls
from pytest_kernopt.core.errors import NoLaunch, SetupError
from pytest_kernopt.core.records import Cache, TimerName
from pytest_kernopt.harness.timing.measure import ONE_CALL, Action, Plan, Sample, Timer, Workload
from pytest_kernopt.harness.timing.placements import plan_for

_TRACE_ATTEMPTS = 3


def choose_gpu_timer(helpers: HelperKernels, wanted: str, cache: Cache = "cold") -> Timer:
    """Return the wanted timer. For "auto" that is CUPTI's, or events if it gives no trace."""
    if wanted == "events":
        return EventTimer(helpers, cache)
    timer = CuptiTimer(helpers, cache)
    try:
        timer.trace_calls(Workload(lambda: None), 1, host_us=0)
    except (SetupError, RuntimeError, AssertionError, AttributeError) as error:
        if wanted == "cupti":
            raise SetupError(f"no CUPTI trace can be had: {error}") from error
        return EventTimer(helpers, cache, (f"timed by events, since CUPTI gave no trace: {error}",))
    return timer


class WallTimer:
    """The timer for the CPU, which reads the host's clock."""

    name: TimerName = "wall"
    cache: Cache = "warm"
    notes: tuple[str, ...] = ()

    def __init__(self, clock_ns: Callable[[], int] = time.perf_counter_ns) -> None:
        self._clock_ns = clock_ns

    def synchronize(self) -> None:
        """Do nothing, since a call on the CPU has finished when it returns."""

    def plan(self, nbytes: int) -> Plan:
        return ONE_CALL

    def sample(self, work: Workload, count: int, host_us: float) -> list[Sample]:
        samples = []
        for _ in range(count):
            work.prepare()
            start_ns = self._clock_ns()
            work.call()
            samples.append(Sample(max(1, self._clock_ns() - start_ns) / 1000))
        return samples


class _GpuTimer:
    """The base of the GPU's timers, which queue all of a sample before any of it runs."""

    def __init__(
        self, helpers: HelperKernels, cache: Cache = "cold", notes: tuple[str, ...] = ()
    ) -> None:
        self._helpers = helpers
        self.cache = cache
        self.notes = notes

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def plan(self, nbytes: int) -> Plan:
        has_room = functools.partial(memory.has_room, kind="cuda")
        return plan_for(self.cache, nbytes, self._helpers.l2_bytes, has_room)

    def _run(self, calls: Action, host_us: float) -> bool:
        """Make a sample's calls, and return whether their stream was held throughout."""
        if self.cache == "warm":
            self._helpers.skip_flush()
        else:
            self._helpers.flush()
        # A call that waits for the GPU pays the whole limit on every sample, hence the cap.
        return self._helpers.run_held(calls, limit_us=min(1000 + 4 * host_us, 50_000))


class EventTimer(_GpuTimer):
    """The timer that puts a CUDA event before and after each call."""

    name: TimerName = "events"

    def sample(self, work: Workload, count: int, host_us: float) -> list[Sample]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def between_events() -> None:
            _repeat(work.call, work.plan.lead_in)
            start.record()
            _repeat(work.call, work.plan.timed)
            end.record()

        samples = []
        for _ in range(count):
            work.prepare()
            held = self._run(between_events, work.plan.calls * host_us)
            samples.append(Sample(start.elapsed_time(end) * 1000 / work.plan.timed, held=held))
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
        return [sample_of(activities, work.plan, held) for activities, held in calls]

    def trace_calls(
        self, work: Workload, count: int, host_us: float
    ) -> list[tuple[list[Activity], bool]]:
        """Return each sample's activities, and whether its stream was held.

        A trace with holes is taken again.
        """
        held: list[bool] = []
        series = functools.partial(_repeat, work.call, work.plan.calls)

        def run_calls() -> None:
            held.clear()
            for _ in range(count):
                work.prepare()
                held.append(self._run(series, work.plan.calls * host_us))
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


def sample_of(activities: list[Activity], plan: Plan, held: bool) -> Sample:
    """Return the sample for these activities, which are in the order in which they began.

    A series gives the mean of its timed calls. A stream leaves gaps between those, which a CUDA
    graph all but closes, so they do not count.
    """
    launches, left_over = divmod(len(activities), plan.calls)
    if left_over:  # The calls cannot be told apart, so all of them count, with their gaps.
        return Sample(span_us(activities) / plan.calls, max(1, launches), held)
    starts = range(plan.lead_in * launches, len(activities), launches)
    calls = [activities[start : start + launches] for start in starts]
    spans_us, gaps_us = (statistics.fmean(map(of, calls)) for of in (span_us, idle_us))
    return Sample(spans_us, launches, held, gaps_us)


def _repeat(call: Action, count: int) -> None:
    for _ in range(count):
        call()
