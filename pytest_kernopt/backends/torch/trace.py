"""Tracing the GPU's activity with CUPTI, and cutting a trace into timed calls.

This is the only module that uses torch's private profiler results.
"""

import json
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._C._autograd import DeviceType

FLUSH, HOLD, FENCE = "kernopt_flush", "kernopt_hold", "kernopt_fence"
FILL_SHARED = "kernopt_fill_shared"

_LAUNCH_FACTS = {"grid", "block", "registers per thread", "shared memory"}


class Activity(NamedTuple):
    """A kernel, a copy or a fill, on any stream."""

    name: str
    start_ns: int
    end_ns: int


def split_calls(activities: Iterable[Activity]) -> list[list[Activity]]:
    """Return the activities between each flush and its fence, if the trace has lost neither."""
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
    """Return what is still running, on any stream, when the trace's one fence has ended."""
    activities = list(activities)
    fence = next(activity for activity in activities if activity.name == FENCE)
    later = (activity for activity in activities if activity.end_ns > fence.end_ns)
    return [activity for activity in later if activity.name != HOLD]


def span_us(call: list[Activity]) -> float:
    """Return the time from the first activity's start to the last one's end, gaps included."""
    start_ns = min(activity.start_ns for activity in call)
    return (max(activity.end_ns for activity in call) - start_ns) / 1000


def idle_us(call: list[Activity]) -> float:
    """Return the part of a call's span in which none of its activities runs."""
    first, *rest = sorted(call, key=lambda activity: activity.start_ns)
    idle_ns, end_ns = 0, first.end_ns
    for activity in rest:
        idle_ns += max(0, activity.start_ns - end_ns)
        end_ns = max(end_ns, activity.end_ns)
    return idle_ns / 1000


def trace(work: Callable[[], object]) -> list[Activity]:
    """Run `work`, and return all its activities on the GPU."""
    return activities(_profiled(work), DeviceType.CUDA)


def kernel_events(work: Callable[[], object]) -> list[dict[str, Any]]:
    """Run `work`, and return its kernels from the exported trace, which alone has their grids."""
    profiler = _profiled(work)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.kineto_results.save(str(path))
        try:
            events = json.loads(path.read_bytes().decode(errors="replace"))["traceEvents"]
        except (OSError, ValueError, KeyError):
            return []  # The figures are an aid, and no verdict needs them.
    kernels = (event for event in events if event.get("cat") == "kernel")
    return [event for event in kernels if event.get("args", {}).keys() >= _LAUNCH_FACTS]


def _profiled(work: Callable[[], object]) -> Any:
    # torch.profiler.profile would import Inductor, which takes seconds.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        profiler: Any = torch.autograd.profiler.profile(
            use_cpu=False, use_device="cuda", use_kineto=True
        )
    with profiler:
        work()
    return profiler


def activities(profiler: Any, device_type: object) -> list[Activity]:
    """Return what a finished profiler saw on this type of device."""
    return [
        Activity(event.name(), event.start_ns(), event.start_ns() + event.duration_ns())
        for event in profiler.kineto_results.events()
        if event.device_type() == device_type and not event.is_user_annotation()
    ]
