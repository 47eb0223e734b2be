"""Versioned JSON files that are replaced whole, and never overwritten when unreadable."""

from __future__ import annotations

import json
import os
from datetime import datetime, timezone
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.plain import from_plain, to_plain
from pytest_kernopt.problems.sources import read_limited

Record = TypeVar("Record")

FORMAT_VERSION = 1
_MAX_BYTES = 256 << 20


def read_record(path: Path, kind: type[Record]) -> Record:
    try:
        data = json.loads(read_limited(path, _MAX_BYTES))
        version = data.pop("format_version", None) if isinstance(data, dict) else None
        if version == FORMAT_VERSION:
            return from_plain(kind, data)
    except (ValueError, TypeError, RecursionError) as error:
        raise SetupError(
            f"{path} is damaged ({error}). It was left as it is: repair it or move it away."
        ) from None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise SetupError(f"{path} has format {version}, from a later pytest-kernopt. Upgrade.")
    raise SetupError(f"{path} was not written by pytest-kernopt. Move it away, or name another.")


def record_text(record: object) -> str:
    data = {"format_version": FORMAT_VERSION, **to_plain(record)}
    return json.dumps(data, indent=1, ensure_ascii=False)


def write_record(path: Path, record: object) -> None:
    """The caller holds the file's lock."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(record_text(record) + "\n")
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="backslashreplace")


def lock(path: Path) -> FileLock:
    """A lock between processes that ends with its owner."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))
