"""Markdown in which users' text stays text: it goes in code spans and code blocks."""

import re
from collections.abc import Iterable, Sequence

from pytest_kernopt.core.text import one_line

_MAX_SPAN = 2000


def document(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def section(title: str, lines: Sequence[str]) -> list[str]:
    return [f"## {title}", block(lines)] if lines else []


def block(lines: Iterable[str], language: str = "text") -> str:
    text = "\n".join(lines)
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def code(text: object) -> str:
    line = one_line(str(text), _MAX_SPAN)
    fence, pad = _fence(line, 1), " " * ("`" in line)
    return f"{fence}{pad}{line}{pad}{fence}" if line else "-"


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown: pass users' text through `code`."""
    lines = (header, ["---"] * len(header), *rows)
    cells = (" | ".join(cell.replace("|", r"\|") for cell in line) for line in lines)
    return "\n".join(f"| {line} |" for line in cells)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
