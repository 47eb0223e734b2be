"""The peak bandwidth of the GPU's memory."""

import functools

import torch

from pytest_kernopt.backends.nvidia import driver

# This is several times the L2 of any GPU that shares the host's memory.
_PROBE_BYTES = 256 << 20
_PROBES = 10
# A plain read reaches about this much of a memory's peak.
_ATTAINED = 0.9


@functools.cache
def peak_bytes_per_s() -> float:
    """Return the peak. GB10 and Jetson report a clock and a bus that do not give it."""
    return measured_bytes_per_s() if driver.is_integrated() else driver.memory_bytes_per_s()


def measured_bytes_per_s() -> float:
    """Estimate the peak from the fastest of a few reads of a large tensor."""
    values = torch.ones(_PROBE_BYTES // 4, dtype=torch.float32, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times_ms: list[float] = []
    for _ in range(_PROBES):
        values.sum()  # The timed read is queued behind this one, so no launch is in its time.
        start.record()
        values.sum()
        end.record()
        end.synchronize()
        times_ms.append(start.elapsed_time(end))
    return _PROBE_BYTES / (min(times_ms) / 1000) / _ATTAINED
