"""Results as text, the same in the terminal and in a run's files."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_kernopt.base.records import Build, CaseRecord, Device, KernelProfile, TestRecord
from pytest_kernopt.base.stats import MIN_SAMPLES_FOR_INTERVAL, relative_error

_LEGENDS = {
    "cupti": "device time: the median call in the CUPTI trace, all streams, cold L2",
    "events": "device time: the median call between CUDA events, which add about 2 us; cold L2",
    "wall": "wall time: the median call on the CPU. It says nothing of speed on a GPU",
}
RANKINGS = {"geom": "geometric mean", "mean": "mean", "last": "last shape"}
_MAX_NAME = 40
_BUILD_ROWS = 12
_BUILD_WARNINGS = 5


def format_us(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= scale:
            return f"{microseconds / scale:.2f} {unit}"
    return f"{microseconds:.2f} us"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def describe_device(device: Device) -> str:
    if device.kind == "cpu":
        return (
            f"device cpu, as {device.why_no_gpu}. Triton kernels are interpreted and not timed; "
            ".cu files are only compiled; other candidates are timed by the wall clock"
        )
    mode = "; TRITON_INTERPRET is set, so Triton kernels are not timed" * device.interpreter
    return (
        f"device {device.name}, torch {device.torch_version}, Triton {device.triton_version}{mode}"
    )


def timing_table(tests: Iterable[TestRecord]) -> list[str]:
    """A row for each timed case of the tests that passed, then the legend and any doubts."""
    timed = [
        (case.label(test.name.partition("::")[2]), case, case.timing)
        for test in tests
        if test.status == "passed"
        for case in test.cases
        if case.timing
    ]
    if not timed:
        return []
    timers = dict.fromkeys(timing.timer for _, _, timing in timed)
    on_gpu = "wall" not in timers
    rows = [["case", *(["device time", "host time"] if on_gpu else ["wall time"])]]
    rows[0] += ["reference", "speedup"]
    for label, case, timing in timed:
        host = _with_error(timing.host_samples_us, digits=0)
        reference = case.reference_timing
        rows.append(
            [
                label,
                _with_error(timing.samples_us),
                *([host] if on_gpu else []),
                _with_error(reference.samples_us) if reference else "-",
                f"{case.speedup:.2f}x" if case.speedup else "-",
            ]
        )
    legend = [_LEGENDS[timer] for timer in timers]
    if on_gpu:
        legend.append("host time: until the call returns to Python")
    notes = [f"note: {label}: {note}" for label, case, _ in timed for note in case_notes(case)]
    return _align(rows) + legend + notes


def case_notes(case: CaseRecord) -> list[str]:
    own = case.timing.notes if case.timing else ()
    reference = case.reference_timing.notes if case.reference_timing else ()
    missing = [f"no speedup, as {case.why_no_speedup}"] if case.why_no_speedup else []
    return [*missing, *own, *(f"reference: {note}" for note in reference if note not in own)]


def coverage_lines(tests: Sequence[TestRecord]) -> list[str]:
    """What was checked, and plainly what was not."""
    cases = [case for test in tests for case in test.cases]
    checked = [case for case in cases if case.checked]
    lines = []
    if checked:
        where = ", in Triton's interpreter" * all(case.interpreted for case in checked)
        lines.append(f"{plural(len(checked), 'case')} matched the reference{where}")
    for tools, count in Counter(case.sanitized_by for case in cases if case.sanitized_by).items():
        lines.append(f"{plural(count, 'case')} passed compute-sanitizer's {', '.join(tools)}")
    if failed := sum(test.status == "failed" for test in tests):
        lines.append(f"{plural(failed, 'test')} failed; a failed test's times are not kept")
    if unchecked := sum(not case.has_reference for case in cases):
        lines.append(f"NOT CHECKED: {plural(unchecked, 'case')} had no reference")
    not_run = Counter(test.why_not_run for test in tests if test.why_not_run)
    lines += [f"NOT RUN: {plural(count, 'test')}: {why}" for why, count in not_run.items()]
    if off := dict.fromkeys(name for case in cases for name in case.checks_off):
        lines.append(f"NOT CHECKED: switched off: {', '.join(off)}")
    lines += _warning_lines(tests)
    lines += dict.fromkeys(f"note: {note}" for case in cases for note in case.notes)
    reasons = dict.fromkeys(case.why_not_timed for case in cases if case.why_not_timed)
    return lines + [f"NOT TIMED: {reason}" for reason in reasons]


def build_table(tests: Iterable[TestRecord]) -> list[str]:
    """What nvcc made of each .cu candidate."""
    builds = {case.source_hash: case.build for test in tests for case in test.cases if case.build}
    return [line for build in builds.values() for line in _build_lines(build)]


def profile_table(kernels: Sequence[KernelProfile], max_rows: int | None = None) -> list[str]:
    """Each case's launches, in order. Past `max_rows` a case, the longest are kept."""
    lines = []
    for case in dict.fromkeys(kernel.case for kernel in kernels):
        launches = [kernel for kernel in kernels if kernel.case == case]
        longest = sorted(launches, key=lambda kernel: -(kernel.duration_us or 0))[:max_rows]
        shown = [kernel for kernel in launches if any(kernel is each for each in longest)]
        rows = [["kernel", "time", "compute", "memory", "DRAM", "L2 hits", "occupancy", "regs"]]
        rows += map(_profile_row, shown)
        lines += [case or "outside any case", *(f"  {line}" for line in _align(rows))]
        if hidden := len(launches) - len(shown):
            lines.append(f"  and {hidden} shorter")
    return lines


def _warning_lines(tests: Sequence[TestRecord]) -> list[str]:
    where: dict[str, list[str]] = {}
    for test in tests:
        for case in test.cases:
            for warning in case.warnings:
                where.setdefault(warning, []).append(case.label(test.name.partition("::")[2]))
    return [
        f"{warning} ({first}{f' and {len(others)} more' if others else ''})"
        for warning, (first, *others) in where.items()
    ]


def _with_error(samples_us: Sequence[float], digits: int = 1) -> str:
    median = format_us(statistics.median(samples_us))
    if len(samples_us) < MIN_SAMPLES_FOR_INTERVAL:
        return f"{median} (n={len(samples_us)})"
    return f"{median} +-{relative_error(samples_us):.{digits}%}"


def _build_lines(build: Build) -> list[str]:
    rows = [["kernel", "registers", "spill stores", "spill loads", "stack", "static shared"]]
    for kernel in build.kernels[:_BUILD_ROWS]:
        spills = (kernel.spill_store_bytes, kernel.spill_load_bytes)
        sizes = (
            f"{size:,} B" for size in (*spills, kernel.stack_bytes, kernel.static_shared_bytes)
        )
        rows.append([_short(kernel.name), str(kernel.registers), *sizes])
    how = "from the cache" if build.cached else f"in {build.seconds:.1f} s"
    lines = [f"built for {build.arch}, {how}", *(f"  {line}" for line in _align(rows))]
    if (hidden := len(build.kernels) - _BUILD_ROWS) > 0:
        lines.append(f"  and {hidden} more")
    return lines + [f"note: {warning:.300}" for warning in build.warnings[:_BUILD_WARNINGS]]


def _short(name: str) -> str:
    return name if len(name) <= _MAX_NAME else name[: _MAX_NAME - 3] + "..."


def _profile_row(kernel: KernelProfile) -> list[str]:
    shares = (
        kernel.compute_pct,
        kernel.memory_pct,
        kernel.dram_pct,
        kernel.l2_hit_pct,
        kernel.occupancy_pct,
    )
    return [
        _short(kernel.name),
        "-" if kernel.duration_us is None else format_us(kernel.duration_us),
        *("-" if share is None else f"{share:.0f}%" for share in shares),
        "-" if kernel.registers is None else f"{kernel.registers:.0f}",
    ]


def _align(rows: list[list[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
