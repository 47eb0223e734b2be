"""Divides a kernel's duration into shares, which the rules charge to causes.

One share is the launch. In another, the kernel's busiest unit is at work. In the rest no unit is,
and the warps wait. A cause is charged with the work that the busiest unit would be spared, until
another unit is the busiest, and with its part of the waiting.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.metrics import Launch, Missing

# A kernel takes this long to start, reach memory once and end, on any recent GPU.
LAUNCH_US = 2.5
# Real code keeps a unit busy for about this much of the time at best.
ATTAINABLE = 0.9

MEMORY_UNITS = ("dram", "l2", "l1")
MATH_UNITS = ("issue", "pipe", "tensor")
# This stands for a busy unit whose own metric the report lacks.
UNSEEN = "unseen"
_EVERY_GPUS_MATH = (m.ISSUE, m.TENSOR, m.FP32, m.INTEGER, m.SPECIAL, m.FP64)

LineWeight = Callable[[Mapping[str, float]], float]


def counted(what: str, less: str = "") -> LineWeight:
    """Return a weight that ranks source lines by one of their counts, less another."""
    return lambda counts: counts.get(what, 0) - counts.get(less, 0)


_SAMPLES = counted("samples")


class Claim(NamedTuple):
    """A rule's result: the share of the time that its cause takes, and the evidence."""

    share: float
    evidence: str
    metrics: tuple[m.Metric, ...]
    # The kind picks the advice, where a finding has several kinds.
    kind: str = "any"
    line_weight: LineWeight | None = _SAMPLES
    # If there are any, only these lines are weighed.
    lines: tuple[m.SourceLine, ...] = ()


class Budget:
    """The shares of one launch's duration, and how much of them the rules have claimed."""

    def __init__(self, launch: Launch, needed_bytes: int | None, is_whole_call: bool) -> None:
        self.launch = launch
        # Only a session knows the bytes of the call's tensors.
        self.needed_bytes = needed_bytes
        self.is_whole_call = is_whole_call
        # This is the most working time that any one cause wastes.
        self.wasted = 0.0
        self.claimed = 0.0
        self._claimed_waiting = 0.0

    @functools.cached_property
    def units(self) -> dict[str, float]:
        """The load of each unit, from 0 to 1."""
        launch, units = self.launch, _reported_units(self.launch)
        lacks_memory = any(unit not in units for unit in MEMORY_UNITS)
        lacks_math = any(launch.get(metric) is None for metric in _EVERY_GPUS_MATH)
        # ncu's two totals are the busiest of their units, so they show one that the report lacks.
        for group, total, is_partial in (
            (MEMORY_UNITS, m.MEMORY, lacks_memory),
            (MATH_UNITS, m.COMPUTE, lacks_math),
        ):
            known = max(units.get(unit, 0) for unit in group)
            if is_partial and (busy := ratio(launch[total], 100)) > known + 0.01:
                units[UNSEEN] = max(units.get(UNSEEN, 0), busy)
        return units

    @property
    def overhead(self) -> float:
        """The share of the time that the launch itself takes."""
        return ratio(1000 * LAUNCH_US, self.launch[m.DURATION_NS], if_none=1.0)

    @property
    def working(self) -> float:
        """The share of the time in which the busiest unit is at work."""
        return min(1.0, max(self.units.values(), default=0.0) / ATTAINABLE)

    @property
    def idle(self) -> float:
        """The waiting that no rule has claimed yet."""
        return max(0.0, 1 - self.overhead - self.working - self._claimed_waiting)

    @property
    def waiting(self) -> float:
        """The part of `idle` that falls on the SMs that have a block."""
        in_use = ratio(self.launch[m.BLOCKS], self.launch[m.SMS])
        return max(0.0, self.idle - (1 - self.overhead) * (1 - in_use))

    @property
    def knows_stalls(self) -> bool:
        """Whether the report says what its warps wait for."""
        return self.launch.get(m.STALLS["long_scoreboard"]) is not None

    def stalled(self, *reasons: str) -> float:
        """Return these reasons' part of the cycles in which a warp could not go on."""
        launch = self.launch
        ready = launch[m.STALLS["selected"]] + launch[m.STALLS["not_selected"]]
        cycles = sum(launch[m.STALLS[reason]] for reason in reasons)
        return ratio(cycles, launch[m.CYCLES_PER_ISSUE] - ready)

    def claim(self, waste: Mapping[str, float] | None = None, waiting: float = 0.0) -> float:
        """Charge a cause, and return its share of the time.

        The cause wastes these parts of the units' work, and this much waiting.
        """
        saved = 0.0
        if waste:
            if not waste.keys() & self.units.keys():
                raise Missing(next(iter(waste)))
            left = max(busy * (1 - waste.get(unit, 0)) for unit, busy in self.units.items())
            saved = self.working * (1 - ratio(left, max(self.units.values()), if_none=1.0))
        waiting = min(waiting, self.idle) if waiting else 0.0
        self.wasted = max(self.wasted, saved)
        self._claimed_waiting += waiting
        self.claimed += saved + waiting
        return saved + waiting


def ratio(part: float, whole: float, if_none: float = 0.0) -> float:
    """Divide, and keep the result within 0 and 1.

    ncu takes metrics in different replays, so they need not agree.
    """
    return min(1.0, max(0.0, part / whole)) if whole > 0 else if_none


def _reported_units(launch: Launch) -> dict[str, float]:
    metrics = {"dram": m.DRAM, "l2": m.L2, "issue": m.ISSUE}
    percent = {unit: launch.get(metric) for unit, metric in metrics.items()}
    if launch.get(m.TENSOR) is not None:
        percent["tensor"] = launch.tensor_pct()
    l1, active, cycles = map(launch.get, (m.L1_WHILE_ACTIVE, m.SM_CYCLES, m.CYCLES))
    if l1 is not None and active is not None and cycles is not None:
        percent["l1"] = l1 * ratio(active, cycles)
    if pipe := launch.busiest_pipe:
        percent["pipe"] = 100 * pipe.busy
    return {unit: ratio(pct, 100) for unit, pct in percent.items() if pct is not None}
