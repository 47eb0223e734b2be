"""The rules for causes that waste the memory system's work."""

from pytest_kernopt.profiling.diagnosis.budget import Budget, Claim, counted, ratio
from pytest_kernopt.profiling.ncu import metrics as m

_SECTOR_BYTES = 32
# An L2 slice takes up to this many cycles for each atomic on one address.
_CYCLES_PER_ATOMIC = 3
# Below this load on the memory system, a wait is its latency and not a queue.
_LOADED = 0.5


def local_memory(budget: Budget) -> Claim:
    launch = budget.launch
    local, others = _local_sectors(launch), launch[m.GLOBAL_SECTORS]
    instructions = launch[m.LOCAL_LOADS] + launch[m.LOCAL_STORES]
    part = ratio(local, max(local + others, launch[m.L2_SECTORS]))
    waste = {
        "l1": part * (1 - _shared_part_of_l1(budget)),
        "l2": min(part, _excess_part(others, launch[m.L2_SECTORS])),
        "dram": min(part, _excess_in_dram(launch, others)),
        "issue": ratio(instructions, launch[m.INSTRUCTIONS]),
    }
    return Claim(
        budget.claim(waste, budget.waiting * budget.stalled(*m.MEMORY_STALLS) * part),
        f"spills or an indexed array make {part:.0%} of its memory traffic "
        f"({local * _SECTOR_BYTES / 1e6:,.1f} MB), at {launch[m.REGISTERS]:.0f} registers a thread",
        (m.LOCAL_LOAD_SECTORS, m.LOCAL_STORE_SECTORS, m.GLOBAL_SECTORS, m.REGISTERS),
        line_weight=counted("local"),
    )


def uncoalesced_access(budget: Budget) -> Claim:
    launch = budget.launch
    sectors, ideal = launch[m.GLOBAL_SECTORS], launch[m.IDEAL_GLOBAL_SECTORS]
    part = ratio(sectors - ideal, max(sectors + _local_sectors(launch), launch[m.L2_SECTORS]))
    waste = {
        "l1": part * (1 - _shared_part_of_l1(budget)),
        "l2": part,
        # The caches may serve the excess, and then DRAM sees none.
        "dram": min(part, _excess_in_dram(launch, ideal)),
    }
    queued = budget.stalled("lg_throttle", "drain")
    waits = queued + budget.stalled("long_scoreboard") * ratio(budget.working, _LOADED)
    return Claim(
        budget.claim(waste, budget.waiting * waits * part),
        f"its global loads and stores touch {sectors / max(ideal, 1):.1f} times the 32-byte "
        "sectors that they need, as a warp's threads do not access neighbouring addresses",
        (m.GLOBAL_SECTORS, m.IDEAL_GLOBAL_SECTORS, m.L2, m.DRAM),
        line_weight=counted("sectors", less="ideal_sectors"),
    )


def bank_conflicts(budget: Budget) -> Claim:
    launch = budget.launch
    passes, ideal = launch[m.SHARED_PASSES], launch[m.IDEAL_SHARED_PASSES]
    # Atomics that collide are counted with these, and padding does not help them.
    excess = passes - ideal - (launch[m.SHARED_ATOMIC_PASSES] - launch[m.SHARED_ATOMICS])
    waits = budget.waiting * budget.stalled(*m.SHARED_STALLS) * ratio(excess, passes)
    return Claim(
        budget.claim({"l1": _part_of_l1(budget, excess)}, waits),
        f"its shared-memory accesses take {passes / max(ideal, 1):.1f} times the passes that "
        "they need, as threads of a warp ask one bank for different words",
        (m.SHARED_PASSES, m.IDEAL_SHARED_PASSES, m.L1_WHILE_ACTIVE),
        line_weight=counted("shared_passes", less="ideal_shared_passes"),
    )


def atomic_contention(budget: Budget) -> Claim:
    launch = budget.launch
    passes, atomics = launch[m.SHARED_ATOMIC_PASSES], launch[m.SHARED_ATOMICS]
    shared = _part_of_l1(budget, passes)
    shared_waits = budget.stalled(*m.SHARED_STALLS) * shared * ratio(budget.working, _LOADED)
    slices, l2_atomics = _hottest_slice(launch), launch[m.L2_ATOMICS] / 100
    serial = min(1.0, _CYCLES_PER_ATOMIC * slices) - budget.working
    # The queue backs up into the SMs, so it shows as stalls of any kind but math.
    backed_up = budget.stalled(*m.MEMORY_STALLS, *m.SHARED_STALLS, "barrier")
    global_waits = max(0.0, min(serial, budget.idle * backed_up))
    l2 = ratio(_CYCLES_PER_ATOMIC * l2_atomics, budget.units.get("l2", 0))

    in_l2 = budget.claim({"l2": l2, "l1": l2 * (1 - _shared_part_of_l1(budget))}, global_waits)
    in_shared = budget.claim({"l1": shared}, budget.waiting * shared_waits)
    metrics: tuple[m.Metric, ...]
    if in_shared > in_l2:
        evidence = (
            f"atomics on shared memory take {shared:.0%} of the L1 unit's work, "
            f"at {passes / max(atomics, 1):.1f} passes each"
        )
        metrics = (m.SHARED_ATOMIC_PASSES, m.SHARED_ATOMICS, m.L1_WHILE_ACTIVE)
    else:
        evidence = (
            "global atomics queue at a few addresses, where L2 serves them one by one; "
            f"its busiest slice is at it for {min(1.0, slices):.0%} of the cycles or more"
            if global_waits > in_l2 / 2
            else f"global atomics keep L2's atomic units {l2_atomics:.0%} busy"
        )
        metrics = (m.L2_ATOMICS, m.BUSIEST_SLICE_SECTORS, m.MEAN_SLICE_SECTORS)
    return Claim(min(1.0, in_l2 + in_shared), evidence, metrics, line_weight=counted("atomic"))


def _hottest_slice(launch: m.Launch) -> float:
    """Return how many atomics one L2 slice may be serving per cycle.

    ncu's mean over the slices hides this.
    """
    if_all_in_one = launch[m.L2_ATOMICS] / 100 * launch[m.L2_SLICES]
    most = launch.get(m.BUSIEST_SLICE_SECTORS)
    mean = launch.get(m.MEAN_SLICE_SECTORS)
    cycles = launch.get(m.L2_CYCLES)
    if most is None or mean is None or cycles is None:
        return if_all_in_one
    return min(if_all_in_one, ratio(most - mean, cycles))


def _local_sectors(launch: m.Launch) -> float:
    return launch[m.LOCAL_LOAD_SECTORS] + launch[m.LOCAL_STORE_SECTORS]


def _excess_part(needed: float, moved: float) -> float:
    return ratio(moved - needed, moved)


def _excess_in_dram(launch: m.Launch, needed: float) -> float:
    return 0.0 if launch.shares_host_memory else _excess_part(needed, launch.dram_sectors)


def _part_of_l1(budget: Budget, passes: float) -> float:
    """Return the part of the L1 units' work that these passes make up.

    An SM's L1 unit makes one pass a cycle, for shared memory or for the cache.
    """
    launch = budget.launch
    busy_cycles = launch[m.L1_WHILE_ACTIVE] / 100 * launch[m.SM_CYCLES] * launch[m.SMS]
    return ratio(passes, busy_cycles)


def _shared_part_of_l1(budget: Budget) -> float:
    return _part_of_l1(budget, budget.launch[m.SHARED_PASSES])
