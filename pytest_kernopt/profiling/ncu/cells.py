"""Turns the cells of an export into launches, whatever their locale and their units."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_kernopt.core.records import NcuRule
from pytest_kernopt.core.text import function_name
from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.metrics import Launch

_SECONDS = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0}
_MULTIPLES = {"": 1.0, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
# ncu writes numbers as the locale does. Thousands never end in a group of other than three.
_DECIMAL_COMMA = re.compile(r"[\d.\s']*\d,(\d{1,2}|\d{4,})")
_DECIMAL_POINT = re.compile(r"[\d,]*\.(\d{1,2}|\d{4,})|\d+(,\d{3}){2,}")
_GROUPING = re.compile(r"[\s']")


class Cell(NamedTuple):
    """A metric's value as it was printed, and the factor that brings it to a Launch's units."""

    text: str
    scale: float


@dataclass
class PrintedLaunch:
    """A launch whose numbers are still text, since only the whole export shows their locale."""

    # These are the columns that describe the launch, such as its kernel's name.
    facts: Mapping[str, str]
    cells: dict[str, Cell] = field(default_factory=dict)
    # Each has its name, its text and its estimated speedup.
    rules: list[tuple[str, str, str]] = field(default_factory=list)


def facts_in(row: Mapping[str, str]) -> dict[str, str]:
    if not row["Kernel Name"]:
        raise ValueError("a row has no kernel's name")
    wanted = ("Kernel Name", "Process Name", m.GPU_NAME)
    return {name: row[name] for name in row if name in wanted or "Start/Stop_Range" in name}


def to_launches(printed: Sequence[PrintedLaunch]) -> list[Launch]:
    cells = (cell for launch in printed for cell in launch.cells.values())
    has_comma = any(_DECIMAL_COMMA.fullmatch(cell.text) for cell in cells)
    return [_launch(launch, has_comma) for launch in printed]


def _launch(printed: PrintedLaunch, has_comma: bool) -> Launch:
    facts, cells = printed.facts, printed.cells
    numbers = {name: _number(cell.text, has_comma) for name, cell in cells.items()}
    return Launch(
        name=function_name(facts["Kernel Name"]),
        values={name: one * cells[name].scale for name, one in numbers.items() if one is not None},
        has_nan_metrics=any("nan" in cell.text.lower() for cell in cells.values()),
        gpu=facts.get(m.GPU_NAME) or None,
        signature=facts["Kernel Name"],
        process=facts.get("Process Name", ""),
        ranges=" ".join(value for name, value in facts.items() if "Start/Stop_Range" in name),
        # An estimate has no thousands, and its decimal mark need not follow the locale.
        rules=tuple(
            NcuRule(name, text, _number(speedup.replace(",", "."), has_comma=False))
            for name, text, speedup in printed.rules
        ),
    )


def _number(cell: str, has_comma: bool) -> float | None:
    digits = _GROUPING.sub("", cell.partition("(")[0])  # Instances may follow, in brackets.
    if has_comma and _DECIMAL_POINT.fullmatch(digits):
        raise ValueError(f"some of its numbers have a decimal comma, and {cell:.30} does not")
    digits = digits.replace(".", "").replace(",", ".") if has_comma else digits.replace(",", "")
    try:
        value = float(digits)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def scale_of(name: str, unit: str) -> float:
    """Return the factor that brings a column to the units of a Launch.

    Unless it is given --print-units=base, ncu scales each column's unit to its values.
    """
    above, _, below = unit.partition("/")
    scale = _unit_size(above) / _unit_size(below)
    return scale * 1e9 if name.startswith("gpu__time") and unit else scale


def _unit_size(unit: str) -> float:
    if time := re.fullmatch(r"([num]?)(s|second)", unit):
        return _SECONDS[time[1]]
    multiple = re.fullmatch(r"([KMGTP]?)(byte|hz)", unit)
    return _MULTIPLES[multiple[1]] if multiple else 1.0
