"""Groups the launches of a kernel, and works out what changed between two reports."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_kernopt.core.records import KernelProfile, Record
from pytest_kernopt.profiling.diagnosis.diagnose import LATENCIES, STAND_IN

_MOVED = 0.1


class Group(NamedTuple):
    """Several launches of one kernel, taken together."""

    longest: KernelProfile
    launches: int
    duration_us: float | None
    time_share: float | None


@dataclass(frozen=True)
class BeforeAfter:
    """A figure in two reports. It is None where a report lacks the figure or the kernel."""

    before: float | None
    after: float | None


class KernelChange(Record, frozen=True):
    """The change of one kernel between two reports."""

    name_before: str | None
    name_after: str | None
    duration_us: BeforeAfter
    bottleneck_before: str | None
    bottleneck_after: str | None
    # Each is given as its share of the time. A rule that abstained in either report is left out.
    findings: dict[str, BeforeAfter]
    # These are the figures that moved by more than a tenth.
    figures: dict[str, BeforeAfter]


class ReportChange(Record, frozen=True):
    """The change of all kernels between two reports."""

    duration_us: BeforeAfter
    kernels: tuple[KernelChange, ...]
    notes: tuple[str, ...]


def longest_first(kernels: Iterable[KernelProfile]) -> list[Group]:
    """Group the launches that share a kernel and a bottleneck, and sort the groups by time."""
    alike: dict[tuple[str, str], list[KernelProfile]] = {}
    for kernel in kernels:
        alike.setdefault((kernel.name, kernel.bottleneck), []).append(kernel)
    return sorted(map(_group, alike.values()), key=lambda group: -(group.duration_us or 0))


def _group(kernels: list[KernelProfile]) -> Group:
    return Group(
        longest=max(kernels, key=lambda kernel: kernel.duration_us or 0),
        launches=len(kernels),
        duration_us=_total(kernel.duration_us for kernel in kernels),
        time_share=_total(kernel.time_share for kernel in kernels),
    )


def _total(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def compare(before: Sequence[KernelProfile], after: Sequence[KernelProfile]) -> ReportChange:
    """Return what changed, pairing the kernels of the two reports by name."""
    old, new = _by_name(before), _by_name(after)
    pairs: list[tuple[Group | None, Group | None]] = [(old.get(name), new[name]) for name in new]
    gone = [group for name, group in old.items() if name not in new]
    added = [index for index, pair in enumerate(pairs) if pair[0] is None]
    if len(gone) == len(added) == 1:  # The kernel was renamed.
        pairs[added[0]] = gone.pop(), pairs[added[0]][1]
    pairs += [(group, None) for group in gone]
    durations = (_total(kernel.duration_us for kernel in side) for side in (before, after))
    return ReportChange(
        BeforeAfter(*durations),
        tuple(_change(*pair) for pair in pairs),
        tuple(_notes(before, after)),
    )


def _by_name(kernels: Sequence[KernelProfile]) -> dict[str, Group]:
    launches: dict[str, list[KernelProfile]] = {}
    for kernel in kernels:
        launches.setdefault(kernel.name, []).append(kernel)
    return {name: _group(kernels) for name, kernels in launches.items()}


def _change(old: Group | None, new: Group | None) -> KernelChange:
    change = KernelChange(
        name_before=old.longest.name if old else None,
        name_after=new.longest.name if new else None,
        duration_us=BeforeAfter(old.duration_us if old else None, new.duration_us if new else None),
        bottleneck_before=old.longest.bottleneck if old else None,
        bottleneck_after=new.longest.bottleneck if new else None,
        findings=_findings(old.longest, new.longest) if old and new else {},
        figures=_moved(_figures(old), _figures(new)) if old and new else {},
    )
    if old is None or new is None:
        return change
    # What a report shows in place of a cause that it cannot show is no change.
    before, after = old.longest, new.longest
    if before.bottleneck in _cannot_show(after) or after.bottleneck in _cannot_show(before):
        return change.replace(bottleneck_before=None, bottleneck_after=None, findings={})
    return change


def _cannot_show(kernel: KernelProfile) -> set[str]:
    """Return the findings that this report would not give, whatever its kernel did."""
    has_stand_in = all(rule.__name__ in kernel.abstained for rule in LATENCIES)
    return {*kernel.abstained, *(() if has_stand_in else [STAND_IN.__name__])}


def _findings(old: KernelProfile, new: KernelProfile) -> dict[str, BeforeAfter]:
    before = {finding.id: finding.time_share for finding in old.findings}
    after = {finding.id: finding.time_share for finding in new.findings}
    judged = (id for id in before | after if id not in _cannot_show(old) | _cannot_show(new))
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
    old, new = ({kernel.gpu for kernel in side if kernel.gpu} for side in (before, after))
    notes = []
    if old and new and old != new:
        notes.append(f"the GPUs differ: {', '.join(sorted(old))}, then {', '.join(sorted(new))}")
    old, new = ({id for kernel in side for id in kernel.abstained} for side in (before, after))
    if old != new:
        notes.append(f"only one report has the metrics for {', '.join(sorted(old ^ new))}")
    return notes
