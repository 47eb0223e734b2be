"""Searching the knowledge base, with SQLite's full-text index."""

from __future__ import annotations

import contextlib
import re
import sqlite3

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import BACKENDS
from pytest_kernopt.profiling.advice.advice import entries_for
from pytest_kernopt.profiling.advice.entries import Entry, all_entries, folders_for

_FILLERS = re.compile(
    "an?|and|are|be|can|do|does|for|from|get|how|i|in|is|it|kernels?|make|my|of|on|or|the|too?|"
    "use|using|what|when|why|with"
)
_CREATE = "create virtual table entries using fts5(name, title, applies, text, tokenize=porter)"
_SELECT = "select name from entries(?) order by bm25(entries, 8, 6, 3, 1)"


def backend_in(query: str) -> str | None:
    words = query.casefold().replace("cute", "cutlass")
    return next((each for each in reversed(BACKENDS) if re.search(rf"\b{each}\b", words)), None)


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
    backends = [backend] if backend else ["cuda", "triton", "cutlass"]
    advised = [entries[name] for each in backends for name in entries_for("_".join(words), each)]
    if advised:
        return list(dict.fromkeys(advised))[:most]
    folders = folders_for(backend) if backend else BACKENDS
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
