"""A session's results as text, the same in the terminal and in a run's files."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pytest_kernopt.core import stats, text
from pytest_kernopt.core.figures import format_speedup, reference_figures
from pytest_kernopt.core.records import Build, CaseRecord, Device, Footprint, TestRecord, Timing
from pytest_kernopt.core.settings import is_gradient
from pytest_kernopt.core.text import Table, format_us, plural
from pytest_kernopt.runs.comparison import table as comparison
from pytest_kernopt.runs.comparison.cases import ComparedCase

_LEGENDS = {
    "cupti": "device time: the median call in the CUPTI trace, all streams, {cache}",
    "events": "device time: the median call between CUDA events, which add about 2 us; {cache}",
    "wall": "wall time: the median call on the CPU. It says nothing of speed on a GPU",
}
_CACHES = {
    "cold": "cold L2",
    "warm": "with its inputs in L2",
    "steady": "in a series on rotating buffers, write-backs included",
}
_IN_L2 = {
    "cold": "it ends with writes still in L2",
    "warm": "its tensors are in L2",
    "steady": "its weights stay in L2",
}
# Write-backs that take less of a call's time than this are not worth a note.
_FLATTERING_SHARE = 0.15
RANKINGS = {"geom": "geometric mean", "mean": "mean", "last": "last shape"}
STRICT = "--kernopt-strict fails what was not fully checked:"
_GAPS = ("NOT CHECKED", "WEAK CHECK")
_BUILD_ROWS = 12
_LAUNCH_ROWS = 5
_BUILD_WARNINGS = 5


def describe_device(device: Device) -> str:
    if device.kind == "cpu":
        return (
            f"device cpu, as {device.why_no_gpu}. Triton kernels are interpreted and not timed; "
            ".cu files are only compiled; other candidates are timed by the wall clock"
        )
    line = f"device {device.name}, torch {device.torch_version}, Triton {device.triton_version}"
    if device.interpreter:
        line += "; TRITON_INTERPRET is set, so Triton kernels are not timed"
    return line


def timing_table(tests: Iterable[TestRecord]) -> Table:
    """Return a row for each timed case of the tests that passed, then the legend and any doubts."""
    timed = [
        (case.label(test.name_in_file), case, case.timing)
        for test in tests
        if test.status == "passed"
        for case in test.cases
        if case.timing
    ]
    if not timed:
        return Table()
    methods = dict.fromkeys((timing.timer, timing.cache) for _, _, timing in timed)
    on_gpu = all(timer != "wall" for timer, _ in methods)
    time_columns = ["device time", "host time"] if on_gpu else ["wall time"]
    rates = [_rates(case, timing.median_us) for _, case, timing in timed]
    units = [unit for unit in ("TFLOP/s", "GB/s") if any(unit in own for own in rates)]
    rows = [["case", *time_columns, "reference", "speedup", *units, "peak memory", "reference's"]]
    for (label, case, timing), own in zip(timed, rates, strict=True):
        row = [label, _time_cell(timing)]
        if on_gpu:
            row.append(_with_error(timing.host_samples_us, digits=0))
        row.append(_time_cell(case.reference_timing) if case.reference_timing else "-")
        row.append(format_speedup(reference_figures(case)))
        row += [own.get(unit, "-") for unit in units]
        peaks = (case.peak_bytes, case.reference_peak_bytes)
        rows.append(row + ["-" if peak is None else text.format_bytes(peak) for peak in peaks])
    legend = [_LEGENDS[timer].format(cache=_CACHES[cache]) for timer, cache in methods]
    if on_gpu:
        legend.append("host time: until the call returns to Python")
    notes = [f"note: {label}: {note}" for label, case, _ in timed for note in case_notes(case)]
    if flattered := [label for label, case, _ in timed if ends_with_writes_in_l2(case)]:
        more = f" and {len(flattered) - 1} more" if flattered[1:] else ""
        notes.append(
            f"note: {flattered[0]}{more}: writes that are still in L2 when the call ends flatter "
            "this time; --kernopt-cache=steady includes their write-back"
        )
    return Table(tuple(map(tuple, rows)), (*legend, *notes))


def ends_with_writes_in_l2(case: CaseRecord) -> bool:
    """Return whether a cold time leaves out write-backs that a call among others would wait for.

    A call that leaves DRAM idle for long enough has them done meanwhile.
    """
    timing, work = case.timing, case.work
    if timing is None or work is None or timing.cache != "cold" or not work.peak_bytes_per_s:
        return False
    call_bytes = work.peak_bytes_per_s * timing.median_us / 1e6
    is_bound_by_memory = 0.7 * call_bytes <= work.bytes
    # Inputs pass through L2 too, so the writes have about half of it.
    cached_bytes = min(work.written_bytes, work.l2_bytes / 2)
    return is_bound_by_memory and cached_bytes >= _FLATTERING_SHARE * call_bytes


def baseline_tables(cases: Iterable[ComparedCase]) -> list[Table]:
    """Return the speedups over the strongest baselines, and the cases that have baselines."""
    if not (shown := [case for case in cases if comparison.has_baselines([case])]):
        return []
    return [
        Table(notes=tuple(comparison.strongest_lines(shown))),
        comparison.comparison_table(shown),
    ]


def _rates(case: CaseRecord, median_us: float) -> dict[str, str]:
    """Return a case's throughput by its unit, with its share of the peak if that is known."""
    if (work := case.work) is None:
        return {}
    cells = {}
    for unit, scale, amount, peak in (
        ("TFLOP/s", 1e12, work.flops, work.peak_flops_per_s),
        ("GB/s", 1e9, work.bytes, work.peak_bytes_per_s),
    ):
        if amount:
            rate = 1e6 * amount / median_us
            figure = format(rate / scale, ",.0f" if rate >= 100 * scale else ".3g")
            cells[unit] = f"{figure} ({rate / peak:.0%})" if peak else figure
    return cells


def _timing_notes(timing: Timing | None) -> list[str]:
    """Return a timing's doubts and, for a call that waits, its kernels' time and the cause."""
    if timing is None:
        return []
    notes = list(timing.notes)
    if timing.waits and timing.idle_us:
        busy_us = max(0.0, timing.median_us - timing.idle_us)
        notes.append(f"its kernels take {format_us(busy_us)} of its {format_us(timing.median_us)}")
    if timing.waits_at:
        notes.append(f"it first waits for the GPU at {timing.waits_at}")
    return notes


def _work_notes(case: CaseRecord) -> Iterator[str]:
    """Explain each share of a peak above 100%."""
    if (timing := case.timing) is None or (work := case.work) is None:
        return
    seconds = timing.median_us / 1e6
    if work.peak_bytes_per_s and work.bytes / seconds > work.peak_bytes_per_s:
        yield f"over the peak bandwidth: {_IN_L2[timing.cache]}, or it skips some of the bytes"
    if work.flops and work.peak_flops_per_s and work.flops / seconds > work.peak_flops_per_s:
        yield "over the peak FLOP/s: it does fewer operations than are counted, or narrower ones"


def _baseline_notes(case: CaseRecord) -> Iterator[str]:
    for baseline in case.baselines:
        if baseline.why_wrong:
            yield f"the baseline {baseline.name} is WRONG: {baseline.why_wrong}"
        if baseline.why_not_timed:
            yield f"the baseline {baseline.name} was not timed: {baseline.why_not_timed}"


def case_notes(case: CaseRecord) -> list[str]:
    """Return the doubts about a case's times and its reference's, and why it has no speedup."""
    own, reference = _timing_notes(case.timing), _timing_notes(case.reference_timing)
    missing = [f"no speedup, as {case.why_no_speedup}"] if case.why_no_speedup else []
    theirs = (f"reference: {note}" for note in reference if note not in own)
    return [*missing, *own, *_work_notes(case), *theirs, *_baseline_notes(case)]


def coverage_lines(tests: Sequence[TestRecord]) -> list[str]:
    """Return the lines that say what was checked, and what was not."""
    cases = [case for test in tests for case in test.forward_cases]
    checked = [case for case in cases if case.checked]
    lines = []
    if checked:
        where = ", in Triton's interpreter" if all(case.interpreted for case in checked) else ""
        lines.append(f"{plural(len(checked), 'case')} matched the reference{where}")
    if count := sum(any(map(is_gradient, case.tolerances)) for case in checked):
        lines.append(f"{plural(count, 'case')} matched the reference's gradients too")
    for tools, count in Counter(case.sanitized_by for case in cases if case.sanitized_by).items():
        lines.append(f"{plural(count, 'case')} passed compute-sanitizer's {', '.join(tools)}")
    if failed := sum(test.status == "failed" for test in tests):
        lines.append(f"{plural(failed, 'test')} failed; a failed test's times are not kept")
    not_run = Counter(test.why_not_run for test in tests if test.why_not_run)
    lines += [f"NOT RUN: {plural(count, 'test')}: {why}" for why, count in not_run.items()]
    lines += _unchecked_lines(cases)
    lines += _warning_lines(tests)
    lines += dict.fromkeys(f"note: {note}" for case in cases for note in case.notes)
    reasons = dict.fromkeys(
        filter(None, (case.why_not_timed for test in tests for case in test.cases))
    )
    return lines + [f"NOT TIMED: {reason}" for reason in reasons]


def strict_gaps(cases: Sequence[CaseRecord]) -> list[str]:
    """Return the NOT CHECKED and WEAK CHECK lines that the summary has for these cases."""
    warnings = (line for case in cases for line in case.warnings if line.startswith(_GAPS))
    return [
        *_unchecked_lines([case for case in cases if case.mode == "forward"]),
        *dict.fromkeys(warnings),
    ]


def _unchecked_lines(cases: Sequence[CaseRecord]) -> list[str]:
    lines = []
    if unchecked := sum(not case.has_reference for case in cases):
        lines.append(f"NOT CHECKED: {plural(unchecked, 'case')} had no reference")
    if off := dict.fromkeys(name for case in cases for name in case.checks_off):
        lines.append(f"NOT CHECKED: switched off: {', '.join(off)}")
    return lines


def build_table(tests: Iterable[TestRecord]) -> list[str]:
    """Return the lines that show what nvcc made of each .cu candidate."""
    builds: dict[str | None, tuple[Build, str]] = {}
    for test in tests:
        for case in test.cases:
            if case.build:
                builds.setdefault(case.source_hash, (case.build, test.name_in_file))
    lines = []
    for build, first_test in builds.values():
        heading, *rows = _build_lines(build)
        lines += [f"{heading}, in {first_test}" if len(builds) > 1 else heading, *rows]
    return lines


def footprint_table(tests: Iterable[TestRecord]) -> list[str]:
    """Return each timed case's launches and bandwidth, which stand in for a missing profile."""
    lines = []
    for test in tests:
        for case in test.cases:
            if test.status == "passed" and case.footprint and case.timing:
                body = _footprint_lines(case.footprint, case.timing.median_us)
                label = case.label(test.name_in_file)
                lines += [f"{label}, with no counters", *(f"  {line}" for line in body)]
    return lines


def _footprint_lines(footprint: Footprint, median_us: float) -> list[str]:
    rows = [["kernel", "time", "blocks", "threads", "registers", "spills and stack", "shared"]]
    rows[0] += ["max occupancy", "limited by"]
    rows += [
        [
            text.short(launch.name),
            format_us(launch.duration_us),
            f"{launch.blocks:,}",
            f"{launch.threads:,}",
            f"{launch.registers:,}",
            "-" if launch.local_bytes is None else f"{launch.local_bytes:,} B",
            f"{launch.shared_bytes:,} B",
            f"{launch.max_occupancy_pct:.0f}%",
            launch.occupancy_limit,
        ]
        for launch in footprint.launches[:_LAUNCH_ROWS]
    ]
    lines = text.align(rows) if footprint.launches else []
    if len(footprint.launches) > _LAUNCH_ROWS:
        lines.append("and shorter ones")
    if footprint.bytes and footprint.peak_bytes_per_s:
        bytes_per_s, peak = 1e6 * footprint.bytes / median_us, footprint.peak_bytes_per_s
        lines.append(
            f"bandwidth: {text.format_rate(bytes_per_s, peak, 'B/s')} ({bytes_per_s / peak:.0%}), "
            f"if it moves its {footprint.bytes / 1e6:,.2f} MB of tensors once"
        )
    return lines


def _warning_lines(tests: Sequence[TestRecord]) -> list[str]:
    """Return each warning once, with the first case that has it and the number of others."""
    where: dict[str, list[str]] = {}
    for test in tests:
        for case in test.forward_cases:
            for warning in case.warnings:
                where.setdefault(warning, []).append(case.label(test.name_in_file))
    return [
        f"{warning} ({first}{f' and {len(others)} more' if others else ''})"
        for warning, (first, *others) in where.items()
    ]


def _time_cell(timing: Timing) -> str:
    return _with_error(timing.samples_us, timing.placements)


def _with_error(samples_us: Sequence[float], placements: int = 1, digits: int = 1) -> str:
    median = format_us(statistics.median(samples_us))
    if len(samples_us) < stats.MIN_SAMPLES_FOR_INTERVAL:
        return f"{median} (n={len(samples_us)})"
    return f"{median} +-{stats.relative_error(samples_us, placements):.{digits}%}"


def _build_lines(build: Build) -> list[str]:
    rows = [["kernel", "registers", "spill stores", "spill loads", "stack", "static shared"]]
    shown = build.kernels[:_BUILD_ROWS]
    names = text.short_apart([kernel.name for kernel in shown])
    for kernel, name in zip(shown, names, strict=True):
        spills = [f"{kernel.spill_store_bytes:,} B", f"{kernel.spill_load_bytes:,} B"]
        memory = [f"{kernel.stack_bytes:,} B", f"{kernel.static_shared_bytes:,} B"]
        rows.append([name, str(kernel.registers), *spills, *memory])
    how = "from the cache" if build.cached else f"in {build.seconds:.1f} s"
    lines = [f"built for {build.arch}, {how}", *(f"  {line}" for line in text.align(rows))]
    if (hidden := len(build.kernels) - _BUILD_ROWS) > 0:
        lines.append(f"  and {hidden} more")
    return lines + [f"note: {warning:.300}" for warning in build.warnings[:_BUILD_WARNINGS]]
