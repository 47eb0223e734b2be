"""What an evaluation tells the tuner: which way to turn a knob, and when to stop."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_kernopt.core.profiles import KernelProfile
from pytest_kernopt.runs.history.records import Evaluation
from pytest_kernopt.runs.history.wording import bottleneck, main_kernel

# What a knob does, by its name. The first that matches holds.
_ROLES = {
    "work": "unroll|vec|per_?thread|items|each|coarsen",
    "threads": "warp|thread",
    "stages": "stage",
    "blocks": "split|grid|blocks|programs|ctas",
    "tile": "block|tile|chunk|^b[mnk]$",
}
# By finding, whether each kind of knob should go up or down.
LEANS = {
    "atomic_contention": {"tile": 1, "work": 1, "blocks": -1},
    "barrier_stalls": {"threads": -1, "work": 1},
    "cache_bound": {"tile": 1, "work": 1},
    "compute_bound": {"tile": 1, "work": 1},
    "dram_bound": {"tile": 1},
    "instruction_latency": {"work": 1, "threads": 1},
    "launch_bound": {"tile": 1, "work": 1, "blocks": -1},
    "load_imbalance": {"tile": -1, "blocks": 1},
    "local_memory": {"tile": -1, "work": -1, "stages": -1, "threads": 1},
    "low_occupancy": {"threads": 1, "stages": -1},
    "memory_latency": {"tile": 1, "work": 1, "stages": 1, "threads": 1},
    "small_grid": {"tile": -1, "work": -1, "blocks": 1},
    "tensor_cores_idle": {"tile": 1},
    "uncoalesced_access": {"tile": 1},
}
_MOST_OF_THE_TIME = 0.9
_ATTAINABLE_BANDWIDTH = 0.9


def lean(knob_name: str, profile: Sequence[KernelProfile]) -> tuple[int, str | None]:
    """The direction, and the first finding that has a say in it."""
    role = next((r for r, names in _ROLES.items() if re.search(names, knob_name.lower())), "")
    kernel = main_kernel(profile)
    for finding in kernel.findings if kernel else ():
        if side := LEANS.get(finding.id, {}).get(role):
            return side, finding.id
    return 0, None


def why_at_limit(evaluation: Evaluation) -> str | None:
    if (kernel := main_kernel(evaluation.profile)) is not None:
        is_all = (kernel.time_share or 0) >= _MOST_OF_THE_TIME
        return bottleneck(evaluation.profile) if kernel.at_limit and is_all else None
    shares = [
        1e6 * case.footprint.bytes / case.timing.median_us / case.footprint.peak_bytes_per_s
        for case in evaluation.ranked_cases().values()
        if case.timing and case.footprint and case.footprint.peak_bytes_per_s
    ]
    # Above the peak, it cannot be moving all of its tensors, and the figure says nothing.
    if shares and min(shares) >= _ATTAINABLE_BANDWIDTH and max(shares) <= 1:
        return f"at the hardware's limit: it moves its tensors at {min(shares):.0%} of the peak"
    return None
