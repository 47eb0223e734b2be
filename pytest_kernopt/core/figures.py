"""The figures of each implementation of a timed case: its time, its throughput and the speedup."""

import math
import statistics
from collections.abc import Sequence

from pytest_kernopt.core import stats
from pytest_kernopt.core.records import REFERENCE, CaseRecord, Record, Timing, Work
from pytest_kernopt.core.stats import Speedup

CANDIDATE = "candidate"
# A wider interval than this, in logarithms, says too little to be shown.
_TOO_UNCERTAIN = math.log(1.5)


class Figures(Record, frozen=True):
    """One implementation's figures on one case."""

    name: str
    median_us: float
    # This is the median's 95% interval, if there are enough samples for one.
    interval_us: tuple[float, float] | None = None
    # This is its time over the candidate's.
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    tflops: float | None = None
    gb_per_s: float | None = None
    is_wrong: bool = False


def figures_of(case: CaseRecord) -> list[Figures]:
    """Return the candidate's figures, then those of each baseline and the reference, if timed."""
    if case.timing is None:
        return []
    found = [_figures(CANDIDATE, case.timing.samples_us, case.work)]
    for baseline in case.baselines:
        if baseline.own_us:
            own = _figures(baseline.name, baseline.own_us, case.work)
            speedup = stats.of_pairs(baseline.own_us, baseline.candidate_us)
            found.append(_with_speedup(own, speedup).replace(is_wrong=bool(baseline.why_wrong)))
    if case.reference_timing is not None:
        own = _figures(REFERENCE, case.reference_timing.samples_us, case.work)
        speedup_apart = _apart(case.reference_timing, case.timing)
        own = own.replace(speedup=case.speedup)
        found.append(_with_speedup(own, speedup_apart) if speedup_apart else own)
    return found


def _figures(name: str, samples_us: Sequence[float], work: Work | None) -> Figures:
    median_us = statistics.median(samples_us)
    has_interval = len(samples_us) >= stats.MIN_SAMPLES_FOR_INTERVAL
    return Figures(
        name=name,
        median_us=median_us,
        interval_us=stats.median_interval(samples_us) if has_interval else None,
        tflops=work.flops / median_us / 1e6 if work and work.flops else None,
        gb_per_s=work.bytes / median_us / 1e3 if work and work.bytes else None,
    )


def _with_speedup(figures: Figures, speedup: Speedup) -> Figures:
    interval = (speedup.low, speedup.high) if speedup.error < _TOO_UNCERTAIN else None
    return figures.replace(speedup=speedup.value, speedup_interval=interval)


def _apart(theirs: Timing, ours: Timing) -> Speedup | None:
    """Return the speedup from two timings that were taken one after the other, on other memory.

    They differ by more than their samples show, above all if they hold time of the host's.
    """
    if min(len(theirs.samples_us), len(ours.samples_us)) < stats.MIN_SAMPLES_FOR_INTERVAL:
        return None
    margin = 1 + stats.STORED_MARGINS["wall" if theirs.waits or ours.waits else ours.timer]
    speedup = stats.of_separate(theirs.samples_us, ours.samples_us)
    return Speedup(speedup.value, speedup.low / margin, speedup.high * margin)


def format_speedup(figures: Figures) -> str:
    """Return a speedup with its interval, or else with the mark that it has none."""
    if figures.speedup is None:
        return "-"
    digits = 2 if figures.speedup >= 0.1 else 1 - math.floor(math.log10(figures.speedup))
    if figures.speedup_interval is None:
        return f"{figures.speedup:.{digits}f}x (too uncertain)"
    low, high = figures.speedup_interval
    # The ends are rounded outwards, so that what is shown still holds.
    low, high = math.floor(low * 10**digits) / 10**digits, math.ceil(high * 10**digits) / 10**digits
    return f"{figures.speedup:.{digits}f}x ({low:.{digits}f} to {high:.{digits}f})"
