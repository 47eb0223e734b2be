"""The rules that name the unit which limits a kernel with useful work."""

from pytest_kernopt.profiling.advice.changes import AT_LIMIT
from pytest_kernopt.profiling.diagnosis.budget import (
    ATTAINABLE,
    MATH_UNITS,
    UNSEEN,
    Budget,
    Claim,
    counted,
    ratio,
)
from pytest_kernopt.profiling.diagnosis.waiting_rules import CLEAR_LOAD, TENSOR_KERNEL
from pytest_kernopt.profiling.ncu import metrics as m

# These are parts of a unit's peak, while the kernel is under way.
_BOTTLENECK_LOAD, _LIMIT_LOAD = 0.52, 0.8
# The launch's length is an estimate, so not much is made to rest on it.
_MOST_OVERHEAD = 0.15
# A unit at this part of the busiest one's load may be the bottleneck too.
_CLOSE = 0.7
# Even the best loop spends some of its issue slots on loads.
_OTHER_INSTRUCTIONS = 0.06
# A stream keeps L2 this much busier than DRAM.
_L2_LEAD = 0.06
# L2 is more than a way to memory once it serves each sector this many times.
_REUSE = 2.5
_TOTALS_APART_PCT = 5


def dram_bound(budget: Budget) -> Claim | None:
    dram = budget.launch[m.DRAM] / 100
    if _limiting_unit(budget) != "dram":
        return None
    evidence, busy = f"DRAM runs at {dram:.0%} of its peak", dram
    if _is_streaming(budget) and (l2 := budget.units["l2"]) > dram:
        evidence, busy = f"{evidence}, and L2 at {l2:.0%}", max(dram, l2 - _L2_LEAD)
    kind = AT_LIMIT if _is_at_limit(budget, busy) else "any"
    metrics = (m.DRAM, m.L2, m.DRAM_BYTES_PER_S)
    return Claim(_share(busy), evidence, metrics, kind, counted("sectors"))


def compute_bound(budget: Budget) -> Claim | None:
    if _busier_total(budget) == m.COMPUTE:
        busy = budget.launch[m.COMPUTE] / 100
        evidence = f"a unit of the SMs is {busy:.0%} busy; the report does not say which"
        return Claim(_share(busy), evidence, (m.COMPUTE, m.MEMORY))
    if (unit := _limiting_unit(budget)) not in MATH_UNITS:
        return None
    busy = budget.units[unit]
    if unit == "tensor":
        evidence = f"the tensor cores are {busy:.0%} busy"
        # The tcgen05 pipe is also busy while it waits, so it alone shows no limit.
        kind = AT_LIMIT if _is_at_limit(budget, budget.launch[m.TENSOR] / 100) else "tensor"
        return Claim(_share(busy), evidence, (m.TENSOR, m.TCGEN05, m.DRAM), kind)
    evidence = f"the schedulers issue in {budget.launch[m.ISSUE]:.0f}% of the cycles"
    if (pipe := budget.launch.busiest_pipe) is None:
        return Claim(_share(busy), evidence, (m.ISSUE, m.DRAM))
    # Busy schedulers alone are no limit, as they may be issuing index arithmetic.
    kind = AT_LIMIT if _is_at_limit(budget, min(busy, pipe.busy + _OTHER_INSTRUCTIONS)) else "any"
    evidence += f", and {pipe.name} is {pipe.busy:.0%} busy"
    return Claim(_share(busy), evidence, (m.ISSUE, m.PIPES[pipe.name], m.DRAM), kind)


def cache_bound(budget: Budget) -> Claim | None:
    launch = budget.launch
    beside = "" if launch.shares_host_memory else f" and DRAM {launch[m.DRAM]:.0f}%"
    if _busier_total(budget) == m.MEMORY:
        evidence = f"the on-chip memory system is {launch[m.MEMORY]:.0f}% busy{beside}"
        kind = max(("l1", "l2"), key=lambda unit: budget.units.get(unit, 0))
        return Claim(budget.working, evidence, (m.MEMORY, m.DRAM), kind)
    if (unit := _limiting_unit(budget)) not in ("l1", "l2"):
        return None
    kind, why = unit, "most of its traffic stays on the chip"
    if launch.shares_host_memory and unit == "l2" and _mostly_misses(launch):
        raise m.Missing(m.DRAM[0])
    if unit == "l2" and launch.get(m.STORED_SECTORS) is None:
        why = "it reads or writes more through L2 than reaches DRAM"
    elif unit == "l2" and launch[m.STORED_SECTORS] > launch[m.L2_SECTORS] / 2:
        kind, why = "stores", "it mostly writes, and L2 still holds that when it ends"
    name = "L2" if unit == "l2" else "the L1 and shared-memory unit"
    return Claim(
        budget.working,
        f"{name} is {budget.units[unit]:.0%} busy{beside}: {why}",
        (m.L2 if unit == "l2" else m.L1_WHILE_ACTIVE, m.DRAM),
        kind,
    )


def _limiting_unit(budget: Budget) -> str:
    """Return the unit that limits the kernel, or "" if no unit is busy enough."""
    units = dict(budget.units)
    busiest = max(units.values(), default=0.0)
    # The unseen unit may be the tensor cores, which come before any unit but a busier DRAM.
    if not units or units.get(UNSEEN, 0) > max(_CLOSE * busiest, units.get("dram", 0)):
        raise m.Missing("the busiest unit")
    if _is_streaming(budget):
        units["dram"] = max(units["dram"], (units["dram"] + units.pop("l2")) / 2)
    tensor = units.get("tensor", 0)
    # Their operands pass through L2 and shared memory, which so are always busy too.
    if tensor > TENSOR_KERNEL and tensor > max(units.get("dram", 0), _CLOSE * busiest):
        return "tensor"
    unit = max(units, key=units.__getitem__)
    if not budget.knows_stalls:  # Nothing would show that its waits weigh more.
        return unit if units[unit] >= CLEAR_LOAD else ""
    return unit if _load_after_launch(budget, units[unit]) >= _BOTTLENECK_LOAD else ""


def _busier_total(budget: Budget) -> m.Metric | None:
    """Return which of ncu's two totals is the limit, if the report does not break them down."""
    launch = budget.launch
    if launch.busiest_pipe is not None or budget.units.get(UNSEEN, 0) < CLEAR_LOAD:
        return None
    # The SMs' total also counts their memory instructions, and then equals the memory's.
    if launch[m.COMPUTE] > launch[m.MEMORY] + _TOTALS_APART_PCT:
        return m.COMPUTE
    return m.MEMORY if launch[m.DRAM] < _CLOSE * launch[m.MEMORY] else None


def _mostly_misses(launch: m.Launch) -> bool:
    return launch[m.L2_SECTORS] - launch[m.STORED_SECTORS] < _REUSE * launch.fetched_sectors


def _is_streaming(budget: Budget) -> bool:
    """Return whether L2 mostly passes data to and from DRAM.

    Writes that L2 still holds do not count as DRAM's.
    """
    if not {"dram", "l2"} <= budget.units.keys():
        return False
    try:
        return budget.launch[m.L2_SECTORS] < _REUSE * budget.launch.dram_sectors
    except m.Missing:
        return budget.units["dram"] > 0.5 * budget.units["l2"]


def _share(busy: float) -> float:
    return ratio(busy, ATTAINABLE)


def _is_at_limit(budget: Budget, busy: float) -> bool:
    return _load_after_launch(budget, busy) >= _LIMIT_LOAD


def _load_after_launch(budget: Budget, busy: float) -> float:
    return ratio(busy, 1 - min(budget.overhead, _MOST_OVERHEAD))
