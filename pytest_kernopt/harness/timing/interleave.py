"""Timing two calls in turns, so that whatever the machine does meanwhile falls on both."""

from __future__ import annotations

import random
import time
from collections.abc import Callable

from pytest_kernopt.core import stats
from pytest_kernopt.harness.timing.measure import Call, Clock, Timer, Workload

__tracebackhide__ = True

# Well inside the 1% margin, so that a gain of 2% is not missed.
_TARGET_ERROR = 0.003
# Stopping on time with a wider interval would let a few spikes hide a large change.
_USEFUL_ERROR = 0.1
_PAIRS_TO_TRUST, _MAX_PAIRS = 40, 1000
_MAX_BATCH, _QUICK_S, _WARM_UP_S = 20, 0.1, 0.05

Times = tuple[list[float], list[float]]


def interleave(
    timer: Timer,
    prepare: Callable[[int], Call],
    host_us: float,
    max_time_s: float,
    clock: Clock = time.perf_counter,
    order: random.Random | None = None,
) -> Times:
    """Both sides' times, paired by position. `prepare(side)` readies one call of side 0 or 1."""
    # Not seeded: a fixed order could fall in step with the same disturbance every time.
    turns, batch = _Turns(prepare, order or random.Random()), 1

    def take() -> Times:
        """In batches that grow while they are quick, since each trace has a fixed cost."""
        nonlocal batch
        started = clock()
        taken = turns.take(timer, batch, host_us)
        batch = min(_MAX_BATCH, batch * (2 if clock() - started < _QUICK_S else 1))
        return taken

    return pairs_until_precise(take, max_time_s, clock)


def pairs_until_precise(
    take: Callable[[], Times], max_time_s: float, clock: Clock = time.perf_counter
) -> Times:
    began = clock()
    take()
    while clock() - began < _WARM_UP_S:  # Until the clocks have risen.
        take()
    times: Times = [], []
    began = clock()
    while True:
        for taken, more in zip(times, take(), strict=True):
            taken += more
        if (count := len(times[0])) >= stats.MIN_PAIRS:
            error, has_enough = stats.of_pairs(*times).error, count >= _PAIRS_TO_TRUST
            is_late = clock() - began >= max_time_s and (has_enough or error < _USEFUL_ERROR)
            if (has_enough and error < _TARGET_ERROR) or is_late or count >= _MAX_PAIRS:
                return times


class _Turns:
    def __init__(self, prepare: Callable[[int], Call], order: random.Random) -> None:
        self._prepare = prepare
        self._call: Call = lambda: None
        self._sides: list[int] = []
        self._order = order

    def take(self, timer: Timer, pairs: int, host_us: float) -> Times:
        self._sides = []
        samples = timer.sample(Workload(lambda: self._call(), self._next), 2 * pairs, host_us)
        times: Times = [], []
        # The last ones, since a timer takes a trace with holes again.
        for side, sample in zip(self._sides[-2 * pairs :], samples, strict=True):
            times[side].append(sample.duration_us)
        return times

    def _next(self) -> None:
        opens_pair = len(self._sides) % 2 == 0
        self._sides.append(self._order.getrandbits(1) if opens_pair else 1 - self._sides[-1])
        self._call = self._prepare(self._sides[-1])
