"""The sampling loop for one call, and the rules that stop it."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from pytest_kernopt.core import stats
from pytest_kernopt.core.records import Cache, TimerName, Timing
from pytest_kernopt.core.settings import Sampling

Action = Callable[[], object]
Clock = Callable[[], float]

TARGET_ERROR = 0.005
# Fewer samples can agree by luck, above all on a clock that ticks in steps.
_SAMPLES_TO_TRUST = 40
# The GPU's clock steps by 32 ns; no number of samples narrows an interval of one step.
_ONE_TICK_US = 0.035
_SETTLED_SHIFT = 0.01
# The thirds of a short series can lie on other placements, which differ by more.
_REPORTED_DRIFT, _REPORTED_DRIFT_OVER_PLACEMENTS = 0.02, 0.05

MAX_SAMPLES = 2000
_MAX_BATCH = 40
_BATCH_S = 0.02
_HOST_SAMPLES = 30
# Preparing evicts a call's code from the CPU's caches, which can double a short call's host time.
# So such calls are timed in series, each of which follows as many that are not.
_SERIES, _SHORT_CALL_S = 15, 0.002
# An idle GPU needs some work before its clocks rise, however steady its first samples look.
_MIN_WARMUP_S = 0.025
_NOISY_ERROR = 4 * TARGET_ERROR


def is_settled(samples: Sequence[float]) -> bool:
    """Return whether the last third of the samples is like the third before it."""
    third = len(samples) // 3
    if third < 2:
        return False
    return abs(stats.shift(samples[-2 * third : -third], samples[-third:])) <= _SETTLED_SHIFT


def is_precise(samples: Sequence[float]) -> bool:
    """Return whether the samples give the median closely enough to stop."""
    if len(samples) < _SAMPLES_TO_TRUST:
        return False
    low, high = stats.median_interval(samples)
    return stats.relative_error(samples) <= TARGET_ERROR or high - low <= _ONE_TICK_US


def drift(samples: Sequence[float], placements: int = 1) -> float:
    """Return the change from the first third to the last, or 0 if it is small or within noise."""
    third = len(samples) // 3
    change = stats.shift(samples[:third], samples[-third:]) if third >= 3 else 0.0
    least = _REPORTED_DRIFT if placements == 1 else _REPORTED_DRIFT_OVER_PLACEMENTS
    return change if abs(change) > least else 0.0


class Plan(NamedTuple):
    """The calls that make one sample, and the number of placements that samples take in turn."""

    placements: int = 1
    # These run back to back, each on tensors of its own. The first ones only fill L2.
    lead_in: int = 0
    timed: int = 1
    # If set, the inputs are read just before the call, so that L2 holds them.
    reads_ahead: bool = False

    @property
    def calls(self) -> int:
        return self.lead_in + self.timed


ONE_CALL = Plan()


class Workload(NamedTuple):
    """The call to time, and the work that readies it."""

    call: Action
    # This runs before each sample, outside its time.
    prepare: Action = lambda: None
    # This is a lighter `prepare`, for where a call leaves its inputs fit for another.
    prepare_again: Action | None = None
    # A timer makes `plan.calls` calls after each `prepare`.
    plan: Plan = ONE_CALL
    # This gets each sample's number before its `prepare`.
    move_to: Callable[[int], None] = lambda sample: None


class Sample(NamedTuple):
    """One timed call. It was `held` if the GPU waited until all its launches were queued."""

    duration_us: float
    launches: int | None = None
    held: bool = True
    idle_us: float | None = None


class Timer(Protocol):
    """A way of timing calls. `cache` says what the L2 cache holds when each begins."""

    name: TimerName
    cache: Cache
    notes: tuple[str, ...]

    def synchronize(self) -> None: ...

    def plan(self, nbytes: int) -> Plan:
        """Return how to sample a call whose arguments and results have this many bytes."""

    def sample(self, work: Workload, count: int, host_us: float) -> list[Sample]:
        """Take `count` samples of a call that keeps the host busy for about `host_us`."""


def measure(
    timer: Timer,
    work: Workload,
    sampling: Sampling,
    clock: Clock = time.perf_counter,
    planned: Callable[[], Workload] | None = None,
) -> Timing:
    """Measure the host time, warm up, and then take samples, each within hard limits.

    `planned` gives the workload to sample, since a plan needs the size of a call's results.
    """
    host_samples_us, call_s = _time_host(timer, work, sampling, clock)
    host_us = statistics.median(host_samples_us)
    work = planned() if planned else work
    batch = max(1, min(_MAX_BATCH, int(_BATCH_S / call_s / work.plan.calls)))

    def take(count: int, first: int = 0) -> list[Sample]:
        # The numbers repeat, since a timer takes a trace with holes again.
        numbers = itertools.cycle(range(first, first + min(batch, count)))

        def prepare() -> None:
            work.move_to(next(numbers))
            work.prepare()

        return timer.sample(work._replace(prepare=prepare), min(batch, count), host_us)

    warmup_samples = _warm_up(take, sampling, clock)
    samples, stopped_by = _sample(take, sampling, clock)
    gaps_us = [sample.idle_us for sample in samples if sample.idle_us is not None]
    return Timing(
        timer=timer.name,
        cache=timer.cache,
        samples_us=tuple(_durations(samples)),
        host_samples_us=tuple(host_samples_us),
        warmup_samples=warmup_samples,
        launches=samples[-1].launches,
        stopped_by=stopped_by,
        notes=timer.notes + _doubts(samples, work.plan.placements),
        idle_us=statistics.median(gaps_us) if gaps_us else None,
        waits=_waits(samples),
        placements=work.plan.placements,
    )


def _time_host(
    timer: Timer, work: Workload, sampling: Sampling, clock: Clock
) -> tuple[list[float], float]:
    """Return the times that calls take to return with no tracer, and their mean time to finish."""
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
        if again and place:
            again()
        else:
            work.prepare()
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
        settled = elapsed_s >= _MIN_WARMUP_S and is_settled(durations)
        if settled or elapsed_s >= sampling.max_time_s / 2:
            return len(durations)


def _sample(
    take: Callable[[int, int], list[Sample]], sampling: Sampling, clock: Clock
) -> tuple[list[Sample], str]:
    limit = sampling.repeat or max(MAX_SAMPLES, sampling.min_samples)
    samples: list[Sample] = []
    began = clock()
    while len(samples) < limit:
        samples += take(limit - len(samples), len(samples))
        if sampling.repeat is None and len(samples) >= sampling.min_samples:
            if is_precise(_durations(samples)):
                return samples, "precision"
            if clock() - began >= sampling.max_time_s:
                return samples, "time limit"
    return samples, "repeat" if sampling.repeat else "sample limit"


def _durations(samples: list[Sample]) -> list[float]:
    return [sample.duration_us for sample in samples]


def _waits(samples: list[Sample]) -> bool:
    return sum(not sample.held for sample in samples) > len(samples) / 2


def _doubts(samples: list[Sample], placements: int) -> tuple[str, ...]:
    """Return a note for each reason to trust these samples less."""
    durations = _durations(samples)
    doubts = []
    if change := drift(durations, placements):
        doubts.append(f"the time drifted by {change:+.1%} while it was sampled")
    if (error := stats.relative_error(durations, placements)) > _NOISY_ERROR:
        doubts.append(f"noisy: the median is known only to within {error:.1%}")
    if _waits(samples):
        doubts.append(
            "the call waits for the GPU or is slow to launch, "
            "so gaps between its launches can include host time"
        )
    if len(counts := sorted({sample.launches or 0 for sample in samples})) > 1:
        doubts.append(f"the trace shows from {counts[0]} to {counts[-1]} launches a call")
    return tuple(doubts)
