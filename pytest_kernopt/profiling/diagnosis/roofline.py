"""A launch's bandwidth and arithmetic, against the peaks that its report gives for its GPU."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from pytest_kernopt.core.profiles import Roofline
from pytest_kernopt.profiling.diagnosis.budget import LAUNCH_US, busiest_pipe
from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.launch import Launch, Missing

# Each type's name, and how many values one of its instructions takes.
_TYPES = {"f": ("fp32", 1), "d": ("fp64", 1), "h": ("fp16", 2)}
_TENSOR_RATE = re.compile(rf"({m.TENSOR_PATH})\.per_second")


class _Rate(NamedTuple):
    name: str
    achieved: float
    peak: float


def roofline(launch: Launch) -> Roofline:
    bytes_per_s, peak = launch.get(m.DRAM_BYTES_PER_S), _peak_bytes_per_s(launch)
    rates = [*_plain_rates(launch), *_tensor_rates(launch)]
    rate = max(rates, key=lambda each: each.achieved / each.peak, default=None)
    tensor = (launch.get(m.TENSOR_PRODUCTS) or 0) / 100
    is_on_tensor_cores = rate and tensor > 2 * rate.achieved / rate.peak + 0.05
    if is_on_tensor_cores or not any(each.name == "fp32" for each in rates):
        rate = None  # This report does not count the arithmetic that matters.
    max_speedup, pipe = None, busiest_pipe(launch)
    if bytes_per_s is not None and peak and pipe and (duration_ns := launch.get(m.DURATION_NS)):
        shares = (bytes_per_s / peak, tensor, pipe[1], 1000 * LAUNCH_US / duration_ns)
        max_speedup = 1 / min(1.0, max(*shares, rate.achieved / rate.peak if rate else 0))
    return Roofline(
        bytes_per_s=bytes_per_s,
        peak_bytes_per_s=peak,
        flops_per_s=rate.achieved if rate else None,
        peak_flops_per_s=rate.peak if rate else None,
        arithmetic=rate.name if rate else None,
        max_speedup=max_speedup,
    )


def _peak_bytes_per_s(launch: Launch) -> float | None:
    with contextlib.suppress(Missing):
        return launch[m.DRAM_BYTES_PER_CYCLE] * launch[m.DRAM_HZ] or None
    with contextlib.suppress(Missing):  # Two transfers a cycle.
        return 2 * 1000 * launch[m.DRAM_KHZ] * launch[m.DRAM_BUS_BITS] / 8 or None
    return None


def _plain_rates(launch: Launch) -> Iterator[_Rate]:
    for kind, (name, width) in _TYPES.items():
        with contextlib.suppress(Missing):
            add, mul, fma = (launch[m.OPERATIONS[kind + each]] for each in ("add", "mul", "fma"))
            hertz = width * launch[m.SM_HZ]
            peak = 2 * launch[m.PEAK_FMAS[kind]] * hertz
            # Compilers load constants with half-precision FMAs, which are no arithmetic.
            if peak > 0 and (kind != "h" or 2 * fma * hertz > 0.02 * peak):
                yield _Rate(name, (add + mul + 2 * fma) * hertz, peak)


def _tensor_rates(launch: Launch) -> Iterator[_Rate]:
    """Some paths' peaks assume sparse operands; the busiest path is the one that was used."""
    for name, achieved in launch.values.items():
        if path := _TENSOR_RATE.fullmatch(name):
            percent = launch.values.get(f"{path[1]}.pct_of_peak_sustained_elapsed")
            if achieved > 0 and percent and percent > 0:
                yield _Rate(f"{path[2]} tensor cores", achieved, 100 * achieved / percent)
