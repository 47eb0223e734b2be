"""What the driver's management library tells of a GPU. It only reads, and starts no context."""

import functools
from typing import Any

from pytest_kernopt.backends.lock import lock_of
from pytest_kernopt.core.records import GpuState

# These are from nvml.h. Being idle, or held at a clock that somebody chose, is no throttling.
_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_EXCLUSIVE_PROCESS = 3
_THROTTLES = {
    "power": 0x4 | 0x80,
    "heat": 0x20 | 0x40,
    "hardware slowdown": 0x8,
    "sync boost": 0x10,
}


@functools.cache
def start() -> Any:
    """Return the initialised library, or None where it does not work."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def driver_version() -> str | None:
    return None if (nvml := start()) is None else str(nvml.nvmlSystemGetDriverVersion())


def only_model() -> str | None:
    """Return the GPUs' name, if the machine has some and all are of one model."""
    if (nvml := start()) is None:
        return None
    try:
        gpus = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        names = {str(nvml.nvmlDeviceGetName(gpu)) for gpu in gpus}
    except nvml.NVMLError:
        return None
    return names.pop() if len(names) == 1 else None


def has_exclusive_gpu() -> bool:
    """Return whether some GPU of the machine admits only one process at a time."""
    gpus = (_ask("nvmlDeviceGetHandleByIndex", n) for n in range(_ask("nvmlDeviceGetCount") or 0))
    return any(_ask("nvmlDeviceGetComputeMode", gpu) == _EXCLUSIVE_PROCESS for gpu in gpus if gpu)


def other_processes(uuid: str) -> int | None:
    """Return how many processes have a CUDA context on this GPU and do not keep to its lock."""
    handle = _handle(uuid)
    if handle is None or (running := _ask("nvmlDeviceGetComputeRunningProcesses", handle)) is None:
        return None
    # Their ids cannot tell which are ours, since a container numbers processes differently.
    return 0 if len(running) <= 1 else max(0, len(running) - max(1, lock_of(uuid).members()))


def state(uuid: str) -> GpuState | None:
    """Return a GPU's clocks, throttling and other processes, or None if NVML cannot find it."""
    if (handle := _handle(uuid)) is None:
        return None
    reasons = _ask("nvmlDeviceGetCurrentClocksEventReasons", handle)
    if reasons is None:  # Older drivers have another name for it.
        reasons = _ask("nvmlDeviceGetCurrentClocksThrottleReasons", handle)
    return GpuState(
        sm_clock_mhz=_ask("nvmlDeviceGetClockInfo", handle, _SM_CLOCK),
        max_sm_clock_mhz=_max_sm_clock_mhz(uuid),
        memory_clock_mhz=_ask("nvmlDeviceGetClockInfo", handle, _MEMORY_CLOCK),
        throttled_by=None
        if reasons is None
        else tuple(name for name, bits in _THROTTLES.items() if reasons & bits),
        other_processes=other_processes(uuid),
    )


@functools.cache
def _max_sm_clock_mhz(uuid: str) -> Any:
    """Return the highest SM clock. It is cached, as it is the slowest query and never changes."""
    return _ask("nvmlDeviceGetMaxClockInfo", _handle(uuid), _SM_CLOCK)


def _handle(uuid: str) -> Any:
    handles = (_ask("nvmlDeviceGetHandleByUUID", f"{kind}-{uuid}") for kind in ("GPU", "MIG"))
    return next((handle for handle in handles if handle is not None), None)


def _ask(function: str, *arguments: object) -> Any:
    """Call a function of NVML. Return None where this library, driver or GPU does not answer."""
    if (nvml := start()) is None or not hasattr(nvml, function):
        return None
    try:
        return getattr(nvml, function)(*arguments)
    except nvml.NVMLError:
        return None
