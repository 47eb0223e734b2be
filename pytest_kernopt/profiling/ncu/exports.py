"""Reads what `ncu --csv` prints, which is the raw page or the details page."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from pytest_kernopt.profiling.ncu import details_page, raw_page
from pytest_kernopt.profiling.ncu.cells import PrintedLaunch, to_launches
from pytest_kernopt.profiling.ncu.metrics import MAX_LAUNCHES, Launch

_HEADER = re.compile(r"([,;\t]) *\"?Kernel Name\b")
_COMPLAINT = re.compile(r"==(?:ERROR|WARNING)== *(.*)")


class TooManyLaunches(Exception):
    """The export has more launches than are read."""


def parse(lines: Iterable[str]) -> list[Launch]:
    """Return the page's launches, or raise a ValueError that says what is wrong with it.

    It reads no further than the first launch that is too many.
    """
    rows = _rows(iter(lines))
    try:
        names = next(rows)
        read_page = details_page.read if "Metric Name" in names else raw_page.read
        printed: list[PrintedLaunch] = list(
            itertools.islice(read_page(names, rows), MAX_LAUNCHES + 1)
        )
    except csv.Error as error:
        raise ValueError(f"it is cut short or damaged ({error})") from None
    if len(printed) > MAX_LAUNCHES:
        raise TooManyLaunches
    return to_launches(printed)


def _rows(lines: Iterator[str]) -> Iterator[list[str]]:
    """Yield the rows from the column names on. The program's output and ncu's may come first."""
    said = ""
    for line in lines:
        if header := _HEADER.search(line):
            break
        if complaint := _COMPLAINT.search(line):
            said = f"; ncu said: {complaint[1]:.200}"
    else:
        raise ValueError(f"it has no row of column names{said}")
    table = (one for one in itertools.chain([line], lines) if not one.startswith("=="))
    for row in csv.reader(table, delimiter=header[1], skipinitialspace=True, strict=True):
        if any(cells := list(map(str.strip, row))):
            yield cells
