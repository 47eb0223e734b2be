"""CUPTI's activity trace, through torch. The one user of torch's private profiler results.

Cutting a trace of device activity into timed calls.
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


def trace(work: Callable[[], object]) -> list[Activity]:
    """Every device activity of `work`."""
    return activities(_profiled(work), DeviceType.CUDA)


def kernel_events(work: Callable[[], object]) -> list[dict[str, Any]]:
    """The kernels of `work` with their grids and registers, which only the exported trace has."""
    profiler = _profiled(work)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.kineto_results.save(str(path))
        try:
            events = json.loads(path.read_bytes().decode(errors="replace"))["traceEvents"]
        except (OSError, ValueError, KeyError):
            return []  # The figures are an aid, and no verdict needs them.
    kernels = (each for each in events if each.get("cat") == "kernel")
    return [each for each in kernels if each.get("args", {}).keys() >= _LAUNCH_FACTS]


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
    return [
        Activity(event.name(), event.start_ns(), event.start_ns() + event.duration_ns())
        for event in profiler.kineto_results.events()
        if event.device_type() == device_type and not event.is_user_annotation()
    ]
