"""The least time in which a GPU's memory could serve a call."""

from __future__ import annotations

from pytest_kernopt.checks.bits import is_plain, writable
from pytest_kernopt.examination.sequence import Examination
from pytest_kernopt.tables import format_us

# For a boosted clock, and for a cache that was not quite emptied.
_MARGIN = 0.9


def bytes_read(examination: Examination) -> int:
    """The inputs, once. What is written may still be in L2 when the call ends."""
    tensors, ignored = (
        examination.first.arguments.tensors,
        examination.trials.referee.ignored_inputs,
    )
    largest: dict[object, int] = {}
    for name, each in tensors.items():
        if is_plain(each) and each.is_cuda and name not in ignored:
            storage = each.untyped_storage()
            nbytes = min(writable(each).nbytes, storage.nbytes())
            largest[storage] = max(largest.get(storage, 0), nbytes)
    return sum(largest.values())


def warning(
    nbytes: int, bytes_per_s: float, median_us: float, reference_us: float | None
) -> str | None:
    """None too if the reference is as fast, since then the problem reads only part of them."""
    floor_us = 1e6 * nbytes / bytes_per_s if bytes_per_s else 0.0
    if median_us >= _MARGIN * floor_us or (reference_us or floor_us) < _MARGIN * floor_us:
        return None
    return (
        f"TOO FAST: {format_us(median_us)} is below the floor of {format_us(floor_us)} for reading "
        f"{nbytes / 1e6:,.1f} MB of inputs at this GPU's {bytes_per_s / 1e9:,.0f} GB/s. "
        "See whether it skips work"
    )
