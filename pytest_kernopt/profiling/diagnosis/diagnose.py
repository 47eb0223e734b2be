"""Applying the rules, and ranking what they find."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pytest_kernopt.backends.nvcc.build import COPY_NAME
from pytest_kernopt.core.profiles import Finding, HotLine, KernelProfile
from pytest_kernopt.core.text import one_line
from pytest_kernopt.profiling.advice.advice import changes_for
from pytest_kernopt.profiling.diagnosis import (
    limit_rules,
    math_rules,
    memory_rules,
    origin,
    waiting_rules,
)
from pytest_kernopt.profiling.diagnosis.budget import Budget, Claim, LineWeight
from pytest_kernopt.profiling.diagnosis.limit_rules import AT_LIMIT
from pytest_kernopt.profiling.diagnosis.roofline import roofline
from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.launch import Launch, Missing
from pytest_kernopt.profiling.source_map import Twins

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
# What is left when no cause explains the waiting, and no unit sets the pace.
LATENCIES: tuple[Rule, ...] = (waiting_rules.memory_latency, waiting_rules.instruction_latency)
IDS = tuple(rule.__name__ for rule in (*CAUSES, *LIMITS, *LATENCIES))

# Nobody is told to stop while the report cannot show whether these keep the unit busy.
WASTED_BY = {
    "dram_bound": ("uncoalesced_access", "local_memory"),
    "compute_bound": ("divergence", "fp64_math", "tensor_cores_idle"),
}
_WORTH_TELLING, _MAJOR = 0.15, 0.25
_HOT_LINES, _HOT_SHARE = 3, 0.1
_MAX_TEXT = 300


class Source(NamedTuple):
    """What is known of a launch from outside its report."""

    case: str | None = None
    backend: str | None = None
    # nvcc compiles a copy of the candidate, under another name.
    candidate: str | None = None
    twins: Twins | None = None


def diagnose_all(
    launches: Sequence[Launch],
    backend: str | None = None,
    ranges: Mapping[str, Source] | None = None,
) -> list[KernelProfile]:
    """In launch order. `ranges` tells what ran in each NVTX range."""
    known, otherwise = ranges or {}, Source(backend=backend)
    sources = [
        next((known[name] for name in re.findall(r"\w+", each.ranges) if name in known), otherwise)
        for each in launches
    ]
    totals: dict[str | None, float] = collections.defaultdict(float)
    for launch, source in zip(launches, sources, strict=True):
        totals[source.case] += launch.get(m.DURATION_NS) or 0
    return [
        _diagnose(launch, source, totals[source.case])
        for launch, source in zip(launches, sources, strict=True)
    ]


def _diagnose(launch: Launch, source: Source, total_ns: float) -> KernelProfile:
    launch = origin.with_own_lines(launch, source.twins) if source.twins else launch
    backend = source.backend or origin.backend_of(launch)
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
    # A unit that is busy with waste is a symptom.
    claims = causes | ((limits if budget.wasted < _MAJOR else {}) if limits else latencies)
    # Work that has to be done comes after a major cause, however long it takes.
    ids = sorted(claims, key=lambda id: -(_MAJOR if id in limits else claims[id].share))
    for id in limits.keys() & claims.keys():
        if claims[id].kind == AT_LIMIT and not {*abstained}.isdisjoint(WASTED_BY[id]):
            claims[id] = claims[id]._replace(kind="saturated")
    at_limit = bool(ids) and claims[ids[0]].kind == AT_LIMIT
    duration_ns = launch.get(m.DURATION_NS)
    return KernelProfile(
        name=one_line(launch.name, _MAX_TEXT),
        duration_us=None if duration_ns is None else duration_ns / 1000,
        time_share=duration_ns / total_ns if duration_ns is not None and total_ns > 0 else None,
        bottleneck=ids[0] if ids else UNKNOWN,
        at_limit=at_limit,
        findings=tuple(_finding(id, claims[id], launch, backend, source.candidate) for id in ids),
        abstained=tuple(abstained),
        roofline=roofline(launch),
        case=source.case,
        gpu=launch.gpu and one_line(launch.gpu, _MAX_TEXT),
        backend=backend,
        is_library=origin.is_library(launch),
        compute_pct=launch.get(m.COMPUTE),
        memory_pct=launch.get(m.MEMORY),
        dram_pct=launch.get(m.DRAM),
        occupancy_pct=launch.get(m.OCCUPANCY),
        l2_hit_pct=launch.get(m.L2_HITS),
        registers=launch.get(m.REGISTERS),
    )


def _finding(id: str, claim: Claim, launch: Launch, backend: str, candidate: str | None) -> Finding:
    return Finding(
        id=id,
        time_share=round(claim.share, 3),
        evidence=claim.evidence,
        metrics=launch.named(*claim.metrics),
        lines=_hot_lines(launch, claim.line_weight, candidate) if claim.line_weight else (),
        changes=changes_for(id, claim.kind, backend),
    )


def _hot_lines(launch: Launch, weight: LineWeight, candidate: str | None) -> tuple[HotLine, ...]:
    weighed = [(each, line) for line in launch.lines if (each := weight(line.counts)) > 0]
    total = sum(each for each, _ in weighed)

    def path(text: str) -> str:
        _, is_copy, rest = text.partition(COPY_NAME)
        return one_line(candidate + rest if candidate and is_copy else text, _MAX_TEXT)

    return tuple(
        HotLine(
            file=path(line.file),
            line=line.line,
            share=round(each / total, 3),
            text=line.text and one_line(line.text, _MAX_TEXT),
            near=line.near and path(line.near),
        )
        for each, line in sorted(weighed, key=lambda pair: -pair[0])[:_HOT_LINES]
        if each >= _HOT_SHARE * total
    )
