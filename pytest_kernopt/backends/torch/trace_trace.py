"""Cutting a trace of device activity into timed calls."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

FLUSH, HOLD, FENCE = "kernopt_flush", "kernopt_hold", "kernopt_fence"
FILL_SHARED = "kernopt_fill_shared"


class Activity(NamedTuple):
    """A kernel, a copy or a fill, on any stream."""

    name: str
    start_ns: int
    end_ns: int


def split_calls(activities: Iterable[Activity]) -> list[list[Activity]]:
    """The activities between each flush and its fence. A call that lost either is left out."""
    calls: list[list[Activity]] = []
    current: list[Activity] | None = None
    holds = 0
    for activity in sorted(activities, key=lambda activity: activity.start_ns):
        if activity.name == FLUSH:
            current, holds = [], 0
        elif activity.name == HOLD:
            holds += 1
        elif activity.name == FENCE:
            # Two holds are two calls, with the marks between them lost.
            if current is not None and holds == 1:
                calls.append(current)
            current = None
        elif current is not None:
            current.append(activity)
    return calls


def after_fence(activities: Iterable[Activity]) -> list[Activity]:
    """What is still running when the one fence has ended, on whatever stream."""
    activities = list(activities)
    fence = next(each for each in activities if each.name == FENCE)
    return [each for each in activities if each.end_ns > fence.end_ns and each.name != HOLD]


def span_us(call: list[Activity]) -> float:
    """From the first activity's start to the last one's end, gaps and overlaps included."""
    return (max(each.end_ns for each in call) - min(each.start_ns for each in call)) / 1000
