"""Diagnoses launches: applies the rules, ranks what they find, and adds the roofline."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_kernopt.backends.nvcc.build import COPY_NAME
from pytest_kernopt.core.records import Finding, HotLine, KernelProfile, NcuRule, Roofline
from pytest_kernopt.core.text import one_line
from pytest_kernopt.profiling.advice.entries import changes_for
from pytest_kernopt.profiling.diagnosis import limit_rules, math_rules, memory_rules, waiting_rules
from pytest_kernopt.profiling.diagnosis.budget import LAUNCH_US, Budget, Claim, LineWeight
from pytest_kernopt.profiling.diagnosis.limit_rules import AT_LIMIT
from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.metrics import Launch, Missing, SourceLine
from pytest_kernopt.profiling.source_map import SourceMap

Rule = Callable[[Budget], Claim | None]

UNKNOWN = "unknown"
# A rule's name is its finding's id. Each may claim only the waiting that those before it left,
# so a cause stands before what could be its symptom.
CAUSES: tuple[Rule, ...] = (
    waiting_rules.launch_bound,
    memory_rules.atomic_contention,
    waiting_rules.load_imbalance,
    memory_rules.local_memory,
    memory_rules.uncoalesced_access,
    memory_rules.bank_conflicts,
    math_rules.fp64_math,
    math_rules.divergence,
    waiting_rules.barrier_stalls,
    waiting_rules.small_grid,
    math_rules.tensor_cores_idle,
    waiting_rules.low_occupancy,
)
LIMITS: tuple[Rule, ...] = (
    limit_rules.dram_bound,
    limit_rules.compute_bound,
    limit_rules.cache_bound,
)
# These are what is left when no cause explains the waiting, and no unit sets the pace.
LATENCIES: tuple[Rule, ...] = (waiting_rules.memory_latency, waiting_rules.instruction_latency)
# This stands in for those, and has no advice of its own.
STAND_IN: Rule = waiting_rules.latency_bound
IDS = tuple(rule.__name__ for rule in (*CAUSES, *LIMITS, *LATENCIES))

# A unit is not called at its limit while the report cannot show whether these keep it busy.
WASTED_BY = {
    "dram_bound": ("uncoalesced_access", "local_memory"),
    "compute_bound": ("divergence", "fp64_math", "tensor_cores_idle"),
}
_WORTH_TELLING, _MAJOR = 0.15, 0.25
_HOT_LINES, _HOT_SHARE = 3, 0.1
_MAX_TEXT, _MAX_RULE_TEXT = 300, 2000
FEW_ABSTAINED = 3

# Each type has a name, and the number of values that one of its instructions takes.
_TYPES = {"f": ("fp32", 1), "d": ("fp64", 1), "h": ("fp16", 2)}
_TENSOR_RATE = re.compile(rf"({m.TENSOR_PATH})\.per_second")


class Source(NamedTuple):
    """The facts about a launch that come from outside its report."""

    case: str | None = None
    backend: str | None = None
    # nvcc compiles a copy of the candidate, under another name.
    candidate: str | None = None
    source_map: SourceMap | None = None


def diagnose_all(
    launches: Sequence[Launch],
    backend: str | None = None,
    ranges: Mapping[str, Source] | None = None,
) -> list[KernelProfile]:
    """Return a profile for each launch, in order. `ranges` tells what ran in each NVTX range."""
    known = ranges or {}
    sources = []
    for launch in launches:
        names = [name for name in re.findall(r"\w+", launch.ranges) if name in known]
        sources.append(known[names[0]] if names else Source(backend=backend))
    totals: dict[str | None, float] = collections.defaultdict(float)
    for launch, source in zip(launches, sources, strict=True):
        totals[source.case] += launch.get(m.DURATION_NS) or 0
    return [
        _diagnose(launch, source, totals[source.case])
        for launch, source in zip(launches, sources, strict=True)
    ]


def _diagnose(launch: Launch, source: Source, total_ns: float) -> KernelProfile:
    launch = with_own_lines(launch, source.source_map) if source.source_map else launch
    backend = source.backend or _guess_backend(launch)
    budget, abstained = Budget(launch), []

    def apply(rules: Sequence[Rule]) -> dict[str, Claim]:
        claims = {}
        for rule in rules:
            try:
                if (claim := rule(budget)) and claim.share >= _WORTH_TELLING:
                    claims[rule.__name__] = claim
            except Missing:
                abstained.append(rule.__name__)
        return claims

    causes, limits, latencies = apply(CAUSES), apply(LIMITS), apply(LATENCIES)
    claims = dict(causes)
    if not limits:
        claims |= latencies
        with contextlib.suppress(Missing):
            if (waits := STAND_IN(budget)) and waits.share >= _MAJOR:
                claims[STAND_IN.__name__] = waits
    elif budget.wasted < _MAJOR:  # A unit that is busy with waste is only a symptom.
        claims |= limits
    # Work that has to be done comes after a major cause, however long it takes. So does a stand-in.
    ids = sorted(claims, key=lambda id: -(claims[id].share if id in causes | latencies else _MAJOR))
    for id in limits.keys() & claims.keys():
        if claims[id].kind == AT_LIMIT and any(cause in abstained for cause in WASTED_BY[id]):
            claims[id] = claims[id]._replace(kind="saturated")
    duration_ns = launch.get(m.DURATION_NS)
    return KernelProfile(
        name=one_line(launch.name, _MAX_TEXT),
        duration_us=None if duration_ns is None else duration_ns / 1000,
        time_share=duration_ns / total_ns if duration_ns is not None and total_ns > 0 else None,
        bottleneck=ids[0] if ids else UNKNOWN,
        at_limit=bool(ids) and claims[ids[0]].kind == AT_LIMIT,
        findings=tuple(_finding(id, claims[id], launch, backend, source.candidate) for id in ids),
        abstained=tuple(abstained),
        roofline=_roofline(launch),
        case=source.case,
        gpu=launch.gpu and one_line(launch.gpu, _MAX_TEXT),
        backend=backend,
        is_library=launch.is_library,
        compute_pct=launch.get(m.COMPUTE),
        memory_pct=launch.get(m.MEMORY),
        dram_pct=launch.get(m.DRAM),
        occupancy_pct=launch.get(m.OCCUPANCY),
        l2_hit_pct=launch.get(m.L2_HITS),
        registers=launch.get(m.REGISTERS),
        ncu_rules=_ncu_rules(launch) if len(abstained) > FEW_ABSTAINED or not ids else (),
    )


def _finding(id: str, claim: Claim, launch: Launch, backend: str, candidate: str | None) -> Finding:
    return Finding(
        id=id,
        time_share=round(claim.share, 3),
        evidence=claim.evidence,
        metrics=launch.named(*claim.metrics),
        lines=_hot_lines(launch, claim.line_weight, candidate) if claim.line_weight else (),
        changes=changes_for(id, claim.kind, backend) if id in IDS else (),
    )


def _ncu_rules(launch: Launch) -> tuple[NcuRule, ...]:
    """Return the first result of each of ncu's rules, those with the largest estimates first."""
    first: dict[str, NcuRule] = {}
    for rule in sorted(launch.rules, key=lambda rule: -(rule.speedup_pct or 0)):
        name, text = one_line(rule.name, _MAX_TEXT), one_line(rule.text, _MAX_RULE_TEXT)
        first.setdefault(name, NcuRule(name, text, rule.speedup_pct))
    return tuple(first.values())


def _hot_lines(launch: Launch, weigh: LineWeight, candidate: str | None) -> tuple[HotLine, ...]:
    weighed = [(weight, line) for line in launch.lines if (weight := weigh(line.counts)) > 0]
    total = sum(weight for weight, _ in weighed)

    def path(text: str) -> str:
        _, is_copy, rest = text.partition(COPY_NAME)
        return one_line(candidate + rest if candidate and is_copy else text, _MAX_TEXT)

    return tuple(
        HotLine(
            file=path(line.file),
            line=line.line,
            share=round(weight / total, 3),
            text=line.text and one_line(line.text, _MAX_TEXT),
            near=line.near and path(line.near),
        )
        for weight, line in sorted(weighed, key=lambda pair: -pair[0])[:_HOT_LINES]
        if weight >= _HOT_SHARE * total
    )


def _guess_backend(launch: Launch) -> str:
    """Return what the kernel was written in, as far as its report shows."""
    files = " ".join({line.file for line in launch.lines})
    if re.search(r"\.py\b", files):
        return "triton"
    if re.search(r"\b(cutlass|cute)(::|/)", f"{launch.signature} {files}"):
        return "cutlass"
    # An export has no source. Triton's kernels have C names, so no list of parameters.
    is_from_python = re.match("python|pytest", launch.process) and "(" not in launch.signature
    return "triton" if is_from_python and not launch.is_library else "cuda"


def with_own_lines(launch: Launch, source_map: SourceMap) -> Launch:
    """Return the launch with its source lines moved to the candidate's own files."""
    own = source_map.own_files(launch.name, [(line.file, line.line) for line in launch.lines])

    def moved(line: SourceLine) -> SourceLine:
        if line.file in own:
            file = own[line.file]
            return line.replace(file=str(file), text=source_map.text_at(file, line.line))
        file_near, _, number = (line.near or "").rpartition(":")
        return line.replace(near=f"{own[file_near]}:{number}") if file_near in own else line

    return launch.replace(lines=tuple(map(moved, launch.lines)))


class _Rate(NamedTuple):
    name: str
    achieved: float
    peak: float


def _roofline(launch: Launch) -> Roofline:
    """Return the launch's bandwidth and arithmetic, with the peaks that its report gives."""
    # The clock and the bus that a GPU reports do not give the peak of the host's memory.
    peak = None if launch.shares_host_memory else _peak_bytes_per_s(launch)
    bytes_per_s = launch.get(m.DRAM_BYTES_PER_S)
    rates = [*_plain_rates(launch), *_tensor_rates(launch)]
    rate = max(rates, key=lambda rate: rate.achieved / rate.peak, default=None)
    tensor = max(launch.get(m.TENSOR_PRODUCTS) or 0, launch.get(m.TCGEN05) or 0) / 100
    is_on_tensor_cores = rate and tensor > 2 * rate.achieved / rate.peak + 0.05
    if is_on_tensor_cores or "fp32" not in {rate.name for rate in rates}:
        rate = None  # This report does not count the arithmetic that matters.
    max_speedup, pipe = None, launch.busiest_pipe
    if bytes_per_s is not None and peak and pipe and (duration_ns := launch.get(m.DURATION_NS)):
        shares = (bytes_per_s / peak, tensor, pipe.busy, 1000 * LAUNCH_US / duration_ns)
        max_speedup = 1 / min(1.0, max(*shares, rate.achieved / rate.peak if rate else 0))
    return Roofline(
        bytes_per_s=bytes_per_s,
        peak_bytes_per_s=peak,
        flops_per_s=rate.achieved if rate else None,
        peak_flops_per_s=rate.peak if rate else None,
        arithmetic=rate.name if rate else None,
        max_speedup=max_speedup,
    )


def _peak_bytes_per_s(launch: Launch) -> float | None:
    with contextlib.suppress(Missing):
        return launch[m.DRAM_BYTES_PER_CYCLE] * launch[m.DRAM_HZ] or None
    with contextlib.suppress(Missing):  # Two transfers a cycle.
        return 2 * 1000 * launch[m.DRAM_KHZ] * launch[m.DRAM_BUS_BITS] / 8 or None
    return None


def _plain_rates(launch: Launch) -> Iterator[_Rate]:
    for kind, (name, width) in _TYPES.items():
        with contextlib.suppress(Missing):
            add, mul, fma = (launch.per_cycle(kind + op) for op in ("add", "mul", "fma"))
            hertz = width * launch[m.SM_HZ]
            peak = 2 * launch[m.PEAK_FMAS[kind]] * hertz
            # Compilers load constants with half-precision FMAs, which are no arithmetic.
            if peak > 0 and (kind != "h" or 2 * fma * hertz > 0.02 * peak):
                yield _Rate(name, (add + mul + 2 * fma) * hertz, peak)


def _tensor_rates(launch: Launch) -> Iterator[_Rate]:
    """Yield the rate of each path through the tensor cores.

    Some paths' peaks assume sparse operands. The busiest path is the one that was used.
    """
    for name, achieved in launch.values.items():
        if path := _TENSOR_RATE.fullmatch(name):
            percent = launch.values.get(f"{path[1]}.pct_of_peak_sustained_elapsed")
            if achieved > 0 and percent and percent > 0:
                yield _Rate(f"{path[2]} tensor cores", achieved, 100 * achieved / percent)
