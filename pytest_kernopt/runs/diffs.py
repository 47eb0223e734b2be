"""What changed between two versions, as lines to show."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from pytest_kernopt.core.cpp_text import as_utf8
from pytest_kernopt.core.sources import Sources

# difflib's time grows with the square of the length.
MAX_LINES_COMPARED, MAX_LINES_SHOWN = 5000, 1000
_MAX_LINE = 500
_KINDS = {"+": "added", "-": "removed", "@": "place"}


class Line(NamedTuple):
    kind: str
    text: str


def between(before: Sources | None, after: Sources) -> list[Line]:
    lines = list(itertools.islice(_lines(before, after), MAX_LINES_SHOWN + 1))
    if len(lines) > MAX_LINES_SHOWN:
        lines[-1] = Line("file", f"cut at {MAX_LINES_SHOWN:,} lines")
    return lines


def _lines(before: Sources | None, after: Sources) -> Iterator[Line]:
    main = next(iter(after.files))
    old, new = _texts(before, main), _texts(after, main)
    for name in new | old:
        first, second = old.get(name, []), new.get(name, [])
        if first == second:
            continue
        yield Line("file", name)
        if before is None:
            yield from (Line("same", text[:_MAX_LINE]) for text in second)
        elif max(len(first), len(second)) > MAX_LINES_COMPARED:
            yield Line(
                "place", f"changed; not compared, as it is over {MAX_LINES_COMPARED:,} lines"
            )
        else:
            body = itertools.islice(difflib.unified_diff(first, second, lineterm=""), 2, None)
            yield from (Line(_KINDS.get(text[0], "same"), text[:_MAX_LINE]) for text in body)


def _texts(sources: Sources | None, main: str) -> dict[str, list[str]]:
    """The first file goes by `main`, as each snapshot gives it another name."""
    return {
        name if position else main: as_utf8(content).decode("utf-8", "replace").splitlines()
        for position, (name, content) in enumerate(sources.files.items() if sources else ())
    }
