"""Writes a diagnosis as text, which is the same in the terminal and in a run's files."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath

from pytest_kernopt.backends.languages import languages
from pytest_kernopt.core.records import CallLimit, Change, Finding, KernelProfile
from pytest_kernopt.core.text import align, format_rate, format_us, short
from pytest_kernopt.profiling.diagnosis import comparison
from pytest_kernopt.profiling.diagnosis.diagnose import FEW_ABSTAINED, WASTED_BY

FINDINGS_SHOWN = 3
_ROWS, _DIAGNOSED, _MINOR_SHARE = 10, 3, 0.1
_SOURCE_WIDTH, _RULE_WIDTH = 70, 320
_CHANGE_THE_ROOFLINE = {cause for causes in WASTED_BY.values() for cause in causes}


def describe(
    kernels: Sequence[KernelProfile], whole: bool = False, advises: bool = True
) -> list[str]:
    """List each case's kernels, longest first, and diagnose those that take the time.

    With `whole`, every kernel and finding is shown, with ncu's metrics. A kernel's advice is given
    once, however many of its findings and cases call for it.
    """
    lines: list[str] = []
    cases = dict.fromkeys(kernel.case for kernel in kernels)
    advised: set[tuple[str, Change]] = set()
    if not advises:
        kernels = [
            one.replace(findings=tuple(each.replace(changes=()) for each in one.findings))
            for one in kernels
        ]
    for case in cases:
        groups = comparison.longest_first(kernel for kernel in kernels if kernel.case == case)
        body = _case(groups, whole, advised)
        if case is None and len(cases) == 1:
            return body
        lines += [case or "outside any case", *(f"  {line}".rstrip() for line in body)]
    return lines


def describe_comparison(report: comparison.ReportChange) -> list[str]:
    lines = []
    if len(report.kernels) > 1:
        lines.append(f"all kernels: {_times(report.duration_us)}")
    for change in sorted(report.kernels, key=lambda kernel: -_time_moved(kernel.duration_us)):
        lines += _kernel_change(change)
    notes = (*report.notes, "these are single launches under ncu, not a verdict on speed")
    return lines + [f"note: {note}" for note in notes]


def _case(
    groups: list[comparison.Group], whole: bool, advised: set[tuple[str, Change]]
) -> list[str]:
    shown = groups if whole else groups[:_ROWS]
    header = ["time", "share", "compute", "memory", "DRAM", "L2 hits", "occupancy", "regs"]
    lines = align([["kernel", *header, "bottleneck"], *map(_row, shown)])
    if hidden := len(groups) - len(shown):
        lines.append(f"and {hidden} shorter")
    if call := groups[0].longest.call:
        lines.append(_call(call))
    major = [group for group in groups[1:_DIAGNOSED] if (group.time_share or 0) >= _MINOR_SHARE]
    for group in groups if whole else [groups[0], *major]:
        lines += ["", *_diagnosis(group.longest, whole, advised)]
    return lines


def _call(call: CallLimit) -> str:
    line = f"the call takes {format_us(call.time_us)}"
    if call.least_us is not None:
        line += (
            f"; its {call.needed_bytes / 1e6:,.1f} MB of tensors and its arithmetic need at least "
            f"{format_us(call.least_us)}"
        )
    if call.beaten_at_us is not None:
        line += f"; {call.beaten_by} takes {format_us(call.beaten_at_us)}"
    return line


def _row(group: comparison.Group) -> list[str]:
    kernel = group.longest
    shares = (
        None if group.time_share is None else 100 * group.time_share,
        kernel.compute_pct,
        kernel.memory_pct,
        kernel.dram_pct,
        kernel.l2_hit_pct,
        kernel.occupancy_pct,
    )
    return [
        f"{short(kernel.name)} x{group.launches}" if group.launches > 1 else short(kernel.name),
        _time(group.duration_us),
        *("-" if share is None else f"{share:.0f}%" for share in shares),
        "-" if kernel.registers is None else f"{kernel.registers:.0f}",
        kernel.bottleneck,
    ]


def _new_advice(
    name: str, findings: Sequence[Finding], advised: set[tuple[str, Change]]
) -> Iterator[Finding]:
    """Yield the findings without the advice that was given, or whose tag an earlier one has."""
    tags: set[str] = set()
    for finding in findings:
        is_first = not tags
        new = [one for one in finding.changes if one.tag not in tags and (name, one) not in advised]
        tags.update(change.tag for change in finding.changes)
        advised.update((name, change) for change in new)
        if is_first and finding.changes and finding.changes[0] not in new:
            new.insert(0, finding.changes[0].replace(text="as above", entry=""))
        yield finding.replace(changes=tuple(new))


def _diagnosis(kernel: KernelProfile, whole: bool, advised: set[tuple[str, Change]]) -> list[str]:
    shown = kernel.findings if whole else kernel.findings[:FINDINGS_SHOWN]
    findings = list(_new_advice(kernel.name, shown, advised))
    lines = []
    for number, finding in enumerate(findings, 1):
        first, *rest = _finding(finding, whole)
        lines += [f"{number}. {first}", *(f"   {line}" for line in rest)]
    if not findings and not kernel.abstained:
        lines.append("no unit is busy, and no one cause stands out; see ncu's source page")
    lines += _roofline(kernel)
    language = languages().get(kernel.backend)
    if kernel.lacks_lines and not kernel.is_library and language and language.how_to_get_lines:
        lines.append(f"the report has no source lines; {language.how_to_get_lines}")
    if kernel.abstained:
        lines.append(_what_is_lacking(kernel, whole))
    for rule in kernel.ncu_rules if whole else kernel.ncu_rules[:FINDINGS_SHOWN]:
        estimate = f", which estimates {rule.speedup_pct:.0f}% to gain" if rule.speedup_pct else ""
        said = rule.text if whole else textwrap.shorten(rule.text, _RULE_WIDTH, placeholder=" ...")
        lines.append(f"ncu's own rule {rule.name}{estimate}: {said}")
    changes = [change for finding in findings for change in finding.changes]
    if entries := dict.fromkeys(change.entry for change in changes if change.entry):
        lines.append(f"examples and risks: kernopt docs {', '.join(entries)}")
    limit = ", at the hardware's limit" if kernel.at_limit else ""
    if kernel.at_limit and kernel.call is None:
        limit += ", if all of its bytes and arithmetic are needed"
    return [f"{short(kernel.name)}: {kernel.bottleneck}{limit}", *(f"  {line}" for line in lines)]


def _what_is_lacking(kernel: KernelProfile, whole: bool) -> str:
    if kernel.has_nan_metrics:
        remedy = (
            "ncu failed to read some counters and gave NaN: profile again, or on another machine"
        )
    elif kernel.dram_pct is None and {*kernel.abstained} <= {"dram_bound", "cache_bound"}:
        return "the report has no DRAM metrics, as on GB10 and Jetson, so that limit cannot be seen"
    else:
        remedy = "profile with --set full and a recent ncu, and give the report or its raw page"
    count = len(kernel.abstained)
    is_named = whole or count <= FEW_ABSTAINED
    which = ", ".join(kernel.abstained) if is_named else f"{count} possible findings"
    return f"the report lacks the metrics for {which}, so a cause may be missed; {remedy}"


def _finding(finding: Finding, whole: bool) -> list[str]:
    lines = [f"{finding.id}, about {finding.time_share:.0%} of the time: {finding.evidence}"]
    if whole:
        lines += [f"{name} = {_number(value)}" for name, value in finding.metrics.items()]
    for line in finding.lines:
        place = f"{PureWindowsPath(line.file).name}:{line.line}"  # It takes either kind of slash.
        place += f", inlined near {PureWindowsPath(line.near).name}" if line.near else ""
        text = f"  {short(line.text, _SOURCE_WIDTH)}" if line.text else ""
        lines.append(f"at {place} ({line.share:.0%}){text}")
    return lines + [f"try [{change.tag}]: {change.text}" for change in finding.changes]


def _roofline(kernel: KernelProfile) -> list[str]:
    roofline, parts = kernel.roofline, []
    if roofline.bytes_per_s is not None and roofline.peak_bytes_per_s:
        parts.append(format_rate(roofline.bytes_per_s, roofline.peak_bytes_per_s, "B/s"))
    if roofline.flops_per_s and roofline.peak_flops_per_s:
        rate = format_rate(roofline.flops_per_s, roofline.peak_flops_per_s, "FLOP/s")
        parts.append(f"{rate} in {roofline.arithmetic}")
    if roofline.max_speedup and kernel.call is None:  # Otherwise the call's own line says more.
        parts.append(
            f"at most {roofline.max_speedup:,.1f}x faster with the same bytes and arithmetic"
        )
        if kernel.bottleneck in _CHANGE_THE_ROOFLINE:
            parts[-1] += ", which its first finding would change"
    return [f"roofline: {'; '.join(parts)}"] if parts else []


def _kernel_change(change: comparison.KernelChange) -> list[str]:
    before, after = change.name_before, change.name_after
    if before is None:
        return [f"{after}: new, {_time(change.duration_us.after)}, {change.bottleneck_after}"]
    if after is None:
        return [f"{before}: gone, was {_time(change.duration_us.before)}"]
    bottlenecks = dict.fromkeys(filter(None, [change.bottleneck_before, change.bottleneck_after]))
    lines = [f"bottleneck: {' -> '.join(bottlenecks) or 'the reports differ too much to compare'}"]
    for id, pair in change.findings.items():
        old, new = _time_share(pair.before), _time_share(pair.after)
        if old != new:
            lines.append(f"{id}: {old} -> {new}")
    for name, pair in change.figures.items():
        lines.append(f"{name}: {_number(pair.before)} -> {_number(pair.after)}")
    name = " -> ".join(map(short, dict.fromkeys([before, after])))
    return [f"{name}: {_times(change.duration_us)}", *(f"  {line}" for line in lines)]


def _times(pair: comparison.BeforeAfter) -> str:
    moved = f" ({pair.after / pair.before - 1:+.0%})" if pair.before and pair.after else ""
    return f"{_time(pair.before)} -> {_time(pair.after)}{moved}"


def _time_moved(pair: comparison.BeforeAfter) -> float:
    return abs((pair.after or 0) - (pair.before or 0))


def _time_share(share: float | None) -> str:
    return "not found" if share is None else f"{share:.0%} of the time"


def _time(duration_us: float | None) -> str:
    return "-" if duration_us is None else format_us(duration_us)


def _number(value: float | None) -> str:
    return "-" if value is None else format(value, ",.0f" if value >= 100 else ".3g")
