"""The sampling loop: host time, warm-up, then samples, each within hard limits."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from pytest_kernopt.core.records import TimerName, Timing
from pytest_kernopt.core.settings import Sampling
from pytest_kernopt.core.stats_stats import relative_error
from pytest_kernopt.harness.timing import stopping

__tracebackhide__ = True

Call = Callable[[], object]
Clock = Callable[[], float]

MAX_SAMPLES = 2000
_MAX_BATCH = 40
_BATCH_S = 0.02
_HOST_SAMPLES = 30
# Preparing evicts a call's code from the CPU's caches, which can double a short call's host time.
# So such calls are timed in series, each of which follows as many that are not.
_SERIES, _SHORT_CALL_S = 15, 0.002
# An idle GPU needs some work before its clocks rise, however steady its first samples look.
_MIN_WARMUP_S = 0.025
_NOISY_ERROR = 4 * stopping.TARGET_ERROR


class Workload(NamedTuple):
    call: Call
    # Runs before each call, outside its time.
    prepare: Call = lambda: None
    # A lighter `prepare`, where a call leaves its inputs fit for another.
    prepare_again: Call | None = None


class Sample(NamedTuple):
    duration_us: float
    launches: int | None = None
    held: bool = True


class Timer(Protocol):
    name: TimerName
    cache: Literal["cold", "warm"]
    notes: tuple[str, ...]

    def synchronize(self) -> None: ...

    def sample(self, work: Workload, count: int, host_us: float) -> list[Sample]:
        """Time `count` calls, each of which keeps the host busy for about `host_us`."""


def measure(
    timer: Timer, work: Workload, sampling: Sampling, clock: Clock = time.perf_counter
) -> Timing:
    host_samples_us, call_s = _time_host(timer, work, sampling, clock)
    host_us = statistics.median(host_samples_us)
    batch = max(1, min(_MAX_BATCH, int(_BATCH_S / call_s)))

    def take(count: int) -> list[Sample]:
        return timer.sample(work, min(batch, count), host_us)

    warmup_samples = _warm_up(take, sampling, clock)
    samples, stopped_by = _sample(take, sampling, clock)
    return Timing(
        timer=timer.name,
        cache=timer.cache,
        samples_us=tuple(_durations(samples)),
        host_samples_us=tuple(host_samples_us),
        warmup_samples=warmup_samples,
        launches=samples[-1].launches,
        stopped_by=stopped_by,
        notes=timer.notes + _doubts(samples),
    )


def _time_host(
    timer: Timer, work: Workload, sampling: Sampling, clock: Clock
) -> tuple[list[float], float]:
    """How long calls take to return, with no tracer to slow them, and to finish on average."""
    work.prepare()
    timer.synchronize()
    began = clock()
    work.call()
    timer.synchronize()
    again = work.prepare_again if clock() - began < _SHORT_CALL_S else None
    began, calls = clock(), 0
    samples_us: list[float] = []
    while True:
        place = calls % (2 * _SERIES) if again else 0
        again() if again and place else work.prepare()
        timer.synchronize()
        start = clock()
        work.call()
        returned_s = clock() - start
        timer.synchronize()
        calls += 1
        if not again or place >= _SERIES:
            samples_us.append(returned_s * 1e6)
            elapsed_s = clock() - began
            if len(samples_us) == _HOST_SAMPLES or elapsed_s >= sampling.max_time_s / 10:
                return samples_us, elapsed_s / calls


def _warm_up(take: Callable[[int], list[Sample]], sampling: Sampling, clock: Clock) -> int:
    durations: list[float] = []
    if sampling.warmup is not None:
        while len(durations) < sampling.warmup:
            durations += _durations(take(sampling.warmup - len(durations)))
        return len(durations)
    began = clock()
    while True:
        durations += _durations(take(_MAX_BATCH))
        elapsed_s = clock() - began
        settled = elapsed_s >= _MIN_WARMUP_S and stopping.is_settled(durations)
        if settled or elapsed_s >= sampling.max_time_s / 2:
            return len(durations)


def _sample(
    take: Callable[[int], list[Sample]], sampling: Sampling, clock: Clock
) -> tuple[list[Sample], str]:
    limit = sampling.repeat or max(MAX_SAMPLES, sampling.min_samples)
    samples: list[Sample] = []
    began = clock()
    while len(samples) < limit:
        samples += take(limit - len(samples))
        if sampling.repeat is None and len(samples) >= sampling.min_samples:
            if stopping.is_precise(_durations(samples)):
                return samples, "precision"
            if clock() - began >= sampling.max_time_s:
                return samples, "time limit"
    return samples, "repeat" if sampling.repeat else "sample limit"


def _durations(samples: list[Sample]) -> list[float]:
    return [sample.duration_us for sample in samples]


def _doubts(samples: list[Sample]) -> tuple[str, ...]:
    durations = _durations(samples)
    doubts = []
    if drift := stopping.drift(durations):
        doubts.append(f"the time drifted by {drift:+.1%} while it was sampled")
    if (error := relative_error(durations)) > _NOISY_ERROR:
        doubts.append(f"noisy: the median is known only to within {error:.1%}")
    if sum(not sample.held for sample in samples) > len(samples) / 2:
        doubts.append(
            "the call waits for the GPU or is slow to launch, "
            "so gaps between its launches can include host time"
        )
    if len(counts := sorted({sample.launches or 0 for sample in samples})) > 1:
        doubts.append(f"the trace shows from {counts[0]} to {counts[-1]} launches a call")
    return tuple(doubts)
