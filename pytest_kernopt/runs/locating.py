"""Which line of a kernel's file a failure is about."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.sources import read_source

_ENTRY = re.compile(
    rb"^(?:def (?:custom_kernel|run_kernel)\b|class ModelNew\b|[^/\n]*\bvoid\s+solve\s*\()", re.M
)


def split_place(place: str) -> tuple[Path, int | None]:
    file, _, line = place.rpartition(":")
    return (Path(file), int(line)) if line.isdecimal() else (Path(place), None)


def locate(places: Sequence[str], message: str, traceback: str) -> tuple[Path, int]:
    """The line that the message names, else the traceback's innermost, else the first of all."""
    files = list(map(split_place, places))
    for text, which in ((message, 0), (traceback, -1)):
        for file, _ in files:
            if lines := _lines_named(file, text):
                return file, lines[which]
    file, line = files[0]
    return file, line or _entry_line(file)


def _lines_named(file: Path, text: str) -> list[int]:
    """As pytest, Python, nvcc and the checks write them. nvcc's warnings come before its errors."""
    named = rf'(?<![\w.-]){re.escape(file.name)}(?::|\(|"?, line )([0-9]{{1,9}})(?![0-9]|\): warn)'
    return [int(line) for line in re.findall(named, text) if int(line)]


def _entry_line(file: Path) -> int:
    try:
        source = read_source(file)
    except SetupError:
        return 1
    return source.count(b"\n", 0, found.start()) + 1 if (found := _ENTRY.search(source)) else 1
