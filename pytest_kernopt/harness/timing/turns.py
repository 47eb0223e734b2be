"""The sampling loop for two calls in turns, and the rule that stops it."""

import math
import random
import time
from collections.abc import Callable

from pytest_kernopt.core import stats
from pytest_kernopt.harness.timing.measure import ONE_CALL, Action, Clock, Plan, Timer, Workload

Times = tuple[list[float], list[float]]

# This is well inside the 1% margin, so that a gain of 2% is not missed.
_PAIRED_TARGET_ERROR = 0.003
# Stopping on time with a wider interval would let a few spikes hide a large change.
_USEFUL_ERROR = 0.1
_PAIRS_TO_TRUST, _MAX_PAIRS = 40, 1000
_MAX_PAIRS_A_BATCH, _QUICK_S, _PAIRED_WARMUP_S = 20, 0.1, 0.05


def interleave(
    timer: Timer,
    prepare: Callable[[int], Action],
    host_us: float,
    max_time_s: float,
    clock: Clock = time.perf_counter,
    order: random.Random | None = None,
    most_s: float = math.inf,
    plan: Plan = ONE_CALL,
    move_to: Callable[[int], None] = lambda pair: None,
    target_error: float = _PAIRED_TARGET_ERROR,
) -> Times:
    """Time two calls in turns, so that whatever the machine does meanwhile falls on both.

    `prepare(side)` readies one sample of side 0 or 1, and `move_to` gets each pair's number before
    it. The two lists of times that are returned are paired by position. After `most_s` it stops,
    even with too few pairs for an interval.
    """
    # It is not seeded, as a fixed order could fall in step with the same disturbance every time.
    order = order or random.Random()
    call: Action
    pairs = 1

    def take(first: int) -> Times:
        """Take a batch. Batches grow while they are quick, since each trace has a fixed cost."""
        nonlocal pairs
        started, sides = clock(), list[int]()

        def prepare_next() -> None:
            nonlocal call
            pair, is_second = divmod(len(sides), 2)
            if not is_second:
                move_to(first + pair % pairs)
            sides.append(1 - sides[-1] if is_second else order.getrandbits(1))
            call = prepare(sides[-1])

        work = Workload(lambda: call(), prepare_next, plan=plan)
        samples = timer.sample(work, 2 * pairs, host_us)
        times: Times = [], []
        # Only the last sides count, since a timer takes a trace with holes again.
        for side, sample in zip(sides[-2 * pairs :], samples, strict=True):
            times[side].append(sample.duration_us)
        if clock() - started < _QUICK_S:
            pairs = min(_MAX_PAIRS_A_BATCH, 2 * pairs)
        return times

    return pairs_until_precise(take, max_time_s, clock, most_s, target_error)


def pairs_until_precise(
    take: Callable[[int], Times],
    max_time_s: float,
    clock: Clock = time.perf_counter,
    most_s: float = math.inf,
    target_error: float = _PAIRED_TARGET_ERROR,
) -> Times:
    """Warm up, then `take` pairs of times until their ratio is precise or a limit is reached.

    `take` gets the number of pairs that have been kept so far.
    """
    began = clock()
    take(0)
    while clock() - began < _PAIRED_WARMUP_S:  # The GPU's clocks must rise first.
        take(0)
    times: Times = [], []
    began = clock()
    while True:
        for taken, more in zip(times, take(len(times[0])), strict=True):
            taken += more
        if clock() - began >= most_s:
            return times
        if (count := len(times[0])) >= stats.MIN_PAIRS:
            error, has_enough = stats.of_pairs(*times).error, count >= _PAIRS_TO_TRUST
            is_late = clock() - began >= max_time_s and (has_enough or error < _USEFUL_ERROR)
            if (has_enough and error < target_error) or is_late or count >= _MAX_PAIRS:
                return times
