"""The entries: one Markdown page each, at reference/BACKEND/TAG.md."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from pathlib import Path

REFERENCE = Path(__file__).parent


@dataclass(frozen=True)
class Entry:
    # BACKEND/TAG
    name: str
    tag: str
    title: str
    applies: str
    url: str
    text: str


@functools.cache
def all_entries() -> dict[str, Entry]:
    entries = map(_read, sorted(REFERENCE.glob("*/*.md")))
    return {entry.name: entry for entry in entries}


def folders_for(backend: str) -> tuple[str, ...]:
    """A CUTLASS kernel is a CUDA kernel too."""
    return (backend, "cuda") if backend == "cutlass" else (backend,)


def _read(path: Path) -> Entry:
    text = path.read_text("utf-8")
    sections = dict(re.findall(r"^## ([^\n]+)\n(.*?)(?=^## |\Z)", text, re.MULTILINE | re.DOTALL))
    return Entry(
        name=f"{path.parent.name}/{path.stem}",
        tag=path.stem,
        title=text.partition("\n")[0].removeprefix("# "),
        applies=" ".join(sections["When it applies"].split()),
        url=sections["Official page"].strip("<>\n"),
        text=text,
    )
