"""The least time in which a GPU's memory could serve a call."""

from __future__ import annotations

from collections.abc import Callable

from pytest_kernopt.core.text import format_us
from pytest_kernopt.harness.sequence import Examination
from pytest_kernopt.harness.tensors.bits import is_plain, writable

# For a boosted clock, and for a cache that was not quite emptied.
_MARGIN = 0.9


def too_fast(
    examination: Examination, bytes_per_s: float, median_us: float, reference_us: float | None
) -> str | None:
    trials = examination.trials
    figures = bytes_per_s, median_us, reference_us
    # Asking what the reference reads takes a run of it for each input, so it is put off.
    if not warning(_bytes_read(examination, bool), *figures):
        return None
    is_read = (
        trials.answers.reads if trials.judges_values else lambda name: name not in trials.changed
    )
    return warning(_bytes_read(examination, is_read), *figures)


def _bytes_read(examination: Examination, is_read: Callable[[str], bool]) -> int:
    """The inputs, once. What is written may still be in L2 when the call ends."""
    largest: dict[object, int] = {}
    for name, each in examination.first.arguments.tensors.items():
        if is_plain(each) and each.is_cuda and is_read(name):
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
