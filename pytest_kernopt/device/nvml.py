"""What the driver's management library tells of a GPU. It starts no CUDA context."""

from __future__ import annotations

import functools
from typing import Any


@functools.cache
def start() -> Any:
    """The library, or None where it does not work."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def driver_version() -> str | None:
    return None if (nvml := start()) is None else str(nvml.nvmlSystemGetDriverVersion())


def only_model() -> str | None:
    """The GPUs' name, if the machine has some and all are of one model."""
    if (nvml := start()) is None:
        return None
    try:
        gpus = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        names = {str(nvml.nvmlDeviceGetName(gpu)) for gpu in gpus}
    except nvml.NVMLError:
        return None
    return names.pop() if len(names) == 1 else None


def process_count(uuid: str) -> int | None:
    """How many processes have a CUDA context on this GPU."""
    if (nvml := start()) is None:
        return None
    try:
        gpu = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        return len(nvml.nvmlDeviceGetComputeRunningProcesses(gpu))
    except nvml.NVMLError:
        return None
