"""Statistics on timing samples: the median's 95% interval, and speedups with their intervals.

A speedup from paired samples has a 99% interval, and speedups combine over shapes and along a chain
of versions. The median's interval assumes no distribution, since timings have long tails.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from pytest_kernopt.core.records import Record

# The range of five samples holds the median 15 times in 16; that of fewer says little.
MIN_SAMPLES_FOR_INTERVAL = 5
# On the CPU, where a function and its data lie in memory moves a short call by a few percent.
MARGINS = {"cupti": 0.01, "events": 0.01, "wall": 0.05}
# Two processes differ by more than their samples show.
STORED_MARGINS = {"cupti": 0.05, "events": 0.05, "wall": 0.25}
# With fewer pairs, trimming leaves too little for `student_t` to hold.
MIN_PAIRS = 8
# A call may do extra work the first time that it sees an address, which a median of five hides.
SAMPLES_A_PLACEMENT = 5
_TRIMMED_SHARE = 0.2
_Z_95 = 1.96
_Z_99 = 2.5758293


def placement_of(sample: int, placements: int) -> int:
    """Return the placement on which the sample with this number is taken."""
    return sample // SAMPLES_A_PLACEMENT % placements


def median_interval(samples: Sequence[float], placements: int = 1) -> tuple[float, float]:
    """Return the median's 95% interval from order statistics. Up to 10 samples give their range.

    Samples on one placement are not independent, so it also spans the interval that the
    placements' own medians give.
    """
    ordered = sorted(samples)
    count = len(ordered)
    outside = max(0, math.floor((count - _Z_95 * math.sqrt(count)) / 2) - 1)
    ends = [ordered[outside], ordered[-1 - outside]]
    if placements > 1:
        groups: dict[int, list[float]] = {}
        for number, sample in enumerate(samples):
            groups.setdefault(placement_of(number, placements), []).append(sample)
        whole = (group for group in groups.values() if len(group) >= SAMPLES_A_PLACEMENT)
        if medians := list(map(statistics.median, whole)):
            ends += median_interval(medians)
    return min(ends), max(ends)


def relative_error(samples: Sequence[float], placements: int = 1) -> float:
    """Return half the width of the median's interval, as a share of the median."""
    low, high = median_interval(samples, placements)
    return (high - low) / 2 / statistics.median(samples)


def shift(before: Sequence[float], after: Sequence[float]) -> float:
    """Return the relative change of the median, or 0 where the two intervals overlap."""
    before_low, before_high = median_interval(before)
    after_low, after_high = median_interval(after)
    if before_low <= after_high and after_low <= before_high:
        return 0.0
    return statistics.median(after) / statistics.median(before) - 1


class Speedup(Record, frozen=True):
    """The earlier version's time over the later one's, with its interval."""

    value: float
    low: float
    high: float

    def __post_init__(self) -> None:
        if not 0 < self.low <= self.value <= self.high < math.inf:
            raise ValueError(f"{self.value} is no speedup between {self.low} and {self.high}")

    def __str__(self) -> str:
        digits = 3 if self.value >= 0.1 else 2 - math.floor(math.log10(self.value))
        return f"{self.value:.{digits}f}x ({self.low:.{digits}f} to {self.high:.{digits}f})"

    @classmethod
    def around(cls, value: float, error: float) -> Speedup:
        """Return a speedup whose interval reaches `error` to each side, in logarithms."""
        return cls(value, value * math.exp(-error), value * math.exp(error))

    @property
    def error(self) -> float:
        """Half the interval's width, in logarithms."""
        return math.log(self.high / self.low) / 2

    def inverse(self) -> Speedup:
        return Speedup(1 / self.value, 1 / self.high, 1 / self.low)

    def then(self, other: Speedup) -> Speedup:
        """Return the speedup over this step and the next, which were measured independently."""
        return Speedup.around(self.value * other.value, math.hypot(self.error, other.error))

    def is_gain(self, margin: float) -> bool:
        """Return whether the whole interval is faster by more than the margin."""
        return self.low > 1 + margin

    def is_loss(self, margin: float) -> bool:
        return self.inverse().is_gain(margin)


def of_pairs(before: Sequence[float], after: Sequence[float]) -> Speedup:
    """Return the trimmed mean of the pairs' ratios.

    Pairing cancels drift, and trimming drops spikes. A median would stick to the steps of the GPU's
    clock, which are over 1% of a short kernel.
    """
    logs = sorted(math.log(old / new) for old, new in zip(before, after, strict=True))
    cut = int(_TRIMMED_SHARE * len(logs))
    kept = logs[cut : len(logs) - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    error = math.sqrt(_squared_deviations(winsorized) / (len(kept) * (len(kept) - 1)))
    return Speedup.around(math.exp(statistics.fmean(kept)), student_t(len(kept) - 1) * error)


def of_placed_pairs(before: Sequence[float], after: Sequence[float], placements: int) -> Speedup:
    """Return `of_pairs`, with an interval that also covers how the ratio moves with placement."""
    speedup = of_pairs(before, after)
    if placements == 1:
        return speedup
    ratios = [old / new for old, new in zip(before, after, strict=True)]
    low, high = median_interval(ratios, placements)
    return Speedup(speedup.value, min(low, speedup.low), max(high, speedup.high))


def of_means(before: Sequence[float], after: Sequence[float]) -> Speedup:
    """Return the ratio of the paired samples' means, in which slow calls count in full."""
    old_mean, new_mean, count = statistics.fmean(before), statistics.fmean(after), len(before)
    gaps = [old / old_mean - new / new_mean for old, new in zip(before, after, strict=True)]
    error = math.sqrt(_squared_deviations(gaps) / (count * (count - 1)))
    return Speedup.around(old_mean / new_mean, student_t(count - 1) * error)


def of_separate(before: Sequence[float], after: Sequence[float]) -> Speedup:
    """Return the ratio of the medians of samples that were not taken together.

    Its interval is the widest that the intervals of the two medians allow.
    """
    (old_low, old_high), (new_low, new_high) = median_interval(before), median_interval(after)
    value = statistics.median(before) / statistics.median(after)
    return Speedup(value, old_low / new_high, old_high / new_low)


def weighted(parts: Sequence[Speedup], weights: Sequence[float]) -> Speedup:
    """Return the weighted geometric mean of independent speedups."""
    shares = [(part, weight / sum(weights)) for part, weight in zip(parts, weights, strict=True)]
    value = math.prod(part.value**share for part, share in shares)
    return Speedup.around(value, math.hypot(*(part.error * share for part, share in shares)))


def student_t(degrees: int) -> float:
    """Return the two-sided 99% quantile of Student's t distribution.

    It uses the Cornish-Fisher series, which is within 0.1% from 5 degrees of freedom up.
    """
    z = _Z_99
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + math.fsum(term / degrees**power for power, term in enumerate(terms, 1))


def _squared_deviations(values: Sequence[float]) -> float:
    mean = statistics.fmean(values)
    return math.fsum((value - mean) ** 2 for value in values)
