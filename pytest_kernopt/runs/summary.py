"""The job summary, in Markdown."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_kernopt.core import markdown
from pytest_kernopt.core.formatting import Table
from pytest_kernopt.core.text import one_line, printable, short
from pytest_kernopt.runs.digest import Digest

# GitHub shows nothing of a summary over 1 MiB.
MAX_BYTES = 1_000_000
_MAX_ROWS, _MAX_FAILURES = 200, 20
_MAX_CELL, _MAX_LINE, _MAX_MESSAGE = 150, 400, 4000
_VERDICTS = {
    0: "passed",
    1: "failed",
    2: "was interrupted",
    4: "could not judge: the command, the problem or the machine is at fault",
    5: "found no test",
}


def verdict(status: int) -> str:
    return _VERDICTS.get(status, f"ended with status {status}")


def render(status: int, digest: Digest | None, last_output: str) -> str:
    kept, left = [], MAX_BYTES
    for block in _blocks(status, digest, last_output):
        size = len(block.encode("utf-8", "backslashreplace"))
        kept.append(block if size <= left else "A part that is too long is in the job's log.")
        left -= size * (size <= left)
    return markdown.document(*kept)


def _blocks(status: int, digest: Digest | None, last_output: str) -> Iterator[str]:
    caveat = ", with no GPU" if digest and digest.blocks and not digest.ran_on_gpu else ""
    yield f"## kernopt {verdict(status)}{caveat * (status == 0)}"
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
    return markdown.block(map(printable, short(text, _MAX_MESSAGE).splitlines()))
