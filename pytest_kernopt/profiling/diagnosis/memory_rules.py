"""The rules for causes that waste the memory system's work."""

import functools
import re

from pytest_kernopt.profiling.diagnosis.budget import Budget, Claim, counted, ratio
from pytest_kernopt.profiling.ncu import metrics as m

# An L2 slice takes up to this many cycles for each atomic on one address.
_CYCLES_PER_ATOMIC = 3
# Below this load on the memory system, a wait is its latency and not a queue.
_LOADED = 0.5
# These find the array and the index that a line reads, in Triton and in any other language.
_LOADED_IN_TRITON = re.compile(r"load\(\s*\(?(\w+)((?:\[[^]]*\]|\([^)]*\)|[^,)])*)")
_INDEXED = re.compile(r"(\w+)\s*(\[[^]]*)")
_ASSIGNED = re.compile(r"\b\w+\s*\[[^=]*\]\s*=(?!=)")
# A line that loads less than this part of the most is no pass over the input.
_A_PASS = 0.25
_ATOMICS_PCT = 1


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
        f"({local * m.SECTOR_BYTES / 1e6:,.1f} MB), "
        f"at {launch[m.REGISTERS]:.0f} registers a thread",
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
        "one_side" if _is_one_side_strided(launch) else "any",
        counted("sectors", less="ideal_sectors"),
    )


def _is_one_side_strided(launch: m.Launch) -> bool:
    """Return whether it moves as much in as out, and only one of the two is strided."""
    total = functools.partial(_total, launch)
    loaded, ideal = total("loaded_sectors"), total("ideal_loaded_sectors")
    stored, ideally_stored = total("sectors") - loaded, total("ideal_sectors") - ideal
    is_even = ideal / 2 < ideally_stored < 2 * ideal
    return is_even and (loaded > 1.5 * ideal) != (stored > 1.5 * ideally_stored)


def redundant_traffic(budget: Budget) -> Claim | None:
    launch = budget.launch
    if not budget.needed_bytes or launch.is_library or launch[m.L2_ATOMICS] > _ATOMICS_PCT:
        return None
    is_product = (launch.get(m.TENSOR_PRODUCTS) or 0) > _ATOMICS_PCT
    again = () if is_product else _lines_that_read_again(launch, budget.is_whole_call)
    # Strides and spills have findings of their own, so only what the code asks for counts here.
    asked, needed = launch[m.IDEAL_GLOBAL_SECTORS], budget.needed_bytes / m.SECTOR_BYTES
    if not budget.is_whole_call:  # Its tensors may be the call's intermediates.
        needed = asked - sum(line.counts["ideal_loaded_sectors"] for line in again)
    in_l2 = 0.0 if is_product else _excess_part(needed, min(asked, launch[m.L2_SECTORS]))
    in_dram = min(_excess_part(needed, asked), _excess_in_dram(launch, needed - _unwritten(launch)))
    if is_product and budget.is_whole_call:  # What TMA copies is not among the sectors asked for.
        in_dram = _excess_in_dram(launch, needed)
    # A further pass waits for its loads, even if a cache serves them.
    repeated = min(sum(line.counts["ideal_loaded_sectors"] for line in again), asked - needed)
    part = ratio(repeated, _total(launch, "ideal_loaded_sectors"))
    waits = budget.waiting * budget.stalled(*m.MEMORY_STALLS) * part
    if in_dram >= in_l2 / 2 and in_dram:
        place, moved = "DRAM", launch.dram_sectors
    else:
        place, moved = "L2", launch[m.L2_SECTORS]
    return Claim(
        budget.claim({"dram": in_dram, "l2": in_l2, "l1": in_l2 if again else 0}, waits),
        f"it moves {moved * m.SECTOR_BYTES / 1e6:,.0f} MB through {place} and needs "
        f"{needed * m.SECTOR_BYTES / 1e6:,.0f} MB, as it reads values again",
        (m.DRAM_READ_SECTORS, m.DRAM_WRITE_SECTORS, m.L2_SECTORS, m.IDEAL_GLOBAL_SECTORS),
        "passes" if again else "product" if is_product else "any",
        counted("ideal_loaded_sectors"),
        again,
    )


def _unwritten(launch: m.Launch) -> float:
    """Return the stored sectors that L2 still holds at the end, if the source lines tell that."""
    stored = _total(launch, "ideal_sectors") - _total(launch, "ideal_loaded_sectors")
    return max(0.0, stored - (launch.get(m.DRAM_WRITE_SECTORS) or 0))


def _total(launch: m.Launch, what: str) -> float:
    return sum(line.counts.get(what, 0) for line in launch.lines)


def _lines_that_read_again(launch: m.Launch, by_name: bool) -> tuple[m.SourceLine, ...]:
    """Return the lines that make a pass over an array which an earlier line has read.

    Two lines may read different parts of one array. So unless the bytes will show that, and the
    name suffices, the indices must be spelled alike too.
    """
    sectors = counted("ideal_loaded_sectors")
    most = max((sectors(line.counts) for line in launch.lines), default=0)
    read: set[str] = set()
    again = []
    for line in sorted(launch.lines, key=lambda line: (line.file, line.line)):
        if line.text and sectors(line.counts) > _A_PASS * most:
            code = _ASSIGNED.sub("", line.text)
            loads = _LOADED_IN_TRITON.findall(code) or _INDEXED.findall(code)
            arrays = {name if by_name else name + index.strip() for name, index in loads}
            if arrays & read:
                again.append(line)
            read |= arrays
    return tuple(again)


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
    kind = "shared" if in_shared > in_l2 else "any"
    return Claim(min(1.0, in_l2 + in_shared), evidence, metrics, kind, counted("atomic"))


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
