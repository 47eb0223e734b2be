"""The main figures of a report, from ncu's raw CSV page."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Mapping

from pytest_kernopt.base.records import KernelProfile

RAW_PAGE = ("--page=raw", "--csv", "--print-units=base", "--print-kernel-base=function")

_RANGE = re.compile(r"kernopt_case_\d+")
_PEAK = "avg.pct_of_peak_sustained"


def range_name(number: int) -> str:
    """The NVTX range around a case's call. A number, since ncu's export does not quote names."""
    return f"kernopt_case_{number}"


def parse_raw_page(text: str, cases: Mapping[str, str]) -> list[KernelProfile]:
    """One record per launch. `cases` gives the case behind each range name."""
    lines = (line for line in io.StringIO(text) if not line.startswith("=="))
    return [_kernel(row, cases) for row in csv.DictReader(lines) if row.get("ID")]


def _kernel(row: dict[str, str], cases: Mapping[str, str]) -> KernelProfile:
    ranges = " ".join(value for name, value in row.items() if "Start/Stop_Range" in name)
    match = _RANGE.search(ranges)
    duration_ns = _number(row, "gpu__time_duration.sum")
    return KernelProfile(
        case=cases.get(match[0]) if match else None,
        name=row["Kernel Name"],
        duration_us=None if duration_ns is None else duration_ns / 1000,
        compute_pct=_number(row, f"sm__throughput.{_PEAK}_elapsed"),
        memory_pct=_number(row, f"gpu__compute_memory_throughput.{_PEAK}_elapsed"),
        dram_pct=_number(row, f"gpu__dram_throughput.{_PEAK}_elapsed"),
        occupancy_pct=_number(row, f"sm__warps_active.{_PEAK}_active"),
        l2_hit_pct=_number(row, "lts__t_sector_hit_rate.pct"),
        registers=_number(row, "launch__registers_per_thread"),
    )


def _number(row: dict[str, str], metric: str) -> float | None:
    try:
        value = float(row[metric].replace(",", ""))
    except (KeyError, ValueError):
        return None
    return value if math.isfinite(value) else None
