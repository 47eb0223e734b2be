"""The entries: one Markdown page each, at reference/BACKEND/TAG.md.

What to try for a finding, from reference/advice.yml.

Searching the knowledge base, with SQLite's full-text index.
"""

import contextlib
import functools
import re
import sqlite3
from pathlib import Path

import yaml

from pytest_kernopt.backends.languages import backend_names, languages
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Change, Record

REFERENCE = Path(__file__).parent


_FILLERS = re.compile(
    "an?|and|are|be|can|do|does|for|from|get|how|i|in|is|it|kernels?|make|my|of|on|or|the|too?|"
    "use|using|what|when|why|with"
)
_CREATE = "create virtual table entries using fts5(name, title, applies, text, tokenize=porter)"
_SELECT = "select name from entries(?) order by bm25(entries, 8, 6, 3, 1)"


class Entry(Record, frozen=True):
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
    return languages()[backend].advice_folders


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


def changes_for(finding: str, kind: str, backend: str) -> tuple[Change, ...]:
    folders = folders_for(backend)
    keys = [(folder, key) for key in (f"{finding}/{kind}", finding) for folder in folders]
    advice = next(
        advice_table()[folder][key] for folder, key in keys if key in advice_table()[folder]
    )
    return tuple(Change(tag, text, _entry(tag, folders)) for tag, text in advice.items())


def entries_for(finding: str, backend: str) -> list[str]:
    """For all of its kinds, the general one first. Empty if there is no such finding."""
    keys = (key.partition("/") for folder in folders_for(backend) for key in advice_table()[folder])
    kinds = sorted({kind for id, _, kind in keys if id == finding})
    return [change.entry for kind in kinds for change in changes_for(finding, kind, backend)]


@functools.cache
def advice_table() -> dict[str, dict[str, dict[str, str]]]:
    return dict(yaml.safe_load((REFERENCE / "advice.yml").read_bytes()))


def _entry(tag: str, folders: tuple[str, ...]) -> str:
    return next(name for folder in folders if (name := f"{folder}/{tag}") in all_entries())


def backend_in(query: str) -> str | None:
    words = query.casefold().replace("cute", "cutlass")
    return next(
        (each for each in reversed(backend_names()) if re.search(rf"\b{each}\b", words)), None
    )


def named_in(query: str) -> list[Entry]:
    """The entries, if the query is nothing but their names."""
    names = [each.removesuffix(".md") for each in re.split(r"[,\s]+", query) if each]
    entries = all_entries()
    return [entries[name] for name in names] if entries.keys() >= {*names} else []


def search(query: str, backend: str | None, most: int) -> list[Entry]:
    """Best first. A finding's id gives the entries that are advised for it."""
    if named := named_in(query):
        return named
    entries = all_entries()
    words = [word for word in re.findall(r"\w+", query.casefold()) if not _FILLERS.fullmatch(word)]
    words = [word for word in words if word != backend] or words
    if not words:
        return []
    backends = (
        [backend] if backend else sorted(backend_names(), key=lambda name: len(folders_for(name)))
    )
    advised = [entries[name] for each in backends for name in entries_for("_".join(words), each)]
    if advised:
        return list(dict.fromkeys(advised))[:most]
    folders = folders_for(backend) if backend else backend_names()
    rows = [
        (each.name, each.title, each.applies, each.text)
        for each in entries.values()
        if each.name.startswith(folders)
    ]
    with contextlib.closing(sqlite3.connect(":memory:")) as index:
        try:
            index.execute(_CREATE)
        except sqlite3.OperationalError as error:
            raise SetupError(f"this Python's SQLite has no FTS5 ({error}). Use another.") from None
        index.executemany("insert into entries values (?, ?, ?, ?)", rows)
        found = index.execute(_SELECT, [" OR ".join(f'"{word}"' for word in words)])
        return [entries[name] for (name,) in found.fetchmany(most)]
