"""Figures and tables as plain text."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """The first row is the header."""

    rows: tuple[tuple[str, ...], ...] = ()
    notes: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        return [*(align([list(row) for row in self.rows]) if self.rows else ()), *self.notes]


def format_us(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= scale:
            return f"{microseconds / scale:.2f} {unit}"
    return f"{microseconds:.2f} us"


def format_rate(achieved: float, peak: float, unit: str) -> str:
    prefix, scale = ("T", 1e12) if peak >= 1e13 else ("G", 1e9)
    digits = 0 if achieved >= 100 * scale else 1
    return f"{achieved / scale:,.{digits}f} of {peak / scale:,.0f} {prefix}{unit}"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def align(rows: list[list[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
