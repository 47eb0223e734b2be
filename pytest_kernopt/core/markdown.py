"""Markdown in which users' text stays text: it goes in code spans and code blocks."""

import re
from collections.abc import Iterable, Sequence

from pytest_kernopt.core.text import one_line

_MAX_SPAN = 2000


def document(*blocks: str) -> str:
    """Join the blocks that are not empty into one document."""
    return "\n\n".join(filter(None, blocks)) + "\n"


def section(title: str, lines: Sequence[str]) -> list[str]:
    """Return a heading and a code block of the lines, or nothing if there are no lines."""
    return [f"## {title}", block(lines)] if lines else []


def block(lines: Iterable[str], language: str = "text") -> str:
    """Return a code block whose fence is longer than any run of backticks in the lines."""
    text = "\n".join(lines)
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def code(text: object) -> str:
    """Return the text as a code span on one line, or a dash if it is empty."""
    line = one_line(str(text), _MAX_SPAN)
    fence = _fence(line, 1)
    pad = " " if "`" in line else ""
    return f"{fence}{pad}{line}{pad}{fence}" if line else "-"


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table. Its cells are Markdown, so pass users' text through `code`."""
    lines = (header, ["---"] * len(header), *rows)
    cells = (" | ".join(cell.replace("|", r"\|") for cell in line) for line in lines)
    return "\n".join(f"| {line} |" for line in cells)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
