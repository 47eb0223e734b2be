"""Shows a session on GitHub Actions, as annotations on the source and a job summary in Markdown.

Annotations are workflow commands. Users' text in them is escaped, so that it cannot begin another
command.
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
from pytest_kernopt.runs.comparison.cases import ComparedCase
from pytest_kernopt.runs.comparison.charts import charts_of

_ENTRY_POINT = re.compile(
    rb"^(?:def (?:custom_kernel|run_kernel)\b|class ModelNew\b|[^/\n]*\bvoid\s+solve\s*\()", re.M
)

# GitHub shows only this many of a step's annotations of each level.
_PER_LEVEL = 10
_MAX_MESSAGE, _MAX_TITLE = 4000, 200
_ESCAPED_IN_MESSAGE, _ESCAPED_IN_PROPERTY = "%\r\n", "%\r\n:,"
_CAVEATS = (
    "NOT RUN ON A GPU",
    "NOT CHECKED",
    "NO BASELINE",
    "WEAK CHECK",
    "FRAGILE",
    "STALE BINARY",
    "TOO FAST",
)

# GitHub shows nothing of a summary over 1 MiB.
_MAX_SUMMARY_BYTES = 1_000_000
_MAX_ROWS, _MAX_FAILURES = 200, 20
_MAX_CELL, _MAX_LINE, _MAX_FAILURE_TEXT = 150, 400, 4000
_EXIT_STATUSES = {
    0: "passed",
    1: "failed",
    2: "was interrupted",
    4: "could not judge: the command, the problem or the machine is at fault",
    5: "found no test",
}


class Remark(Record, frozen=True):
    """A failure, warning or bottleneck, with the line that it is about if that is known."""

    title: str
    message: str
    # The path is absolute.
    file: str | None = None
    line: int | None = None


class Digest(Record, frozen=True):
    """What a session leaves for `kernopt github` to show."""

    title: str
    # The tests are counted by pytest's word for their outcome.
    counts: dict[str, int]
    blocks: tuple[Table, ...]
    failures: tuple[Remark, ...]
    bottlenecks: tuple[Remark, ...]
    ran_on_gpu: bool
    # These are the timed cases that have baselines.
    compared: tuple[ComparedCase, ...] = ()


def split_place(place: str) -> tuple[Path, int | None]:
    """Split `FILE:LINE` or `FILE` into the file and its line, if it has one."""
    file, _, line = place.rpartition(":")
    return (Path(file), int(line)) if line.isdecimal() else (Path(place), None)


def locate(places: Sequence[str], message: str, traceback: str) -> tuple[Path, int]:
    """Return the file and line that a failure is about, given the places of the kernel's files.

    That is the first line that the message names, or else the traceback's innermost. Where neither
    names one, it is the first place, which defaults to the kernel's entry point.
    """
    files = list(map(split_place, places))
    for text, which in ((message, 0), (traceback, -1)):
        for file, _ in files:
            if lines := _lines_named(file, text):
                return file, lines[which]
    file, line = files[0]
    return file, line or _entry_line(file)


def _lines_named(file: Path, text: str) -> list[int]:
    """Return the file's lines that the text names, as pytest, Python, nvcc and the checks do.

    nvcc's warnings are passed over, since they come before its errors.
    """
    named = rf'(?<![\w.-]){re.escape(file.name)}(?::|\(|"?, line )([0-9]{{1,9}})(?![0-9]|\): warn)'
    return [int(line) for line in re.findall(named, text) if int(line)]


def _entry_line(file: Path) -> int:
    try:
        source = read_source(file)
    except SetupError:
        return 1
    found = _ENTRY_POINT.search(source)
    return source.count(b"\n", 0, found.start()) + 1 if found else 1


@contextlib.contextmanager
def commands_stopped() -> Iterator[None]:
    """Have the runner ignore workflow commands within the block.

    It otherwise obeys any line of a step's output that looks like one, even if a test printed it.
    """
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"\n::{token}::", flush=True)


def annotations_of(digest: Digest, workspace: Path) -> list[str]:
    """Return the workflow commands for a session's failures, caveats and bottlenecks."""
    notes = (note for block in digest.blocks for note in block.notes)
    levels = {
        "error": _one_for_each_line(digest.failures),
        "warning": [Remark("kernopt", note) for note in notes if _is_caveat(note)],
        "notice": digest.bottlenecks,
    }
    return [
        annotation(level, remark, workspace)
        for level, remarks in levels.items()
        for remark in remarks[:_PER_LEVEL]
    ]


def annotation(level: str, remark: Remark, workspace: Path) -> str:
    """Return the workflow command for a remark. It names the file only if the workspace has it."""
    properties = {"title": one_line(remark.title, _MAX_TITLE)}
    file = Path(os.path.realpath(remark.file)) if remark.file else None
    if file is not None and file.is_relative_to(workspace := workspace.resolve()):
        properties.update(file=str(file.relative_to(workspace)), line=str(remark.line or 1))
    pairs = (f"{name}={_escape(text, _ESCAPED_IN_PROPERTY)}" for name, text in properties.items())
    message = "\n".join(map(printable, short(remark.message, _MAX_MESSAGE).splitlines()))
    return f"::{level} {','.join(pairs)}::{_escape(message, _ESCAPED_IN_MESSAGE)}"


def _is_caveat(note: str) -> bool:
    return note.startswith(_CAVEATS) or any(f": {mark}: " in note for mark in GPU_MARKS)


def _one_for_each_line(failures: Sequence[Remark]) -> list[Remark]:
    """Merge the failures that are about the same line.

    A wrong kernel fails on every shape, and would otherwise leave no room for the next kernel.
    """
    by_place: dict[object, list[Remark]] = {}
    for failure in failures:
        place = (failure.file, failure.line) if failure.file else failure.title
        by_place.setdefault(place, []).append(failure)
    merged = []
    for first, *others in by_place.values():
        more = f" and {plural(len(others), 'other')}" if others else ""
        merged.append(first.replace(title=first.title + more))
    return merged


def _escape(text: str, characters: str) -> str:
    return "".join(f"%{ord(char):02X}" if char in characters else char for char in text)


def describe_status(status: int) -> str:
    """Return pytest's exit status in words that can follow "kernopt"."""
    return _EXIT_STATUSES.get(status, f"ended with status {status}")


def render_summary(status: int, digest: Digest | None, last_output: str) -> str:
    """Return the job summary. It shows `last_output` if no test's failure explains the status."""
    kept, left = [], _MAX_SUMMARY_BYTES
    for block in _summary_blocks(status, digest, last_output):
        size = len(block.encode("utf-8", "backslashreplace"))
        if size <= left:
            kept.append(block)
            left -= size
        else:
            kept.append("A part that is too long is in the job's log.")
    return markdown.document(*kept)


def _summary_blocks(status: int, digest: Digest | None, last_output: str) -> Iterator[str]:
    passed_without_gpu = status == 0 and digest and digest.blocks and not digest.ran_on_gpu
    yield f"## kernopt {describe_status(status)}{', with no GPU' if passed_without_gpu else ''}"
    if digest is not None and digest.counts:
        counts = ", ".join(f"{count} {outcome}" for outcome, count in digest.counts.items())
        yield f"{markdown.code(digest.title)}: {counts}"
    if status != 0 and not (digest and digest.failures):
        yield _output_block(last_output)
    if digest is None:
        return
    for failure in digest.failures[:_MAX_FAILURES]:
        yield f"### {markdown.code(one_line(failure.title, _MAX_LINE))}"
        yield _output_block(failure.message)
    if (more := len(digest.failures) - _MAX_FAILURES) > 0:
        yield f"{more} more failures are in the job's log."
    for table in reversed(digest.blocks):  # The verdicts are last, and belong at the page's top.
        yield from _table_blocks(table)
    yield from charts_of(digest.compared)


def _table_blocks(table: Table) -> Iterator[str]:
    rows = [[markdown.code(short(cell, _MAX_CELL)) for cell in row] for row in table.rows]
    if rows:
        header, *body = rows
        # Regressions go first, so that they are not among the rows that are cut.
        body.sort(key=lambda row: row[-1] != markdown.code("REGRESSED"))
        yield markdown.table(header, body[:_MAX_ROWS])
        if len(body) > _MAX_ROWS:
            yield f"{len(body) - _MAX_ROWS} more rows are in the job's log."
    notes = list(table.notes)
    if len(notes) > _MAX_ROWS:
        notes[_MAX_ROWS // 2 : -_MAX_ROWS // 2] = [f"[{len(notes) - _MAX_ROWS} more lines]"]
    if notes:
        yield markdown.block(printable(short(note, _MAX_LINE)) for note in notes)


def _output_block(text: str) -> str:
    return markdown.block(map(printable, short(text, _MAX_FAILURE_TEXT).splitlines()))
