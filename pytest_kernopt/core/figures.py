"""The figures of each implementation of a timed case: its time, its throughput and the speedup."""

import math
import statistics
from collections.abc import Sequence

from pytest_kernopt.core import stats
from pytest_kernopt.core.records import REFERENCE, Baseline, CaseRecord, Record, Timing, Work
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

    def __post_init__(self) -> None:
        ends = (*(self.interval_us or ()), *(self.speedup_interval or ()))
        values = (self.median_us, self.speedup, self.tflops, self.gb_per_s, *ends)
        if not all(0 < value < math.inf for value in values if value is not None):
            raise ValueError(f"a figure of {self.name!r:.60} is not a number above 0")


def figures_of(case: CaseRecord) -> list[Figures]:
    """Return the candidate's figures, then those of each baseline and the reference, if timed.

    Where there are baselines, the candidate's are from its turns with them, so that all are alike.
    """
    if case.timing is None:
        return []
    timed = [baseline for baseline in case.baselines if baseline.own_us]
    found = [_in_turns(timed, case.work) if timed else candidate_figures(case.timing, case.work)]
    for baseline in timed:
        own = _figures(baseline.name, baseline.own_us, case.work, baseline.placements)
        own = own.replace(speedup=own.median_us / statistics.median(baseline.candidate_us))
        if len(baseline.own_us) >= stats.MIN_PAIRS:
            times_us = baseline.own_us, baseline.candidate_us
            own = _with_speedup(own, stats.of_placed_pairs(*times_us, baseline.placements))
        found.append(own.replace(is_wrong=bool(baseline.why_wrong)))
    if found[-1].name != REFERENCE and (reference := reference_figures(case)):
        found.append(reference)
    return found


def reference_figures(case: CaseRecord) -> Figures | None:
    """Return the figures of the reference's own timing."""
    if case.timing is None or case.reference_timing is None:
        return None
    own = _figures(
        REFERENCE, case.reference_timing.samples_us, case.work, case.reference_timing.placements
    )
    speedup = _apart(case.reference_timing, case.timing)
    return _with_speedup(own, speedup) if speedup else own.replace(speedup=case.speedup)


def candidate_figures(timing: Timing, work: Work | None) -> Figures:
    """Return the figures of the candidate's own timing."""
    return _figures(CANDIDATE, timing.samples_us, work, timing.placements)


def _in_turns(baselines: Sequence[Baseline], work: Work | None) -> Figures:
    """Return the candidate's figures over all its turns, with an interval that spans each one's."""
    pooled = _figures(CANDIDATE, [time for one in baselines for time in one.candidate_us], work)
    if pooled.interval_us is None:
        return pooled
    intervals = (stats.median_interval(one.candidate_us, one.placements) for one in baselines)
    ends = [end for interval in intervals for end in interval]
    return pooled.replace(interval_us=(min(ends), max(ends)))


def _figures(
    name: str, samples_us: Sequence[float], work: Work | None, placements: int = 1
) -> Figures:
    median_us = statistics.median(samples_us)
    has_interval = len(samples_us) >= stats.MIN_SAMPLES_FOR_INTERVAL
    return Figures(
        name=name,
        median_us=median_us,
        interval_us=stats.median_interval(samples_us, placements) if has_interval else None,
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


def format_speedup(figures: Figures | None) -> str:
    """Return a speedup with its interval, or else with the mark that it has none."""
    if figures is None or figures.speedup is None:
        return "-"
    digits = 2 if figures.speedup >= 0.1 else 1 - math.floor(math.log10(figures.speedup))
    if figures.speedup_interval is None:
        return f"{figures.speedup:.{digits}f}x (too uncertain)"
    low, high = figures.speedup_interval
    # The ends are rounded outwards, so that what is shown still holds.
    low, high = math.floor(low * 10**digits) / 10**digits, math.ceil(high * 10**digits) / 10**digits
    return f"{figures.speedup:.{digits}f}x ({low:.{digits}f} to {high:.{digits}f})"
