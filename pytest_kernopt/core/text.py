"""Making names, and text from a report or the web, fit to print.

Figures and tables as plain text.
"""

import itertools
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

_NAME_WIDTH = 40


def one_line(text: str, max_length: int) -> str:
    return short(" ".join(printable(text).split()), max_length)


def printable(text: str) -> str:
    """Without line breaks or the control characters that would steer a terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def short(text: str, width: int = _NAME_WIDTH) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def short_apart(names: Sequence[str]) -> list[str]:
    """Shortened, so that instances of one template still show where they differ."""
    shortened = []
    for name in names:
        template, _, arguments = name.partition("<")
        words = _words(arguments)
        alike = [each for each in names if each != name and short(each) == short(name)]
        shared = min((_shared(words, _words(each.partition("<")[2])) for each in alike), default=0)
        apart = (
            f"{short(template, _NAME_WIDTH // 2)}<{'...' * bool(shared)}{''.join(words[shared:])}"
        )
        shortened.append(short(apart if alike and arguments else name))
    return shortened


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|.", text)


def _shared(one: Sequence[str], other: Sequence[str]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def function_name(signature: str) -> str:
    """As ncu_report gives it: no return type, namespace, template arguments or parameters."""
    name, depth = "", 0
    for each in signature.replace("(anonymous namespace)", ""):
        if each == "(" and not depth:
            break
        depth += (each == "<") - (each == ">")
        name += each * (not depth and each != ">")
    return re.split(r"::|\s", name.strip())[-1] or signature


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
