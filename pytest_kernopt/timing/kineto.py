"""CUPTI's activity trace, through torch. The one user of torch's private profiler results."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._C._autograd import DeviceType

from pytest_kernopt.timing.trace import Activity

__tracebackhide__ = True


def trace(work: Callable[[], object]) -> list[Activity]:
    """Every device activity of `work`."""
    # torch.profiler.profile would import Inductor, which takes seconds.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        profiler: Any = torch.autograd.profiler.profile(
            use_cpu=False, use_device="cuda", use_kineto=True
        )
    with profiler:
        work()
    return activities(profiler, DeviceType.CUDA)


def activities(profiler: Any, device_type: object) -> list[Activity]:
    return [
        Activity(event.name(), event.start_ns(), event.start_ns() + event.duration_ns())
        for event in profiler.kineto_results.events()
        if event.device_type() == device_type and not event.is_user_annotation()
    ]
