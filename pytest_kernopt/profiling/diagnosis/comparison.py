"""What changed between two reports.

Launches that are one kernel doing the same thing, taken together.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_kernopt.core.records import KernelProfile, Record

_MOVED = 0.1


class Group(NamedTuple):
    longest: KernelProfile
    launches: int
    duration_us: float | None
    time_share: float | None


def longest_first(kernels: Iterable[KernelProfile]) -> list[Group]:
    alike: dict[tuple[str, str], list[KernelProfile]] = {}
    for kernel in kernels:
        alike.setdefault((kernel.name, kernel.bottleneck), []).append(kernel)
    return sorted(map(group, alike.values()), key=lambda each: -(each.duration_us or 0))


def group(kernels: list[KernelProfile]) -> Group:
    return Group(
        longest=max(kernels, key=lambda kernel: kernel.duration_us or 0),
        launches=len(kernels),
        duration_us=total(kernel.duration_us for kernel in kernels),
        time_share=total(kernel.time_share for kernel in kernels),
    )


def total(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return sum(known) if known else None


@dataclass(frozen=True)
class BeforeAfter:
    """None where a report has no such figure, or no such kernel."""

    before: float | None
    after: float | None


class KernelChange(Record, frozen=True):
    name_before: str | None
    name_after: str | None
    duration_us: BeforeAfter
    bottleneck_before: str | None
    bottleneck_after: str | None
    # Each as its share of the time. A rule that abstained in either report is left out.
    findings: dict[str, BeforeAfter]
    # Those that moved by more than a tenth.
    figures: dict[str, BeforeAfter]


class ReportChange(Record, frozen=True):
    duration_us: BeforeAfter
    kernels: tuple[KernelChange, ...]
    notes: tuple[str, ...]


def compare(before: Sequence[KernelProfile], after: Sequence[KernelProfile]) -> ReportChange:
    old, new = _by_name(before), _by_name(after)
    pairs: list[tuple[Group | None, Group | None]] = [(old.get(name), new[name]) for name in new]
    gone = [each for name, each in old.items() if name not in new]
    added = [index for index, pair in enumerate(pairs) if pair[0] is None]
    if len(gone) == len(added) == 1:  # Renamed.
        pairs[added[0]] = gone.pop(), pairs[added[0]][1]
    pairs += [(each, None) for each in gone]
    durations = (total(each.duration_us for each in side) for side in (before, after))
    return ReportChange(
        BeforeAfter(*durations),
        tuple(_change(*pair) for pair in pairs),
        tuple(_notes(before, after)),
    )


def _by_name(kernels: Sequence[KernelProfile]) -> dict[str, Group]:
    launches: dict[str, list[KernelProfile]] = {}
    for kernel in kernels:
        launches.setdefault(kernel.name, []).append(kernel)
    return {name: group(each) for name, each in launches.items()}


def _change(old: Group | None, new: Group | None) -> KernelChange:
    # What a report shows in place of a cause that it cannot show is no change.
    is_blind = (
        old
        and new
        and (
            old.longest.bottleneck in new.longest.abstained
            or new.longest.bottleneck in old.longest.abstained
        )
    )
    return KernelChange(
        name_before=old.longest.name if old else None,
        name_after=new.longest.name if new else None,
        duration_us=BeforeAfter(old.duration_us if old else None, new.duration_us if new else None),
        bottleneck_before=old.longest.bottleneck if old and not is_blind else None,
        bottleneck_after=new.longest.bottleneck if new and not is_blind else None,
        findings=_findings(old.longest, new.longest) if old and new and not is_blind else {},
        figures=_moved(_figures(old), _figures(new)) if old and new else {},
    )


def _findings(old: KernelProfile, new: KernelProfile) -> dict[str, BeforeAfter]:
    before, after = ({each.id: each.time_share for each in side.findings} for side in (old, new))
    judged = (id for id in before | after if id not in old.abstained + new.abstained)
    return {id: BeforeAfter(before.get(id), after.get(id)) for id in judged}


def _figures(launches: Group) -> dict[str, float | None]:
    kernel = launches.longest
    bytes_per_s, duration_us = kernel.roofline.bytes_per_s, kernel.duration_us
    moved = None if bytes_per_s is None or duration_us is None else bytes_per_s * duration_us / 1e12
    names = ("compute_pct", "memory_pct", "dram_pct", "l2_hit_pct", "occupancy_pct", "registers")
    return {
        "launches": launches.launches,
        "dram_megabytes": moved,
        **{name: getattr(kernel, name) for name in names},
    }


def _moved(
    before: dict[str, float | None], after: dict[str, float | None]
) -> dict[str, BeforeAfter]:
    moved = {}
    for name, old in before.items():
        new, least = after[name], 3 if name.endswith("_pct") else 0.1
        if old is not None and new is not None and abs(new - old) > max(_MOVED * old, least):
            moved[name] = BeforeAfter(old, new)
    return moved


def _notes(before: Sequence[KernelProfile], after: Sequence[KernelProfile]) -> list[str]:
    old, new = ({each.gpu for each in side if each.gpu} for side in (before, after))
    notes = []
    if old and new and old != new:
        notes.append(f"the GPUs differ: {', '.join(sorted(old))}, then {', '.join(sorted(new))}")
    old, new = ({id for each in side for id in each.abstained} for side in (before, after))
    if old != new:
        notes.append(f"only one report has the metrics for {', '.join(sorted(old ^ new))}")
    return notes
