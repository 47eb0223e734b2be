"""A launch's bandwidth and arithmetic, against the peaks that its report gives."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from pytest_kernopt.core.records import Roofline
from pytest_kernopt.profiling.diagnosis.budget import LAUNCH_US
from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.metrics import Launch, Missing

# Each type has a name, and the number of values that one of its instructions takes.
_TYPES = {"f": ("fp32", 1), "d": ("fp64", 1), "h": ("fp16", 2)}
_TENSOR_RATE = re.compile(rf"({m.TENSOR_PATH})\.per_second")


class _Rate(NamedTuple):
    name: str
    achieved: float
    peak: float


def roofline_of(launch: Launch) -> Roofline:
    """Return the launch's bandwidth and arithmetic, with the peaks that its report gives."""
    # The clock and the bus that a GPU reports do not give the peak of the host's memory.
    peak = None if launch.shares_host_memory else _peak_bytes_per_s(launch)
    bytes_per_s = launch.get(m.DRAM_BYTES_PER_S)
    rates = [*_plain_rates(launch), *_tensor_rates(launch)]
    rate = max(rates, key=lambda rate: rate.achieved / rate.peak, default=None)
    tensor = max(launch.get(m.TENSOR_PRODUCTS) or 0, launch.get(m.TCGEN05) or 0) / 100
    is_on_tensor_cores = rate and tensor > 2 * rate.achieved / rate.peak + 0.05
    if is_on_tensor_cores or "fp32" not in {rate.name for rate in rates}:
        rate = None  # This report does not count the arithmetic that matters.
    max_speedup, pipe = None, launch.busiest_pipe
    if bytes_per_s is not None and peak and pipe and (duration_ns := launch.get(m.DURATION_NS)):
        shares = (bytes_per_s / peak, tensor, pipe.busy, 1000 * LAUNCH_US / duration_ns)
        max_speedup = 1 / min(1.0, max(*shares, rate.achieved / rate.peak if rate else 0))
    return Roofline(
        bytes_per_s=bytes_per_s,
        peak_bytes_per_s=peak,
        flops_per_s=rate.achieved if rate else None,
        peak_flops_per_s=rate.peak if rate else None,
        arithmetic=rate.name if rate else None,
        max_speedup=max_speedup,
    )


def arithmetic_load(launch: Launch) -> float:
    """Return the part of its time that a launch needs for arithmetic, but for that on integers."""
    rates = (rate.achieved / rate.peak for rate in _plain_rates(launch))
    units = (launch.get(metric) or 0 for metric in (m.TENSOR_PRODUCTS, m.SPECIAL, m.FP64))
    return min(1.0, max(*rates, *(percent / 100 for percent in units)))


def _peak_bytes_per_s(launch: Launch) -> float | None:
    with contextlib.suppress(Missing):
        return launch[m.DRAM_BYTES_PER_CYCLE] * launch[m.DRAM_HZ] or None
    with contextlib.suppress(Missing):  # Two transfers a cycle.
        return 2 * 1000 * launch[m.DRAM_KHZ] * launch[m.DRAM_BUS_BITS] / 8 or None
    return None


def _plain_rates(launch: Launch) -> Iterator[_Rate]:
    for kind, (name, width) in _TYPES.items():
        with contextlib.suppress(Missing):
            add, mul, fma = (launch.per_cycle(kind + op) for op in ("add", "mul", "fma"))
            hertz = width * launch[m.SM_HZ]
            peak = 2 * launch[m.PEAK_FMAS[kind]] * hertz
            # Compilers load constants with half-precision FMAs, which are no arithmetic.
            if peak > 0 and (kind != "h" or 2 * fma * hertz > 0.02 * peak):
                yield _Rate(name, (add + mul + 2 * fma) * hertz, peak)


def _tensor_rates(launch: Launch) -> Iterator[_Rate]:
    """Yield the rate of each path through the tensor cores.

    Some paths' peaks assume sparse operands. The busiest path is the one that was used.
    """
    for name, achieved in launch.values.items():
        if path := _TENSOR_RATE.fullmatch(name):
            percent = launch.values.get(f"{path[1]}.pct_of_peak_sustained_elapsed")
            if achieved > 0 and percent and percent > 0:
                yield _Rate(f"{path[2]} tensor cores", achieved, 100 * achieved / percent)
