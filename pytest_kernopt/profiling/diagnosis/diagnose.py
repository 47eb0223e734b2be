"""Diagnoses launches: applies the rules, ranks what they find, and adds the advice."""

import collections
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_kernopt.backends.nvcc.build import COPY_NAME
from pytest_kernopt.core.records import (
    CallLimit,
    Finding,
    HotLine,
    KernelProfile,
    NcuRule,
    Roofline,
)
from pytest_kernopt.core.text import one_line
from pytest_kernopt.profiling.advice.changes import AT_LIMIT, changes_for
from pytest_kernopt.profiling.advice.code import Code
from pytest_kernopt.profiling.diagnosis import limit_rules, math_rules, memory_rules, waiting_rules
from pytest_kernopt.profiling.diagnosis.budget import Budget, Claim
from pytest_kernopt.profiling.diagnosis.call import unfused
from pytest_kernopt.profiling.diagnosis.origin import Source, language_of_launch, with_own_lines
from pytest_kernopt.profiling.diagnosis.roofline import roofline_of
from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.metrics import Launch, Missing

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
    memory_rules.redundant_traffic,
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
IDS = tuple(rule.__name__ for rule in (*CAUSES, *LIMITS, *LATENCIES, unfused))
_LIMIT_IDS = {rule.__name__ for rule in LIMITS}

# A unit is not called at its limit while the report cannot show whether these keep it busy.
WASTED_BY = {
    "dram_bound": ("uncoalesced_access", "local_memory", "redundant_traffic"),
    "compute_bound": ("divergence", "fp64_math", "tensor_cores_idle"),
}
_WORTH_TELLING, _MAJOR = 0.15, 0.25
_WHOLE_CALL = 0.9
_HOT_LINES, _HOT_SHARE = 3, 0.1
_MAX_TEXT, _MAX_RULE_TEXT = 300, 2000
_NAN = re.compile(r"\bnan\b")
FEW_ABSTAINED = 3


def diagnose_all(
    launches: Sequence[Launch],
    backend: str | None = None,
    ranges: Mapping[str, Source] | None = None,
) -> list[KernelProfile]:
    """Return a profile for each launch, in order. `ranges` tells what ran in each NVTX range."""
    known = ranges or {}
    calls: dict[str | None, list[int]] = collections.defaultdict(list)
    for index, launch in enumerate(launches):
        names = (name for name in re.findall(r"\w+", launch.ranges) if name in known)
        calls[next(names, None)].append(index)
    profiles: dict[int, KernelProfile] = {}
    for name, indices in calls.items():
        source = Source(backend=backend) if name is None else known[name]
        own = [launches[index] for index in indices]
        profiles.update(zip(indices, _diagnose_call(own, source), strict=True))
    return [profiles[index] for index in range(len(launches))]


class _Whole(NamedTuple):
    """What a launch's diagnosis needs to know of its whole call."""

    total_ns: float
    limit: CallLimit | None
    # This is given only to the kernel that takes most of the call's time.
    unfused: Claim | None
    traits: frozenset[str]


def _diagnose_call(launches: Sequence[Launch], source: Source) -> Iterator[KernelProfile]:
    totals_ns: dict[str, float] = collections.defaultdict(float)
    for launch in launches:
        totals_ns[launch.name] += launch.get(m.DURATION_NS) or 0
    leading = max(totals_ns, key=totals_ns.__getitem__)
    limit = between = None
    if source.call is not None:
        limit, between = source.call.limit(launches), unfused(source.call, launches)
    products = sum(launch.is_library_product for launch in launches)
    has_softmax = any("softmax" in launch.name.lower() for launch in launches)
    traits = frozenset(["attention"] if products > 1 and has_softmax else [])
    for launch in launches:
        is_told = launch.name == leading and between and between.share >= _WORTH_TELLING
        claim = between if is_told else None
        yield _diagnose(launch, source, _Whole(sum(totals_ns.values()), limit, claim, traits))


def _diagnose(launch: Launch, source: Source, whole: _Whole) -> KernelProfile:
    language, call = language_of_launch(launch, source), source.call
    launch = with_own_lines(launch, language, source.source_map) if source.source_map else launch
    duration_ns = launch.get(m.DURATION_NS)
    share = duration_ns / whole.total_ns if duration_ns is not None and whole.total_ns > 0 else None
    is_whole_call = (share or 0) >= _WHOLE_CALL
    claims, abstained = _claims(Budget(launch, call.needed_bytes if call else None, is_whole_call))
    if whole.limit is not None:
        claims = _against_the_call(claims, abstained, whole, share or 1)
    code = Code(launch, call.triton_code(launch) if call else None, whole.traits)
    first = next(iter(claims), UNKNOWN)
    return KernelProfile(
        name=one_line(launch.name, _MAX_TEXT),
        duration_us=None if duration_ns is None else duration_ns / 1000,
        time_share=share,
        bottleneck=first,
        at_limit=bool(claims) and claims[first].kind == AT_LIMIT,
        findings=tuple(_findings(claims, code, language, source.candidate)),
        abstained=tuple(abstained),
        roofline=_unbeaten(roofline_of(launch), whole.limit, share or 1),
        case=source.case,
        gpu=launch.gpu and one_line(launch.gpu, _MAX_TEXT),
        backend=language,
        is_library=launch.is_library,
        compute_pct=launch.get(m.COMPUTE),
        memory_pct=launch.get(m.MEMORY),
        dram_pct=launch.get(m.DRAM),
        occupancy_pct=launch.get(m.OCCUPANCY),
        l2_hit_pct=launch.get(m.L2_HITS),
        registers=launch.get(m.REGISTERS),
        ncu_rules=_ncu_rules(launch) if len(abstained) > FEW_ABSTAINED or not claims else (),
        call=whole.limit,
        lacks_lines=bool(launch.opcodes) and not launch.lines,
        has_nan_metrics=launch.has_nan_metrics,
    )


def _claims(budget: Budget) -> tuple[dict[str, Claim], list[str]]:
    """Apply the rules. Return their claims, the weightiest first, and the rules that abstained."""
    abstained = []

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

    def weight(id: str) -> float:
        # Tuning the loads of a pass that is not needed would only crowd the caches more.
        if claims[id].kind == "passes":
            return max(_MAJOR, claims[id].share)
        # Work that has to be done comes after a major cause, however long it takes.
        return claims[id].share if id in causes | latencies else _MAJOR

    ids = sorted(claims, key=weight, reverse=True)
    for id in limits.keys() & claims.keys():
        if claims[id].kind == AT_LIMIT and _may_be_waste(id, abstained):
            claims[id] = claims[id]._replace(kind="saturated")
    return {id: claims[id] for id in ids}, abstained


def _may_be_waste(limit: str, abstained: Sequence[str]) -> bool:
    return any(cause in abstained for cause in WASTED_BY[limit])


def _against_the_call(
    claims: dict[str, Claim], abstained: Sequence[str], whole: _Whole, share: float
) -> dict[str, Claim]:
    """Let the whole call decide whether a busy unit is the limit, and add its own finding."""
    assert whole.limit is not None
    weights = {}
    for place, (id, claim) in enumerate(claims.items()):
        if (
            id in WASTED_BY
            and whole.limit.is_near
            and not place
            and not _may_be_waste(id, abstained)
        ):
            return {id: claim._replace(kind=AT_LIMIT)}
        if claim.kind == AT_LIMIT:
            claims[id] = claim._replace(kind="tensor" if m.TENSOR in claim.metrics else "any")
        weights[id] = 0 if id in _LIMIT_IDS else claim.share * share
    if (between := whole.unfused) is None:
        return claims
    ahead = itertools.takewhile(lambda id: weights[id] > between.share, claims)
    return {**{id: claims[id] for id in ahead}, unfused.__name__: between, **claims}


def _unbeaten(roofline: Roofline, limit: CallLimit | None, share: float) -> Roofline:
    """Take away a kernel's bound if the reference or an earlier iteration has done better."""
    if limit is None or limit.beaten_at_us is None or not roofline.max_speedup:
        return roofline
    least_us = limit.time_us * (1 - share + share / roofline.max_speedup)
    return roofline.replace(max_speedup=None) if limit.beaten_at_us < least_us else roofline


def _findings(
    claims: Mapping[str, Claim], code: Code, language: str, candidate: str | None
) -> Iterator[Finding]:
    launch = code.launch
    for id, claim in claims.items():
        yield Finding(
            id=id,
            time_share=round(claim.share, 3),
            evidence=claim.evidence,
            metrics=launch.named(*claim.metrics),
            lines=_hot_lines(launch, claim, candidate),
            changes=changes_for(id, claim.kind, language, code) if id in IDS else (),
        )


def _ncu_rules(launch: Launch) -> tuple[NcuRule, ...]:
    """Return the first result of each of ncu's rules, those with the largest estimates first."""
    first: dict[str, NcuRule] = {}
    for rule in sorted(launch.rules, key=lambda rule: -(rule.speedup_pct or 0)):
        name, text = one_line(rule.name, _MAX_TEXT), one_line(rule.text, _MAX_RULE_TEXT)
        if not _NAN.search(text):  # ncu applies its rules even to counters that it failed to read.
            first.setdefault(name, NcuRule(name, text, rule.speedup_pct))
    return tuple(first.values())


def _hot_lines(launch: Launch, claim: Claim, candidate: str | None) -> tuple[HotLine, ...]:
    if (weigh := claim.line_weight) is None:
        return ()
    lines = claim.lines or launch.lines
    weighed = [(weight, line) for line in lines if (weight := weigh(line.counts)) > 0]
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
