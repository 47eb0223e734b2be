"""When warm-up is over and when there are samples enough. These rules see only floats."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_kernopt.core.stats_stats import median_interval, relative_error, shift

TARGET_ERROR = 0.005
# Fewer samples can agree by luck, above all on a clock that ticks in steps.
_SAMPLES_TO_TRUST = 40
# The GPU's clock steps by 32 ns; no number of samples narrows an interval of one step.
_ONE_TICK_US = 0.035
_SETTLED_SHIFT = 0.01
_REPORTED_DRIFT = 0.02


def is_settled(samples: Sequence[float]) -> bool:
    """Whether the last third of the samples is like the third before it."""
    third = len(samples) // 3
    if third < 2:
        return False
    return abs(shift(samples[-2 * third : -third], samples[-third:])) <= _SETTLED_SHIFT


def is_precise(samples: Sequence[float]) -> bool:
    if len(samples) < _SAMPLES_TO_TRUST:
        return False
    low, high = median_interval(samples)
    return relative_error(samples) <= TARGET_ERROR or high - low <= _ONE_TICK_US


def drift(samples: Sequence[float]) -> float:
    """The change from the first third to the last, or 0 if it is small or within noise."""
    third = len(samples) // 3
    change = shift(samples[:third], samples[-third:]) if third >= 3 else 0.0
    return change if abs(change) > _REPORTED_DRIFT else 0.0
