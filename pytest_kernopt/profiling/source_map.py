"""Finds the candidate's own file where a tool names another file with the same kernel.

Triton's cache goes by a kernel's text and line, not by its file. So a tool that reads the compiled
kernel names whichever file was compiled first: an earlier version, a snapshot or a sweep's copy.
"""

import ast
import os
import statistics
from collections.abc import Collection
from pathlib import Path

from pytest_kernopt.core.introspection import is_users
from pytest_kernopt.core.sources import Sources, parse_python


class SourceMap:
    """The candidate's Python files, in which to look up the places that a tool reports."""

    def __init__(self, candidate: Path, sources: Sources) -> None:
        self._contents = {
            Path(os.path.normpath(candidate.parent / name)): content
            for name, content in sources.files.items()
            if name.endswith(".py")
        }

    def own_files(self, kernel: str, places: Collection[tuple[str, int]]) -> dict[str, Path]:
        """Map each other file among these places of one kernel to the candidate's own file."""
        home, lines = self._definition_of(kernel)
        if home is None or any(_is_name_of(file, home) for file, _ in places):
            return {}
        others = {file for file, _ in places if self._is_other_file(file)}
        inside = [file for file, line in places if file in others and line in lines]
        if not inside:
            return {}
        helpers = {
            file: own for file in others for own in self._contents if Path(file).name == own.name
        }
        return helpers | {statistics.mode(inside): home}

    def text_at(self, file: Path, line: int) -> str | None:
        found = self._contents[file].splitlines()[line - 1 : line]
        return found[0].decode("utf-8", "replace").strip() if found else None

    def _definition_of(self, kernel: str) -> tuple[Path | None, range]:
        for path, content in self._contents.items():
            tree = parse_python(content) if kernel.encode() in content else None
            for node in ast.walk(tree) if tree else ():
                if isinstance(node, ast.FunctionDef) and node.name == kernel:
                    return path, range(node.lineno, (node.end_lineno or node.lineno) + 1)
        return None, range(0)

    def _is_other_file(self, file: str) -> bool:
        """Return whether this is a Python file of the user's, but not one of the candidate's."""
        is_own = any(_is_name_of(file, own) for own in self._contents)
        return file.endswith(".py") and is_users(file) and not is_own


def _is_name_of(file: str, own: Path) -> bool:
    return file == own.name or os.path.realpath(file) == os.path.realpath(own)
