"""Workflow commands. Users' text in them is escaped, so that it cannot begin another.

What a session leaves for `kernopt github` to show.

Which line of a kernel's file a failure is about.

The job summary, in Markdown.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_kernopt.core import markdown
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import GPU_MARKS, Record
from pytest_kernopt.core.sources import read_source
from pytest_kernopt.core.text import Table, one_line, plural, printable, short

_ENTRY = re.compile(
    rb"^(?:def (?:custom_kernel|run_kernel)\b|class ModelNew\b|[^/\n]*\bvoid\s+solve\s*\()", re.M
)


# GitHub drops a step's others.
_PER_LEVEL = 10
_MAX_MESSAGE, _MAX_TITLE = 4000, 200
_IN_DATA, _IN_PROPERTIES = "%\r\n", "%\r\n:,"
_CAVEATS = (
    "NOT RUN ON A GPU",
    "NOT CHECKED",
    "NO BASELINE",
    "WEAK CHECK",
    "STALE BINARY",
    "TOO FAST",
)
_MARKS = [f": {mark}: " for mark in GPU_MARKS]


# GitHub shows nothing of a summary over 1 MiB.
MAX_BYTES = 1_000_000
_MAX_ROWS, _MAX_FAILURES = 200, 20
_MAX_CELL, _MAX_LINE, _MAX_FAILURE_TEXT = 150, 400, 4000
_VERDICTS = {
    0: "passed",
    1: "failed",
    2: "was interrupted",
    4: "could not judge: the command, the problem or the machine is at fault",
    5: "found no test",
}


class Remark(Record, frozen=True):
    title: str
    message: str
    # An absolute path.
    file: str | None = None
    line: int | None = None


class Digest(Record, frozen=True):
    title: str
    # Of tests, by pytest's word for their outcome.
    counts: dict[str, int]
    blocks: tuple[Table, ...]
    failures: tuple[Remark, ...]
    bottlenecks: tuple[Remark, ...]
    ran_on_gpu: bool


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


@contextlib.contextmanager
def commands_stopped() -> Iterator[None]:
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
        first.replace(title=f"{first.title} and {plural(len(others), 'other')}")
        if others
        else first
        for first, *others in by_place.values()
    ]


def _escape(text: str, characters: str) -> str:
    return "".join(f"%{ord(each):02X}" if each in characters else each for each in text)


def describe_status(status: int) -> str:
    return _VERDICTS.get(status, f"ended with status {status}")


def render_summary(status: int, digest: Digest | None, last_output: str) -> str:
    kept, left = [], MAX_BYTES
    for block in _blocks(status, digest, last_output):
        size = len(block.encode("utf-8", "backslashreplace"))
        kept.append(block if size <= left else "A part that is too long is in the job's log.")
        left -= size * (size <= left)
    return markdown.document(*kept)


def _blocks(status: int, digest: Digest | None, last_output: str) -> Iterator[str]:
    caveat = ", with no GPU" if digest and digest.blocks and not digest.ran_on_gpu else ""
    yield f"## kernopt {describe_status(status)}{caveat * (status == 0)}"
    if digest is not None and digest.counts:
        counts = ", ".join(f"{count} {outcome}" for outcome, count in digest.counts.items())
        yield f"{markdown.code(digest.title)}: {counts}"
    if status != 0 and not (digest and digest.failures):
        yield _text(last_output)
    if digest is None:
        return
    for failure in digest.failures[:_MAX_FAILURES]:
        yield f"### {markdown.code(one_line(failure.title, _MAX_LINE))}"
        yield _text(failure.message)
    if (more := len(digest.failures) - _MAX_FAILURES) > 0:
        yield f"{more} more failures are in the job's log."
    for table in reversed(digest.blocks):  # The verdicts first: a page is read from its top.
        yield from _table(table)


def _table(table: Table) -> Iterator[str]:
    rows = [[markdown.code(short(cell, _MAX_CELL)) for cell in row] for row in table.rows]
    if rows:
        header, *body = rows
        # What is cut should not be what failed.
        body.sort(key=lambda row: row[-1] != markdown.code("REGRESSED"))
        yield markdown.table(header, body[:_MAX_ROWS])
        if len(body) > _MAX_ROWS:
            yield f"{len(body) - _MAX_ROWS} more rows are in the job's log."
    notes = list(table.notes)
    if len(notes) > _MAX_ROWS:
        notes[_MAX_ROWS // 2 : -_MAX_ROWS // 2] = [f"[{len(notes) - _MAX_ROWS} more lines]"]
    if notes:
        yield markdown.block(printable(short(note, _MAX_LINE)) for note in notes)


def _text(text: str) -> str:
    return markdown.block(map(printable, short(text, _MAX_FAILURE_TEXT).splitlines()))
