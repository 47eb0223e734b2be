"""Reads the table of `ncu --page raw --csv`: names, then units, then a row for each launch."""

from collections.abc import Iterable, Iterator, Sequence

from pytest_kernopt.profiling.ncu.cells import Cell, PrintedLaunch, facts_in, scale_of
from pytest_kernopt.profiling.ncu.metrics import WANTED

OPTIONS = ("--page=raw", "--csv", "--print-units=base")


def read(names: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[PrintedLaunch]:
    if not any("__" in name for name in names):
        raise ValueError("none of its columns is a metric")
    scales: dict[str, float] = {}
    for number, cells in enumerate(rows, 2):
        if len(cells) != len(names):
            raise ValueError(f"row {number} has {len(cells)} cells, and the first has {len(names)}")
        row = dict(zip(names, cells, strict=True))
        if number > 2:
            yield PrintedLaunch(
                facts_in(row), {name: Cell(row[name], scales[name]) for name in scales}
            )
        elif row.get("Kernel Name") == "":
            scales = {name: scale_of(name, row[name]) for name in names if WANTED.fullmatch(name)}
        else:
            raise ValueError("its second row does not give the units")
