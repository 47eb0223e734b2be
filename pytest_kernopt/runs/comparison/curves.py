"""What a plot of cases shows: its panels, the dimension that varies, and the figure to draw."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_kernopt.runs.comparison.cases import ComparedCase

MOST_PANELS = 12
LIMIT = "the hardware's limit"


class Quantity(NamedTuple):
    """The field of `Figures` that a panel shows, with its unit and the hardware's limit."""

    field: str
    unit: str
    peak: float | None


def panels_of(cases: Sequence[ComparedCase]) -> dict[str, list[ComparedCase]]:
    """Group the cases by their test, and by those of its words that vary, such as a dtype."""
    panels: dict[str, list[ComparedCase]] = {}
    for test in dict.fromkeys(case.test for case in cases):
        own = [case for case in cases if case.test == test]
        varying = varying_dimensions(own)
        words = [name for name in varying if not _is_a_size(own, name)]
        for case in own:
            apart = (f"{name}={case.dimensions.get(name)}" for name in words if words != varying)
            panels.setdefault(", ".join([test, *apart]), []).append(case)
    return panels


def quantity_of(cases: Sequence[ComparedCase]) -> Quantity:
    """Return the first of TFLOP/s, GB/s and the time that every case has."""
    for field, unit in (("tflops", "TFLOP/s"), ("gb_per_s", "GB/s")):
        if all(getattr(case.compared.implementations[0], field) for case in cases):
            peaks = (getattr(case.compared, f"peak_{field}") for case in cases)
            return Quantity(field, unit, max(filter(None, peaks), default=None))
    return Quantity("median_us", "median time, µs", None)


def size_that_varies(cases: Sequence[ComparedCase]) -> str | None:
    """Return the dimension over which the cases make a curve, if it alone tells them apart."""
    varying = varying_dimensions(cases)
    return varying[0] if len(varying) == 1 and _is_a_size(cases, varying[0]) else None


def varying_dimensions(cases: Sequence[ComparedCase]) -> list[str]:
    names = dict.fromkeys(name for case in cases for name in case.dimensions)
    return [name for name in names if len({case.dimensions.get(name) for case in cases}) > 1]


def _is_a_size(cases: Sequence[ComparedCase], name: str) -> bool:
    return all(type(case.dimensions.get(name)) in (int, float) for case in cases)
