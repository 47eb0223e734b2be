"""The rules for causes of the time in which no unit is at work."""

from pytest_kernopt.profiling.diagnosis.budget import LAUNCH_US, Budget, Claim, counted, ratio
from pytest_kernopt.profiling.ncu import metrics as m

# From about half of an SM's warps on, more of them hide little more.
_ENOUGH_OCCUPANCY = 0.45
_REPLAYING = 0.6
# Tensor-core kernels are built on a few large warps that wait for one another.
TENSOR_KERNEL = 0.3
# From this load on, a unit counts as the limit even where the stalls are not known.
CLEAR_LOAD = 0.6


def launch_bound(budget: Budget) -> Claim:
    return Claim(
        budget.overhead,
        f"it runs for {budget.launch[m.DURATION_NS] / 1000:.1f} us, and any kernel takes about "
        f"{LAUNCH_US:g} us to start, reach memory once and end",
        (m.DURATION_NS, m.COMPUTE, m.MEMORY),
        line_weight=None,
    )


def small_grid(budget: Budget) -> Claim | None:
    launch = budget.launch
    blocks, sms, waves = launch[m.BLOCKS], launch[m.SMS], launch[m.WAVES]
    if waves >= 1:
        return None
    share = budget.idle - budget.waiting
    # Here the grid, and not the occupancy, is the stronger limit on an SM's warps.
    if waves < launch[m.MAX_OCCUPANCY] / 100:
        try:
            share += budget.waiting * _hidden_by_more_warps(budget)
        except m.Missing:
            if blocks >= sms:  # Otherwise the SMs with no block are evidence enough.
                raise
    grid = (
        f"{blocks:,.0f} {'block' if blocks == 1 else 'blocks'} of {launch[m.THREADS]:.0f} threads"
    )
    unused = f", and can use only {blocks:.0f} of the {sms:.0f} SMs" if blocks < sms else ""
    return Claim(
        budget.claim(waiting=share),
        f"its grid of {grid} takes {waves:.0%} of the GPU's room for such blocks{unused}",
        (m.BLOCKS, m.THREADS, m.SMS, m.WAVES, m.OCCUPANCY),
        line_weight=None,
    )


def load_imbalance(budget: Budget) -> Claim:
    launch = budget.launch
    in_use = ratio(launch[m.BLOCKS], launch[m.SMS])
    mean = ratio(launch[m.SM_CYCLES], in_use * launch[m.BUSIEST_SM_CYCLES], if_none=1.0)
    return Claim(
        budget.claim(waiting=in_use * (1 - budget.overhead) * (1 - mean)),
        f"the average SM has work for {mean:.0%} of the time that the busiest has, as blocks "
        f"differ in length or the last of {launch[m.WAVES]:.2f} waves is part empty",
        (m.SM_CYCLES, m.BUSIEST_SM_CYCLES, m.WAVES),
    )


def barrier_stalls(budget: Budget) -> Claim | None:
    stalled = budget.stalled("barrier")
    if _is_tiled_product(budget):
        return None
    # Where barriers come so thick that their own pipe is as busy as any unit, the short steps
    # between them are overhead too, as in a tree of sums that most warps only pass through.
    busiest = max(budget.units.values(), default=0)
    steps = stalled * ratio(budget.launch[m.ADDRESS_PIPE] / 100, busiest)
    return Claim(
        budget.claim(dict.fromkeys(("l1", "issue", "pipe"), steps), budget.waiting * stalled),
        f"{stalled:.0%} of its warps' stalls are at a barrier, waiting for the rest of the block",
        (m.STALLS["barrier"], m.CYCLES_PER_ISSUE, m.ISSUE),
        line_weight=counted("barrier_samples"),
    )


def low_occupancy(budget: Budget) -> Claim | None:
    launch = budget.launch
    achieved, most = launch[m.OCCUPANCY], launch[m.MAX_OCCUPANCY]
    if launch[m.WAVES] < most / 100:
        return None
    if most < 100 * _ENOUGH_OCCUPANCY or launch[m.THREADS] < 64:
        kind = min(m.BLOCKS_PER_SM, key=lambda name: launch[m.BLOCKS_PER_SM[name]])
        limit = {
            "registers": f"{launch[m.REGISTERS]:.0f} registers a thread",
            "shared_memory": f"{launch.shared_bytes / 1024:.0f} KiB of shared memory a block",
            "block_size": f"blocks of only {launch[m.THREADS]:.0f} threads",
        }[kind]
        why = f"{limit} allow {most:.0f}%"
    else:
        kind, why = "block_size", f"{most:.0f}% would fit, but its warps end too soon or unevenly"
    return Claim(
        budget.claim(waiting=budget.waiting * _hidden_by_more_warps(budget)),
        f"the SMs hold {achieved:.0f}% of the warps that they could, too few to hide waits; {why}",
        (m.OCCUPANCY, m.MAX_OCCUPANCY, *m.BLOCKS_PER_SM.values()),
        kind,
        line_weight=None,
    )


def memory_latency(budget: Budget) -> Claim:
    stalled = budget.stalled(*m.MEMORY_STALLS)
    evidence = f"{stalled:.0%} of its warps' stalls are for global memory"
    if budget.launch.shares_host_memory:
        evidence += "; this GPU does not count that memory's load, so bandwidth may be the limit"
    else:
        evidence += (
            f", though DRAM is only {budget.launch[m.DRAM]:.0f}% busy: its loads are too small, "
            "or wait for one another"
        )
    return Claim(
        budget.waiting * stalled,
        evidence,
        (m.STALLS["long_scoreboard"], m.CYCLES_PER_ISSUE, m.DRAM, m.OCCUPANCY),
        line_weight=counted("memory_samples"),
    )


def instruction_latency(budget: Budget) -> Claim:
    launch = budget.launch
    stalled = budget.stalled(*m.MATH_STALLS, *m.SHARED_STALLS)
    if (busy := launch[m.ADDRESS_PIPE] / 100) > _REPLAYING:
        evidence = (
            f"the pipe that replays an instruction for each different address is {busy:.0%} busy, "
            "as when a warp's threads index constant memory or a parameter differently"
        )
        return Claim(budget.waiting * stalled, evidence, (m.ADDRESS_PIPE, m.ISSUE), "replays")
    evidence = (
        f"{stalled:.0%} of its warps' stalls are for an earlier instruction, a branch or shared "
        f"memory, and a scheduler issues in only {launch[m.ISSUE]:.0f}% of the cycles"
    )
    metrics = (m.STALLS["wait"], m.STALLS["short_scoreboard"], m.STALLS["mio_throttle"], m.ISSUE)
    if launch.get(m.TENSOR) is None or not _is_tiled_product(budget):
        return Claim(budget.waiting * stalled, evidence, metrics)
    evidence += (
        f"; the tensor cores are {launch.tensor_pct():.0f}% busy, "
        f"at {launch[m.REGISTERS]:.0f} registers a thread"
    )
    return Claim(budget.waiting * stalled, evidence, (*metrics, m.TENSOR, m.REGISTERS), "tensor")


def latency_bound(budget: Budget) -> Claim | None:
    """Say that the warps wait, where the report does not say what for."""
    busiest = max(budget.units.values(), default=0.0)
    if budget.knows_stalls or busiest >= CLEAR_LOAD:
        return None
    return Claim(
        budget.idle,
        f"no unit is over {busiest:.0%} busy, so its warps wait; the report does not say what for",
        (m.COMPUTE, m.MEMORY, m.OCCUPANCY),
        line_weight=None,
    )


def _hidden_by_more_warps(budget: Budget) -> float:
    """Return the part of the waiting that more warps would hide.

    By Little's law, waiting shrinks in proportion as more warps wait at once.
    """
    occupancy = budget.launch[m.OCCUPANCY] / 100
    return 0.0 if occupancy >= _ENOUGH_OCCUPANCY or _is_tiled_product(budget) else 1 - occupancy


def _is_tiled_product(budget: Budget) -> bool:
    launch = budget.launch
    in_use = ratio(launch[m.SM_CYCLES], launch[m.CYCLES])
    least_pct = 100 * TENSOR_KERNEL * in_use
    if launch.get(m.TENSOR) is None and launch[m.COMPUTE] <= least_pct:
        return launch.is_library_product  # The tensor cores are no busier than the SM as a whole.
    return launch.is_library_product or launch.tensor_pct() > least_pct
