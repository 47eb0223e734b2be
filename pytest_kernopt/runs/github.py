"""Workflow commands. Users' text in them is escaped, so that it cannot begin another."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_kernopt.core.formatting import plural
from pytest_kernopt.core.records import GPU_MARKS
from pytest_kernopt.core.text import one_line, printable, short
from pytest_kernopt.runs.digest import Digest, Remark

# GitHub drops a step's others.
_PER_LEVEL = 10
_MAX_MESSAGE, _MAX_TITLE = 4000, 200
_IN_DATA, _IN_PROPERTIES = "%\r\n", "%\r\n:,"
_CAVEATS = ("NOT RUN ON A GPU", "NOT CHECKED", "NO BASELINE", "WEAK CHECK", "TOO FAST")
_MARKS = [f": {mark}: " for mark in GPU_MARKS]


@contextlib.contextmanager
def stopped() -> Iterator[None]:
    """The runner obeys any line of a step's output that looks like a command, a test's too."""
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"\n::{token}::", flush=True)


def annotations_of(digest: Digest, workspace: Path) -> list[str]:
    notes = (note for block in digest.blocks for note in block.notes)
    caveats = [n for n in notes if n.startswith(_CAVEATS) or any(mark in n for mark in _MARKS)]
    levels = {
        "error": _one_for_each_line(digest.failures),
        "warning": [Remark("kernopt", caveat) for caveat in caveats],
        "notice": digest.bottlenecks,
    }
    return [
        annotation(level, remark, workspace)
        for level, remarks in levels.items()
        for remark in remarks[:_PER_LEVEL]
    ]


def annotation(level: str, remark: Remark, workspace: Path) -> str:
    properties = {"title": one_line(remark.title, _MAX_TITLE)}
    file = Path(os.path.realpath(remark.file)) if remark.file else None
    if file is not None and file.is_relative_to(workspace := workspace.resolve()):
        properties.update(file=str(file.relative_to(workspace)), line=str(remark.line or 1))
    listed = ",".join(
        f"{name}={_escape(text, _IN_PROPERTIES)}" for name, text in properties.items()
    )
    message = "\n".join(map(printable, short(remark.message, _MAX_MESSAGE).splitlines()))
    return f"::{level} {listed}::{_escape(message, _IN_DATA)}"


def _one_for_each_line(failures: Sequence[Remark]) -> list[Remark]:
    """A wrong kernel fails on every shape, and would leave no room for the next."""
    by_place: dict[object, list[Remark]] = {}
    for each in failures:
        by_place.setdefault((each.file, each.line) if each.file else each.title, []).append(each)
    return [
        dataclasses.replace(first, title=f"{first.title} and {plural(len(others), 'other')}")
        if others
        else first
        for first, *others in by_place.values()
    ]


def _escape(text: str, characters: str) -> str:
    return "".join(f"%{ord(each):02X}" if each in characters else each for each in text)
