"""What is known of how a kernel uses the GPU. A figure that is not known is None, never zero."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class HotLine:
    file: str
    line: int
    # Of what the finding counts, over the whole kernel.
    share: float
    text: str | None
    # For a library's line, the user's FILE:LINE at or after which it was inlined.
    near: str | None


@dataclass(frozen=True)
class Change:
    """Something to try. `entry` names its page in the knowledge base."""

    tag: str
    text: str
    entry: str


@dataclass(frozen=True)
class Finding:
    id: str
    # The part of the kernel's duration that it accounts for.
    time_share: float
    evidence: str
    metrics: dict[str, float]
    lines: tuple[HotLine, ...]
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Roofline:
    bytes_per_s: float | None
    peak_bytes_per_s: float | None
    flops_per_s: float | None
    peak_flops_per_s: float | None
    # The unit whose peak that is, such as "fp32".
    arithmetic: str | None
    # With the same bytes and arithmetic.
    max_speedup: float | None


@dataclass(frozen=True)
class KernelProfile:
    """One launch in an ncu report, diagnosed."""

    name: str
    duration_us: float | None
    # Of all the launches of its case.
    time_share: float | None
    # The first finding's id, or "unknown".
    bottleneck: str
    at_limit: bool
    findings: tuple[Finding, ...]
    # The ids of the rules for which the report lacks a metric.
    abstained: tuple[str, ...]
    roofline: Roofline
    case: str | None
    gpu: str | None
    backend: str
    is_library: bool
    compute_pct: float | None
    memory_pct: float | None
    dram_pct: float | None
    occupancy_pct: float | None
    l2_hit_pct: float | None
    registers: float | None


@dataclass(frozen=True)
class TracedLaunch:
    """What can be told of a launch with no counters."""

    name: str
    duration_us: float
    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    # Spills and stack, per thread.
    local_bytes: int | None
    max_occupancy_pct: float
    occupancy_limit: str


@dataclass(frozen=True)
class Footprint:
    """One call's launches, and the bytes that it moves if it reads and writes everything once."""

    launches: tuple[TracedLaunch, ...]
    bytes: int
    peak_bytes_per_s: float
