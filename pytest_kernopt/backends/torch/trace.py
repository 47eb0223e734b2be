"""CUPTI's activity trace, through torch. The one user of torch's private profiler results."""

from __future__ import annotations

import json
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._C._autograd import DeviceType

from pytest_kernopt.backends.torch.trace_trace import Activity

__tracebackhide__ = True

_LAUNCH_FACTS = {"grid", "block", "registers per thread", "shared memory"}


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
