"""The `floor` check: a time below that in which a GPU's memory or arithmetic could do the work."""

from collections.abc import Callable

from pytest_kernopt.backends.nvidia import bandwidth
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core.records import CaseRecord, Work
from pytest_kernopt.core.text import format_us
from pytest_kernopt.harness.check import Check
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.tensors.bits import writable

# This allows for a boosted clock, and for a cache that was not quite emptied.
_MARGIN = 0.9


class Floor(Check):
    """A check that only warns, with TOO FAST, since a kernel may rightly skip some inputs."""

    name = "floor"
    order = 110

    def review_times(self, checker: Checker, record: CaseRecord) -> None:
        if record.timing is None or record.timing.timer == "wall":
            return
        if record.work and (
            line := too_fast_for_its_arithmetic(record.work, record.timing.median_us)
        ):
            checker.remarks.warn(line)
        # A backward pass reads what the forward call saved, not the inputs.
        if record.mode == "backward" or record.timing.cache == "warm":
            return
        # The last writes may still lie in L2 when the call ends.
        written = max(0, record.work.written_bytes - record.work.l2_bytes) if record.work else 0
        reference_us = record.reference_timing.median_us if record.reference_timing else None
        figures = bandwidth.peak_bytes_per_s(), record.timing.median_us, reference_us, written

        def is_read(name: str) -> bool:
            if checker.compares_values:
                return checker.reference_results.reads(name)
            return name not in checker.changed

        # Asking what the reference reads takes a run of it for each input, so it is put off.
        may_be_too_fast = too_fast_warning(_bytes_read(checker, lambda name: True), *figures)
        if may_be_too_fast and (line := too_fast_warning(_bytes_read(checker, is_read), *figures)):
            checker.remarks.warn(line)


def _bytes_read(checker: Checker, is_read: Callable[[str], bool]) -> int:
    """Count the inputs' bytes, once."""
    largest: dict[object, int] = {}
    for name, tensor in checker.first.arguments.tensors.items():
        if is_plain(tensor) and tensor.is_cuda and is_read(name):
            storage = tensor.untyped_storage()
            nbytes = min(writable(tensor).nbytes, storage.nbytes())
            largest[storage] = max(largest.get(storage, 0), nbytes)
    return sum(largest.values())


def too_fast_for_its_arithmetic(work: Work, median_us: float) -> str | None:
    """Return the TOO FAST line for declared operations. Counted ones can rightly be beaten."""
    if not (work.are_flops_declared and work.flops and work.peak_flops_per_s):
        return None
    if median_us >= _MARGIN * (floor_us := 1e6 * work.flops / work.peak_flops_per_s):
        return None
    return (
        f"TOO FAST: {format_us(median_us)} is below the floor of {format_us(floor_us)} for "
        f"{work.flops:.3g} operations at this GPU's {work.peak_flops_per_s / 1e12:,.0f} TFLOP/s. "
        "See whether it skips work, or whether `flops` is too high"
    )


def too_fast_warning(
    nbytes: int, bytes_per_s: float, median_us: float, reference_us: float | None, written: int = 0
) -> str | None:
    """Return the TOO FAST line for a time below the floor, or None.

    There is none if the reference is as fast, since the problem then reads only part of its inputs.
    """
    floor_us = 1e6 * (nbytes + written) / bytes_per_s if bytes_per_s else 0.0
    if median_us >= _MARGIN * floor_us or (reference_us or floor_us) < _MARGIN * floor_us:
        return None
    writing = f" and writing the {written / 1e6:,.1f} MB that L2 cannot hold" if written else ""
    return (
        f"TOO FAST: {format_us(median_us)} is below the floor of {format_us(floor_us)} for reading "
        f"{nbytes / 1e6:,.1f} MB of inputs{writing} at this GPU's {bytes_per_s / 1e9:,.0f} GB/s. "
        "See whether it skips work"
    )
