"""The unit that sets a kernel's pace with useful work."""

from __future__ import annotations

from pytest_kernopt.diagnosis.budget import (
    ATTAINABLE,
    MATH_UNITS,
    UNSEEN,
    Budget,
    Claim,
    busiest_pipe,
    dram_sectors,
    ratio,
)
from pytest_kernopt.diagnosis.waiting_rules import TENSOR_KERNEL
from pytest_kernopt.ncu import metrics as m
from pytest_kernopt.ncu.launch import Missing

# Of a unit's peak, while the kernel is under way.
_SETS_THE_PACE, _AT_LIMIT = 0.52, 0.8
_CLOSE = 0.7
# A stream keeps L2 this much busier than DRAM.
_L2_LEAD = 0.06
AT_LIMIT = "at_limit"


def dram_bound(budget: Budget) -> Claim | None:
    dram = budget.launch[m.DRAM] / 100
    if _pace_setter(budget) != "dram":
        return None
    evidence, busy = f"DRAM runs at {dram:.0%} of its peak", dram
    if _streams(budget) and (l2 := budget.units["l2"]) > dram:
        evidence, busy = f"{evidence}, and L2 at {l2:.0%}", max(dram, l2 - _L2_LEAD)
    return _claim(budget, busy, evidence, m.DRAM, m.L2, m.DRAM_BYTES_PER_S)


def compute_bound(budget: Budget) -> Claim | None:
    if (unit := _pace_setter(budget)) not in MATH_UNITS:
        return None
    busy = budget.units[unit]
    if unit == "tensor":
        evidence = f"the tensor cores are {busy:.0%} busy"
        return _claim(budget, busy, evidence, m.TENSOR, m.DRAM, kind="tensor")
    evidence = f"the schedulers issue in {budget.launch[m.ISSUE]:.0f}% of the cycles"
    if pipe := busiest_pipe(budget.launch):
        evidence += f", and {pipe[0]} is {pipe[1]:.0%} busy"
    return _claim(budget, busy, evidence, m.ISSUE, *([m.PIPES[pipe[0]]] if pipe else []), m.DRAM)


def cache_bound(budget: Budget) -> Claim | None:
    dram = budget.launch[m.DRAM]
    if (unit := _pace_setter(budget)) not in ("l1", "l2"):
        return None
    name = "L2" if unit == "l2" else "the L1 and shared-memory unit"
    return Claim(
        budget.working,
        f"{name} is {budget.units[unit]:.0%} busy and DRAM {dram:.0f}%: "
        "most of its traffic stays on the chip",
        (m.L2 if unit == "l2" else m.L1_WHILE_ACTIVE, m.DRAM),
        unit,
    )


def _pace_setter(budget: Budget) -> str:
    """Empty if no unit is busy enough."""
    units = dict(budget.units)
    busiest = max(units.values(), default=0.0)
    if not units or units.get(UNSEEN, 0) > _CLOSE * busiest:
        raise Missing("the busiest unit")
    if _streams(budget):
        units["dram"] = max(units["dram"], (units["dram"] + units.pop("l2")) / 2)
    tensor = units.get("tensor", 0)
    # Their operands pass through L2 and shared memory, which so are always busy too.
    if tensor > TENSOR_KERNEL and tensor > max(units.get("dram", 0), _CLOSE * busiest):
        return "tensor"
    unit = max(units, key=units.__getitem__)
    return unit if _under_way(budget, units[unit]) >= _SETS_THE_PACE else ""


def _streams(budget: Budget) -> bool:
    """Whether L2 mostly passes data to and from DRAM. Writes that it still holds are not DRAM's."""
    if not {"dram", "l2"} <= budget.units.keys():
        return False
    try:
        return budget.launch[m.L2_SECTORS] < 2.5 * dram_sectors(budget.launch)
    except Missing:
        return budget.units["dram"] > 0.5 * budget.units["l2"]


def _claim(
    budget: Budget, busy: float, evidence: str, *metrics: m.Metric, kind: str = "any"
) -> Claim:
    if _under_way(budget, busy) >= _AT_LIMIT:
        kind = AT_LIMIT
    return Claim(min(1.0, busy / ATTAINABLE), evidence, metrics, kind)


def _under_way(budget: Budget, busy: float) -> float:
    return ratio(busy, 1 - min(budget.overhead, 0.5))
