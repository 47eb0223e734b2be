"""One kernel launch as a report has it."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_kernopt.profiling.ncu.metrics import Metric


class Missing(Exception):
    """The report lacks a metric, so whatever needs it cannot be told."""


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    text: str | None
    near: str | None
    # Summed over the line's instructions. extract.py names them.
    counts: dict[str, float]


@dataclass(frozen=True)
class Launch:
    name: str
    # In nanoseconds, bytes, hertz and percent.
    values: dict[str, float]
    gpu: str | None = None
    # Whatever else tells where it came from: its full signature, its process, its NVTX ranges.
    signature: str = ""
    process: str = ""
    ranges: str = ""
    lines: tuple[SourceLine, ...] = ()

    def __getitem__(self, metric: Metric) -> float:
        if (value := self.get(metric)) is None:
            raise Missing(metric[0])
        return value

    def get(self, metric: Metric) -> float | None:
        return next((self.values[name] for name in metric if name in self.values), None)

    def named(self, *metrics: Metric) -> dict[str, float]:
        """Those that the report has, by the names that it gives them."""
        found = (next((n for n in metric if n in self.values), None) for metric in metrics)
        return {name: self.values[name] for name in found if name}
