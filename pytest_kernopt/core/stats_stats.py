"""Statistics on samples. They assume no distribution, since timings have long tails."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

# The range of five samples holds the median 15 times in 16; that of fewer says little.
MIN_SAMPLES_FOR_INTERVAL = 5
_Z_95 = 1.96


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the median, from order statistics. Up to 10 samples give their range."""
    ordered = sorted(samples)
    count = len(ordered)
    outside = max(0, math.floor((count - _Z_95 * math.sqrt(count)) / 2) - 1)
    return ordered[outside], ordered[-1 - outside]


def relative_error(samples: Sequence[float]) -> float:
    """Half the width of the median's interval, as a share of the median."""
    low, high = median_interval(samples)
    return (high - low) / 2 / statistics.median(samples)


def shift(before: Sequence[float], after: Sequence[float]) -> float:
    """The relative change of the median, or 0 where the two intervals overlap."""
    before_low, before_high = median_interval(before)
    after_low, after_high = median_interval(after)
    if before_low <= after_high and after_low <= before_high:
        return 0.0
    return statistics.median(after) / statistics.median(before) - 1
