"""Finding the candidate's file behind a twin's name.

Triton's cache goes by a kernel's text and line, not by its file. So a tool that reads the compiled
kernel names whichever file was compiled first: an earlier version, a snapshot or a sweep's copy.
"""

import ast
import collections
import os
from collections.abc import Collection
from pathlib import Path

from pytest_kernopt.core.introspection import is_users
from pytest_kernopt.core.sources import Sources, parse_python


class SourceMap:
    def __init__(self, candidate: Path, sources: Sources) -> None:
        self._contents = {
            Path(os.path.normpath(candidate.parent / name)): content
            for name, content in sources.files.items()
            if name.endswith(".py")
        }

    def own_files(self, kernel: str, places: Collection[tuple[str, int]]) -> dict[str, Path]:
        """By the other files' names among these places of one kernel."""
        home, lines = self._definition_of(kernel)
        if home is None or any(_names(file, home) for file, _ in places):
            return {}
        strangers = {file for file, _ in places if self._is_stranger(file)}
        inside = collections.Counter(f for f, line in places if f in strangers and line in lines)
        if not inside:
            return {}
        helpers = {file: own for file in strangers for own in self._contents if _alike(file, own)}
        return helpers | {inside.most_common(1)[0][0]: home}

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

    def _is_stranger(self, file: str) -> bool:
        is_own = any(_names(file, own) for own in self._contents)
        return file.endswith(".py") and is_users(file) and not is_own


def _names(file: str, own: Path) -> bool:
    return file == own.name or os.path.realpath(file) == os.path.realpath(own)


def _alike(file: str, own: Path) -> bool:
    return Path(file).name == own.name
