"""The timed cases that are compared, from a session, a stored run or pytest-benchmark's file."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from pytest_kernopt.core import files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.figures import CANDIDATE, Figures, figures_of
from pytest_kernopt.core.records import (
    REFERENCE,
    CaseRecord,
    Record,
    TestRecord,
    from_plain,
    to_plain,
)

_KEY = "comparison"


class Compared(Record, frozen=True):
    """What pytest-benchmark's file keeps of a case's implementations."""

    implementations: tuple[Figures, ...]
    peak_tflops: float | None = None
    peak_gb_per_s: float | None = None


class ComparedCase(Record, frozen=True):
    """A timed case, with the candidate's figures first."""

    label: str
    dimensions: dict[str, Any]
    compared: Compared
    # This is set if the session has several kernels.
    kernel: str | None = None

    @property
    def test(self) -> str:
        """Its label without the parameters, which the cases of one curve share."""
        function, _, rest = self.label.partition("[")
        return function + rest.rpartition("]")[2] + (f" of {self.kernel}" if self.kernel else "")


def extra_info(case: CaseRecord) -> dict[str, Any]:
    """Return what a case adds to its row in pytest-benchmark's file."""
    return {_KEY: to_plain(_compared(case))}


def of_tests(tests: Iterable[TestRecord]) -> list[ComparedCase]:
    return [
        ComparedCase(case.label(test.name_in_file), _dimensions(case.shape), _compared(case))
        for test in tests
        for case in test.cases
        if case.timing and test.status == "passed"
    ]


def of_rows(rows: Sequence[Any], medians_us: Iterable[float]) -> list[ComparedCase]:
    """Return the cases of pytest-benchmark's rows. Like-named tests are told apart by file."""
    files: dict[str, set[str]] = {}
    for row in rows:
        files.setdefault(row.name.partition("[")[0], set()).add(row.fullname.partition("::")[0])
    cases = []
    for row, median_us in zip(rows, medians_us, strict=True):
        label = row.fullname if len(files[row.name.partition("[")[0]]) > 1 else row.name
        dimensions = _dimensions(row.params or {})
        compared = _in_row(row.extra_info, median_us)
        cases.append(ComparedCase(label, dimensions, compared, dimensions.get("kernel")))
    return cases


def _in_row(info: Mapping[str, Any], median_us: float) -> Compared:
    """Return a row's figures. One that an older release wrote has only medians."""
    if _KEY in info:
        return from_plain(Compared, info[_KEY])
    found = [Figures(CANDIDATE, median_us)]
    if reference_us := from_plain(float, info.get("reference_median_us") or 0.0):
        found.append(Figures(REFERENCE, reference_us, speedup=reference_us / median_us))
    return Compared(tuple(found))


class _Statistics(msgspec.Struct):
    median: float


class _Row(msgspec.Struct):
    name: str
    stats: _Statistics
    fullname: str = ""
    params: dict[str, Any] | None = None
    extra_info: dict[str, Any] = {}


class _File(msgspec.Struct):
    benchmarks: list[_Row]


def read_benchmark_file(path: Path) -> list[ComparedCase]:
    """Read the file of `--benchmark-json` or `--benchmark-save`."""
    content = files.read_limited(path, files.MAX_BYTES)
    try:
        rows = from_plain(_File, json.loads(content)).benchmarks
        cases = of_rows(rows, (1e6 * row.stats.median for row in rows))
        if not all(case.compared.implementations for case in cases):
            raise ValueError("a case has no time")
    except (ValueError, RecursionError) as error:
        raise SetupError(
            f"{path} cannot be read: {error}. Give a file of --benchmark-json."
        ) from None
    if not cases:
        raise SetupError(f"{path} holds no benchmark. See that a test calls benchmark().")
    return cases


def _compared(case: CaseRecord) -> Compared:
    flops, nbytes = (
        (case.work.peak_flops_per_s, case.work.peak_bytes_per_s) if case.work else (0, 0)
    )
    return Compared(
        tuple(figures_of(case)), flops / 1e12 if flops else None, nbytes / 1e9 if nbytes else None
    )


def _dimensions(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters as numbers and words. A shape's stand among them already."""
    return {
        key: value if isinstance(value, (int, float)) else str(value)
        for key, value in params.items()
        if key != "seed" and not isinstance(value, dict)
    }
