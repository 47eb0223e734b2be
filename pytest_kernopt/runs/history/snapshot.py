"""Copying a candidate with its local files, so that the copy runs by itself."""

from __future__ import annotations

import os
import re
from pathlib import Path

from pytest_kernopt.core.files import holds, write_bytes
from pytest_kernopt.core.sources import Sources

_TREE = "sources"
_REGISTERS_OPERATORS = re.compile(rb"torch\.library|\b(custom_op|triton_op|TORCH_LIBRARY)")


def write(folder: Path, sources: Sources, name: str) -> Path:
    """Returns the file to run: `name` in the folder, unless it needs the folders above it."""
    main, *helpers = sources.files
    if sources.folders:
        home = folder.joinpath(_TREE, *sources.folders)
        for package in (home, *home.parents)[: sources.package_depth]:
            _write_if_new(package / "__init__.py", b"")
        name = main
    else:
        home = folder
    for helper in helpers:
        _write_if_new(Path(os.path.normpath(home / helper)), sources.files[helper])
    _write_if_new(home / name, sources.files[main])
    return home / name


def registers_operators(sources: Sources) -> bool:
    return any(map(_REGISTERS_OPERATORS.search, sources.files.values()))


def why_not_together(candidate: Sources, rival: Sources) -> str | None:
    """Why, in one process, one of the two might silently run the other's code."""
    if registers_operators(candidate) and registers_operators(rival):
        return "both versions register torch operators, whose names one process cannot keep apart"
    if rival.depends_on_current_folder:
        return "it finds its sources from the current folder, not from __file__"
    return None


def _write_if_new(path: Path, content: bytes) -> None:
    """Another process may be building from it, and would take a new date for an edit."""
    if not holds(path, content):
        write_bytes(path, content)
