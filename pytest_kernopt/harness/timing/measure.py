"""The sampling loops, for one call alone and for two in turns, and the rules that stop them."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from pytest_kernopt.core import stats
from pytest_kernopt.core.records import TimerName, Timing
from pytest_kernopt.core.settings import Sampling

Action = Callable[[], object]
Clock = Callable[[], float]
Times = tuple[list[float], list[float]]

TARGET_ERROR = 0.005
# Fewer samples can agree by luck, above all on a clock that ticks in steps.
_SAMPLES_TO_TRUST = 40
# The GPU's clock steps by 32 ns; no number of samples narrows an interval of one step.
_ONE_TICK_US = 0.035
_SETTLED_SHIFT = 0.01
_REPORTED_DRIFT = 0.02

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

# This is well inside the 1% margin, so that a gain of 2% is not missed.
_PAIRED_TARGET_ERROR = 0.003
# Stopping on time with a wider interval would let a few spikes hide a large change.
_USEFUL_ERROR = 0.1
_PAIRS_TO_TRUST, _MAX_PAIRS = 40, 1000
_MAX_PAIRS_A_BATCH, _QUICK_S, _PAIRED_WARMUP_S = 20, 0.1, 0.05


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


def drift(samples: Sequence[float]) -> float:
    """Return the change from the first third to the last, or 0 if it is small or within noise."""
    third = len(samples) // 3
    change = stats.shift(samples[:third], samples[-third:]) if third >= 3 else 0.0
    return change if abs(change) > _REPORTED_DRIFT else 0.0


class Workload(NamedTuple):
    """The call to time, and the work that readies it."""

    call: Action
    # This runs before each call, outside its time.
    prepare: Action = lambda: None
    # This is a lighter `prepare`, for where a call leaves its inputs fit for another.
    prepare_again: Action | None = None


class Sample(NamedTuple):
    """One timed call. It was `held` if the GPU waited until all its launches were queued."""

    duration_us: float
    launches: int | None = None
    held: bool = True
    idle_us: float | None = None


class Timer(Protocol):
    """A way of timing calls. `cache` says whether it empties the L2 cache before each."""

    name: TimerName
    cache: Literal["cold", "warm"]
    notes: tuple[str, ...]

    def synchronize(self) -> None: ...

    def sample(self, work: Workload, count: int, host_us: float) -> list[Sample]:
        """Time `count` calls, each of which keeps the host busy for about `host_us`."""


def measure(
    timer: Timer, work: Workload, sampling: Sampling, clock: Clock = time.perf_counter
) -> Timing:
    """Measure the host time, warm up, and then take samples, each within hard limits."""
    host_samples_us, call_s = _time_host(timer, work, sampling, clock)
    host_us = statistics.median(host_samples_us)
    batch = max(1, min(_MAX_BATCH, int(_BATCH_S / call_s)))

    def take(count: int) -> list[Sample]:
        return timer.sample(work, min(batch, count), host_us)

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
        notes=timer.notes + _doubts(samples),
        idle_us=statistics.median(gaps_us) if gaps_us else None,
        waits=_waits(samples),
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
    take: Callable[[int], list[Sample]], sampling: Sampling, clock: Clock
) -> tuple[list[Sample], str]:
    limit = sampling.repeat or max(MAX_SAMPLES, sampling.min_samples)
    samples: list[Sample] = []
    began = clock()
    while len(samples) < limit:
        samples += take(limit - len(samples))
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


def _doubts(samples: list[Sample]) -> tuple[str, ...]:
    """Return a note for each reason to trust these samples less."""
    durations = _durations(samples)
    doubts = []
    if change := drift(durations):
        doubts.append(f"the time drifted by {change:+.1%} while it was sampled")
    if (error := stats.relative_error(durations)) > _NOISY_ERROR:
        doubts.append(f"noisy: the median is known only to within {error:.1%}")
    if _waits(samples):
        doubts.append(
            "the call waits for the GPU or is slow to launch, "
            "so gaps between its launches can include host time"
        )
    if len(counts := sorted({sample.launches or 0 for sample in samples})) > 1:
        doubts.append(f"the trace shows from {counts[0]} to {counts[-1]} launches a call")
    return tuple(doubts)


def interleave(
    timer: Timer,
    prepare: Callable[[int], Action],
    host_us: float,
    max_time_s: float,
    clock: Clock = time.perf_counter,
    order: random.Random | None = None,
    most_s: float = math.inf,
) -> Times:
    """Time two calls in turns, so that whatever the machine does meanwhile falls on both.

    `prepare(side)` readies one call of side 0 or 1. The two lists of times that are returned are
    paired by position. After `most_s` it stops, even with too few pairs for an interval.
    """
    # It is not seeded, as a fixed order could fall in step with the same disturbance every time.
    order = order or random.Random()
    sides: list[int] = []
    call: Action
    pairs = 1

    def prepare_next() -> None:
        nonlocal call
        opens_pair = len(sides) % 2 == 0
        sides.append(order.getrandbits(1) if opens_pair else 1 - sides[-1])
        call = prepare(sides[-1])

    def take() -> Times:
        """Take a batch. Batches grow while they are quick, since each trace has a fixed cost."""
        nonlocal pairs
        started = clock()
        samples = timer.sample(Workload(lambda: call(), prepare_next), 2 * pairs, host_us)
        times: Times = [], []
        # Only the last sides count, since a timer takes a trace with holes again.
        for side, sample in zip(sides[-2 * pairs :], samples, strict=True):
            times[side].append(sample.duration_us)
        sides.clear()
        if clock() - started < _QUICK_S:
            pairs = min(_MAX_PAIRS_A_BATCH, 2 * pairs)
        return times

    return pairs_until_precise(take, max_time_s, clock, most_s)


def pairs_until_precise(
    take: Callable[[], Times],
    max_time_s: float,
    clock: Clock = time.perf_counter,
    most_s: float = math.inf,
) -> Times:
    """Warm up, then `take` pairs of times until their ratio is precise or a limit is reached."""
    began = clock()
    take()
    while clock() - began < _PAIRED_WARMUP_S:  # The GPU's clocks must rise first.
        take()
    times: Times = [], []
    began = clock()
    while True:
        for taken, more in zip(times, take(), strict=True):
            taken += more
        if clock() - began >= most_s:
            return times
        if (count := len(times[0])) >= stats.MIN_PAIRS:
            error, has_enough = stats.of_pairs(*times).error, count >= _PAIRS_TO_TRUST
            is_late = clock() - began >= max_time_s and (has_enough or error < _USEFUL_ERROR)
            if (has_enough and error < _PAIRED_TARGET_ERROR) or is_late or count >= _MAX_PAIRS:
                return times
