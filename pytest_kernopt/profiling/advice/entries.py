"""Reads and searches the knowledge base.

Each entry is a Markdown page at BACKEND/TAG.md in this folder, and advice.yml says which entries to
try for a finding. The search uses SQLite's full-text index.
"""

import contextlib
import functools
import re
import sqlite3
from pathlib import Path

import yaml

from pytest_kernopt.backends.languages import backend_names, languages
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Record

MAX_QUERY = 500
_FOLDER = Path(__file__).parent
_STOP_WORDS = re.compile(
    "an?|and|are|be|can|do|does|for|from|get|how|i|in|is|it|kernels?|make|my|of|on|or|the|too?|"
    "use|using|what|when|why|with"
)
_CREATE = "create virtual table entries using fts5(name, title, applies, text, tokenize=porter)"
_SELECT = "select name from entries(?) order by bm25(entries, 8, 6, 3, 1)"


class Entry(Record, frozen=True):
    """A page of the knowledge base."""

    # The name has the form BACKEND/TAG.
    name: str
    tag: str
    title: str
    applies: str
    url: str
    text: str


@functools.cache
def all_entries() -> dict[str, Entry]:
    entries = map(_read_entry, sorted(_FOLDER.glob("*/*.md")))
    return {entry.name: entry for entry in entries}


def _folders_for(backend: str) -> tuple[str, ...]:
    return languages()[backend].advice_folders


def _read_entry(path: Path) -> Entry:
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


@functools.cache
def advice_table() -> dict[str, dict[str, dict[str, str]]]:
    """Return advice.yml, which maps a table, then a finding, then a tag to the advice."""
    return dict(yaml.safe_load((_FOLDER / "advice.yml").read_bytes()))


def entry_name(tag: str, language: str) -> str:
    """Return the name of the language's entry for a tag, or "" if it has none."""
    names = (f"{folder}/{tag}" for folder in _folders_for(language))
    return next((name for name in names if name in all_entries()), "")


def _advised_for(finding: str, backend: str) -> list[str]:
    """Return the names of the entries for all kinds of a finding, the general kind first.

    The list is empty if there is no such finding.
    """
    tables = [advice_table()[name] for name in languages()[backend].advice_tables]
    keys = sorted({key for table in tables for key in table if key.partition("/")[0] == finding})
    advice = (advice for key in keys for table in tables for advice in table.get(key, ()))
    return [entry_name(key.split()[0], backend) for key in advice]


def backend_in(query: str) -> str | None:
    """Return the backend that the query mentions, if any."""
    words = query.casefold().replace("cute", "cutlass")
    named = [name for name in backend_names() if re.search(rf"\b{name}\b", words)]
    return named[-1] if named else None


def named_in(query: str) -> list[Entry]:
    """Return the entries that the query names, if it consists of nothing but their names."""
    names = [word.removesuffix(".md") for word in re.split(r"[,\s]+", query) if word]
    entries = all_entries()
    return [entries[name] for name in names] if entries.keys() >= set(names) else []


def search(query: str, backend: str | None, most: int) -> list[Entry]:
    """Return the entries that match, best first. A finding's id gives those advised for it."""
    if named := named_in(query):
        return named
    entries = all_entries()
    words = [
        word for word in re.findall(r"\w+", query.casefold()) if not _STOP_WORDS.fullmatch(word)
    ]
    words = [word for word in words if word != backend] or words
    if not words:
        return []
    general_first = sorted(backend_names(), key=lambda name: len(_folders_for(name)))
    advised: list[Entry] = []
    for language in [backend] if backend else general_first:
        advised += (entries[name] for name in _advised_for("_".join(words), language))
    if advised:
        return list(dict.fromkeys(advised))[:most]
    folders = _folders_for(backend) if backend else backend_names()
    rows = [
        (entry.name, entry.title, entry.applies, entry.text)
        for entry in entries.values()
        if entry.name.startswith(folders)
    ]
    with contextlib.closing(sqlite3.connect(":memory:")) as index:
        try:
            index.execute(_CREATE)
        except sqlite3.OperationalError as error:
            raise SetupError(f"this Python's SQLite has no FTS5 ({error}). Use another.") from None
        index.executemany("insert into entries values (?, ?, ?, ?)", rows)
        found = index.execute(_SELECT, [" OR ".join(f'"{word}"' for word in words)])
        return [entries[name] for (name,) in found.fetchmany(most)]
