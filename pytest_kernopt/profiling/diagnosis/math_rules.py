"""The rules for causes that waste the SMs' arithmetic."""

from collections.abc import Mapping

from pytest_kernopt.profiling.diagnosis.budget import ATTAINABLE, Budget, Claim, counted, ratio
from pytest_kernopt.profiling.ncu import metrics as m

_WARP = 32
# Compilers mask off up to about this many lanes in code that does not diverge.
_USUALLY_MASKED = 10
# A double operation may need a conversion each way, and each takes four times as long.
_CONVERSION_TIME = 8
# Tensor cores speed a product up several times; they do not make it free.
_TENSOR_SAVING = 0.8
_IDLE_PCT = 5


def divergence(budget: Budget) -> Claim:
    launch = budget.launch
    lanes, unmasked = launch[m.LANES], launch[m.UNMASKED_LANES]
    if lanes - unmasked > _USUALLY_MASKED:
        lanes = unmasked
    idle = 1 - ratio(lanes, _WARP)
    is_partial = launch[m.THREADS] < _WARP
    why = f"a block has {launch[m.THREADS]:.0f}" if is_partial else "the others took another path"
    waits = budget.waiting * budget.stalled(*m.MATH_STALLS) * idle
    return Claim(
        budget.claim({"issue": idle, "pipe": idle}, waits),
        f"an instruction runs on {lanes:.1f} of a warp's 32 threads on average, as {why}",
        (m.LANES, m.UNMASKED_LANES, m.ISSUE),
        "partial_warps" if is_partial else "any",
        _idle_lanes,
    )


def fp64_math(budget: Budget) -> Claim | None:
    launch = budget.launch
    if launch.is_library_product:
        return None
    doubles = launch[m.FP64] / 100
    conversions = min(launch[m.SPECIAL] / 100, _CONVERSION_TIME * doubles)
    part = ratio(max(doubles, conversions), max(launch[m.ISSUE] / 100, budget.units["pipe"]))
    waits = budget.waiting * budget.stalled(*m.MATH_STALLS) * part
    evidence = f"double-precision arithmetic keeps the FP64 pipe {doubles:.0%} busy"
    if conversions > doubles:
        evidence += f", and converting to and from it another pipe up to {conversions:.0%}"
    return Claim(
        budget.claim({"issue": part, "pipe": part}, waits),
        evidence,
        (m.FP64, m.SPECIAL),
        line_weight=counted("fp64"),
    )


def tensor_cores_idle(budget: Budget) -> Claim | None:
    launch = budget.launch
    # A library's kernel leaves them idle only where its caller asked for that precision.
    if launch.tensor_pct(m.TENSOR_PRODUCTS) > _IDLE_PCT or launch.is_library:
        return None
    if not (fmas_per_load := _fmas_per_load_if_product(launch)):
        return None
    dram = 0 if launch.shares_host_memory else launch[m.DRAM] / 100
    on_chip = 1 - budget.overhead - dram / ATTAINABLE - budget.claimed
    share = _TENSOR_SAVING * max(0.0, on_chip)
    budget.claim(waiting=budget.waiting * budget.stalled(*m.MATH_STALLS, *m.SHARED_STALLS))
    budget.wasted = max(budget.wasted, share)
    return Claim(
        share,
        "it works like a matrix product or a convolution (operands read many times over, "
        f"{fmas_per_load:.1f} multiply-adds a load), and uses no tensor core",
        (m.TENSOR_PRODUCTS, m.OPERATIONS["ffma"], m.OPERATIONS["hfma"], m.SHARED_LOADS),
        line_weight=counted("fma"),
    )


def _fmas_per_load_if_product(launch: m.Launch) -> float | None:
    """Return the multiply-adds for each load, if the kernel works like a matrix product."""
    # Older versions do not count half precision, which matters only if there is any.
    is_counted = launch.get(m.OPERATIONS["hfma"]) is not None
    halves = launch[m.OPERATIONS["hfma"]] if is_counted or launch[m.HALVES] > _IDLE_PCT else 0
    per_cycle = launch.per_cycle("ffma") + halves
    others = launch.per_cycle("fadd") + launch.per_cycle("fmul")
    fmas = per_cycle * launch[m.CYCLES]
    loads = _WARP * (launch[m.SHARED_LOADS] + launch[m.GLOBAL_LOADS])
    fetched = launch.fetched_sectors
    is_product = (
        # It does little but multiply-adds, unlike a stencil or an n-body force.
        per_cycle > 2 * others
        # Loads feed it, unlike a polynomial. A thread's tile is at most about 16 by 16.
        and loads / 4 < fmas < 64 * loads
        # Several blocks fetch each operand from L2.
        and launch[m.L2_SECTORS] - launch[m.STORED_SECTORS] > 3 * fetched
        # Each of a sector's 8 values goes into dozens of sums.
        and fmas > 32 * 8 * fetched
    )
    return fmas / loads if is_product else None


def _idle_lanes(counts: Mapping[str, float]) -> float:
    return _WARP * counts.get("instructions", 0) - counts.get("lanes", 0)
