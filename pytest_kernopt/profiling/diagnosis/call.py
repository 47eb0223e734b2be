"""Judges a whole call against its problem: the bytes that it needs, and the times of its rivals.

Counters alone cannot do that, as a kernel may keep DRAM busy with bytes that it has read before.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_kernopt.core.figures import figures_of
from pytest_kernopt.core.records import REFERENCE, CallLimit, CaseRecord, TracedLaunch, TritonCode
from pytest_kernopt.core.text import format_us
from pytest_kernopt.profiling.diagnosis.budget import ATTAINABLE, LAUNCH_US, Claim, ratio
from pytest_kernopt.profiling.diagnosis.roofline import arithmetic_load
from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.metrics import SECTOR_BYTES, Launch

# The best kernels take about 1.07 times the least time, so this leaves under 15% to be had.
_NEAR = 1.2
# Where its tensors lie moves a call's time by about this much.
_NOISE = 1.02


class Call(NamedTuple):
    """What a session knows of a profiled call from its timing."""

    time_us: float
    idle_us: float
    needed_bytes: int
    peak_bytes_per_s: float
    traced: Sequence[TracedLaunch]
    # These are the times of the reference, the baselines and earlier iterations, by their names.
    rivals_us: Mapping[str, float]

    @classmethod
    def of(cls, case: CaseRecord, earlier_us: Mapping[str, float]) -> "Call | None":
        """Return the facts of a case, or None if it was not timed on a GPU."""
        if case.timing is None or (footprint := case.footprint) is None:
            return None
        rivals_us = dict(earlier_us)
        for other in figures_of(case)[1:]:
            if not other.is_wrong:
                rivals_us["the reference" if other.name == REFERENCE else other.name] = (
                    other.median_us
                )
        times = case.timing.median_us, case.timing.idle_us or 0.0
        # DRAM's bandwidth sets no limit for a call that finds its inputs in L2.
        peak = 0.0 if case.timing.cache == "warm" else footprint.peak_bytes_per_s
        return cls(*times, footprint.bytes, peak, footprint.launches, rivals_us)

    def triton_code(self, launch: Launch) -> TritonCode | None:
        return next((one.triton for one in self.traced if one.name == launch.name), None)

    def limit(self, launches: Sequence[Launch]) -> CallLimit:
        """Return the call's least time, unless something has taken less, and its fastest rival."""
        # A gather reads only part of its tensors, and L2 still holds the last writes at the end.
        least_bytes = min(self.needed_bytes, _dram_bytes(launches) or self.needed_bytes)
        memory_us = 1e6 * least_bytes / self.peak_bytes_per_s if self.peak_bytes_per_s else 0
        arithmetic_us = sum(arithmetic_load(one) * _duration_us(one) for one in launches)
        least_us = LAUNCH_US + max(memory_us, arithmetic_us)
        rival = min(self.rivals_us, key=self.rivals_us.__getitem__, default=None)
        if rival is not None and self.rivals_us[rival] * _NOISE >= self.time_us:
            rival = None
        is_beaten = min([self.time_us, *self.rivals_us.values()]) < least_us
        return CallLimit(
            time_us=self.time_us,
            needed_bytes=self.needed_bytes,
            least_us=None if is_beaten else least_us,
            is_near=rival is None and not is_beaten and self.time_us <= _NEAR * least_us,
            beaten_by=rival,
            beaten_at_us=None if rival is None else self.rivals_us[rival],
        )


def unfused(call: Call, launches: Sequence[Launch]) -> Claim | None:
    """Find the share of the call's time that goes to what lies between its kernels."""
    if len(launches) < 2:
        return None
    starts_us = sum(sorted(min(LAUNCH_US, _duration_us(one)) for one in launches)[:-1])
    gaps = ratio(call.idle_us + starts_us, call.time_us)
    moved, intermediates = _dram_bytes(launches), 0.0
    if moved and call.peak_bytes_per_s:
        excess_us = 1e6 * (moved - call.needed_bytes) / (ATTAINABLE * call.peak_bytes_per_s)
        # What the longest kernel moves by itself would remain, and has a finding of its own.
        others_us = sum(sorted(map(_duration_us, launches))[:-1])
        intermediates = ratio(min(excess_us, 2 * others_us), sum(map(_duration_us, launches)))
    if moved and intermediates > gaps:
        evidence = (
            f"the call's {len(launches)} kernels move {moved / 1e6:,.0f} MB through DRAM, and its "
            f"tensors have {call.needed_bytes / 1e6:,.0f} MB; the rest passes from one to the next"
        )
        kind = "intermediates"
    else:
        evidence = (
            f"the call's {len(launches)} kernels take about {format_us(starts_us)} more to start "
            f"than one would, and the GPU idles for {format_us(call.idle_us)} between them"
        )
        kind = "gaps"
    return Claim(min(1.0, gaps + intermediates), evidence, (m.DURATION_NS,), kind, None)


def _dram_bytes(launches: Sequence[Launch]) -> float | None:
    with contextlib.suppress(m.Missing):
        return SECTOR_BYTES * sum(launch.dram_sectors for launch in launches)
    return None


def _duration_us(launch: Launch) -> float:
    return (launch.get(m.DURATION_NS) or 0) / 1000
