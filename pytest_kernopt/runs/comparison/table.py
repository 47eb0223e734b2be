"""The table of shapes by implementations, and the same as CSV."""

import csv
import io
import statistics
from collections.abc import Sequence
from typing import Any

from pytest_kernopt.core.figures import CANDIDATE, Figures, format_speedup
from pytest_kernopt.core.records import REFERENCE
from pytest_kernopt.core.text import Table, format_us, printable
from pytest_kernopt.runs.comparison.cases import ComparedCase

_LEGEND = (
    "each other time has the candidate's speedup over it; baselines were timed in turns with it"
)
_FIGURES = (
    *("implementation", "median_us", "median_low_us", "median_high_us", "tflops", "gb_per_s"),
    *("speedup", "speedup_low", "speedup_high", "is_wrong"),
)
# A spreadsheet would run a cell that begins with one of these.
_FORMULA_SIGNS = ("=", "+", "-", "@")


def has_baselines(cases: Sequence[ComparedCase]) -> bool:
    return any(name != REFERENCE for name in _others(cases))


def comparison_table(cases: Sequence[ComparedCase]) -> Table:
    """Return a row for each case, and a column for each implementation, the strongest first."""
    others = _others(cases)
    names = sorted(others, key=lambda name: (_is_wrong(others[name]), _mean_speedup(others[name])))
    rows = [("case", CANDIDATE, *map(printable, names))]
    for case in cases:
        own, *rest = case.compared.implementations
        cells = {one.name: f"{format_us(one.median_us)}, {_verdict(one)}" for one in rest}
        rows.append(
            (
                printable(case.label),
                format_us(own.median_us),
                *(cells.get(name, "-") for name in names),
            )
        )
    return Table(tuple(rows), (_LEGEND,) if names else ())


def strongest_lines(cases: Sequence[ComparedCase]) -> list[str]:
    """Return a line for each test, with the speedup over the fastest right implementation."""
    lines = []
    for test in dict.fromkeys(case.test for case in cases):
        own = [case for case in cases if case.test == test]
        right = {name: found for name, found in _others(own).items() if not _is_wrong(found)}
        if has_baselines(own) and right:
            # One that ran on fewer shapes has not shown itself to be the strongest.
            name = min(right, key=lambda name: (-len(right[name]), _mean_speedup(right[name])))
            speedup, count = format_speedup(_overall(right[name])), len(right[name])
            line = f"{test}: {speedup} against the strongest baseline, {name}"
            lines.append(
                printable(f"{line}; a geometric mean of {count} cases" if count > 1 else line)
            )
    return lines


def as_csv(cases: Sequence[ComparedCase]) -> str:
    """Return a row for each case and implementation."""
    dimensions = list(dict.fromkeys(name for case in cases for name in case.dimensions))
    headings = (f"shape_{name}" if name in ("case", *_FIGURES) else name for name in dimensions)
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_cell, ["case", *headings, *_FIGURES]))
    for case in cases:
        for one in case.compared.implementations:
            times = one.median_us, *(one.interval_us or (None, None))
            speedups = one.speedup, *(one.speedup_interval or (None, None))
            figures = one.name, *times, one.tflops, one.gb_per_s, *speedups, one.is_wrong
            rounded = (
                float(f"{value:.6g}") if type(value) is float else value for value in figures
            )
            writer.writerow(
                map(_cell, [case.label, *map(case.dimensions.get, dimensions), *rounded])
            )
    return text.getvalue()


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_SIGNS) else text


def _others(cases: Sequence[ComparedCase]) -> dict[str, list[Figures]]:
    found: dict[str, list[Figures]] = {}
    for case in cases:
        for one in case.compared.implementations[1:]:
            found.setdefault(one.name, []).append(one)
    return found


def _verdict(figures: Figures) -> str:
    return "WRONG" if figures.is_wrong else format_speedup(figures)


def _is_wrong(figures: Sequence[Figures]) -> bool:
    return any(one.is_wrong for one in figures)


def _mean_speedup(figures: Sequence[Figures]) -> float:
    return statistics.geometric_mean(one.speedup or 1 for one in figures)


def _overall(figures: Sequence[Figures]) -> Figures:
    """Return the geometric mean. Its interval allows that the cases' errors all lean one way."""
    intervals = [one.speedup_interval for one in figures if one.speedup_interval]
    low, high = (statistics.geometric_mean(end) for end in zip(*intervals or [(1, 1)], strict=True))
    interval = (low, high) if len(intervals) == len(figures) else None
    return figures[0].replace(speedup=_mean_speedup(figures), speedup_interval=interval)
