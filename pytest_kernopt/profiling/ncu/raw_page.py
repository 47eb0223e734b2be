"""Reads what `ncu --page raw --csv` prints: names, then units, then a row for each launch."""

import csv
import io
import math
import re

from pytest_kernopt.core.text import function_name
from pytest_kernopt.profiling.ncu.metrics import GPU_NAME, WANTED, Launch

OPTIONS = ("--page=raw", "--csv", "--print-units=base")

_HEADER = re.compile(r"^[^\n]*?([,;\t]) *\"?Kernel Name\b", re.MULTILINE)
_SECONDS = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0}
_MULTIPLES = {"": 1.0, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
# ncu writes numbers as the locale does. Thousands never end in a group of other than three.
_DECIMAL_COMMA = re.compile(r"[\d.\s']*\d,(\d{1,2}|\d{4,})")
_DECIMAL_POINT = re.compile(r"[\d,]*\.(\d{1,2}|\d{4,})|\d+(,\d{3}){2,}")
_GROUPING = re.compile(r"[\s']")


def parse(text: str) -> list[Launch]:
    """Return the page's launches, or raise a ValueError that says what is wrong with it."""
    if (header := _HEADER.search(text)) is None:
        errors = re.findall(r"==(?:ERROR|WARNING)== *(.*)", text)
        said = f"; ncu said: {errors[-1]:.200}" if errors else ""
        raise ValueError(f"it has no row of column names{said}")
    stream = io.StringIO(text[header.start() :], newline=None)
    lines = (line for line in stream if not line.startswith("=="))
    try:
        table = csv.reader(lines, delimiter=header[1], skipinitialspace=True, strict=True)
        names, *rows = ([cell.strip() for cell in row] for row in table if any(map(str.strip, row)))
    except csv.Error as error:
        raise ValueError(f"it is cut short or damaged ({error})") from None
    if "Metric Name" in names:
        raise ValueError("it is the details page, which leaves out most metrics")
    if not any("__" in name for name in names):
        raise ValueError("none of its columns is a metric")
    if not rows:
        return []
    for number, row in enumerate(rows, 2):
        if len(row) != len(names):
            raise ValueError(f"row {number} has {len(row)} cells, and the first has {len(names)}")
    units, *launches = (dict(zip(names, row, strict=True)) for row in rows)
    if units.get("Kernel Name") != "":
        raise ValueError("its second row does not give the units")
    if not all(row["Kernel Name"] for row in launches):
        raise ValueError("a row after the units has no kernel's name")
    scales = {name: _scale(name, units[name]) for name in names if WANTED.fullmatch(name)}
    has_comma = any(_DECIMAL_COMMA.fullmatch(row[name]) for row in launches for name in scales)
    return [_launch(row, scales, has_comma) for row in launches]


def _launch(row: dict[str, str], scales: dict[str, float], has_comma: bool) -> Launch:
    numbers = {name: _number(row[name], has_comma) for name in scales}
    return Launch(
        name=function_name(row["Kernel Name"]),
        values={name: value * scales[name] for name, value in numbers.items() if value is not None},
        gpu=row.get(GPU_NAME) or None,
        signature=row["Kernel Name"],
        process=row.get("Process Name", ""),
        ranges=" ".join(value for name, value in row.items() if "Start/Stop_Range" in name),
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


def _scale(name: str, unit: str) -> float:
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
