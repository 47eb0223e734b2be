"""Finds the candidate's own lines where a tool names those of another file.

Triton's cache goes by a kernel's text and line, not by its file. So a tool that reads the compiled
kernel names whichever file was compiled first: an earlier version, a snapshot or a sweep's copy.
Helion and torch.compile generate files, and CuPy and load_inline write a string into one.
"""

import ast
import contextlib
import os
import re
import statistics
from collections.abc import Collection, Mapping
from pathlib import Path

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.introspection import is_users
from pytest_kernopt.core.sources import Sources, parse_python, read_source

Place = tuple[str, int]
OwnPlace = tuple[Path, int]

_HELIONS_ORIGIN = re.compile(r"\s*# src\[(.+?):(\d+)")


class SourceMap:
    """The candidate's files, in which to look up the places that a tool reports."""

    def __init__(self, candidate: Path, sources: Sources) -> None:
        self.candidate, self.sources = candidate, sources
        self._all = {self._path_of(name): content for name, content in sources.files.items()}
        self._contents = {path: code for path, code in self._all.items() if path.suffix == ".py"}

    def own_places(
        self, kernel: str, language: str, texts: Mapping[Place, str | None]
    ) -> dict[Place, OwnPlace]:
        """Map those of a kernel's places that are not the candidate's own to where they came from.

        `texts` has each place's line of code, if that is known.
        """
        if language == "helion":
            return self._from_helion(texts)
        if language == "torch":
            place = self._only_compile()
            return {key: place for key in texts if place and is_users(key[0])}
        if self._contents and (file := self.sources.file_with_cuda_kernel(kernel)):
            return self._from_string(kernel, self._path_of(file), texts)
        files = self.own_files(kernel, texts)
        return {(file, line): (files[file], line) for file, line in texts if file in files}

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
        found = self._all[file].splitlines()[line - 1 : line]
        return found[0].decode("utf-8", "replace").strip() if found else None

    def _path_of(self, name: str) -> Path:
        return Path(os.path.normpath(self.candidate.parent / name))

    def _from_helion(self, places: Collection[Place]) -> dict[Place, OwnPlace]:
        """Follow the comments that Helion puts before each statement. The first names its start."""
        own, found = {path.name: path for path in self._contents}, {}
        for file in filter(self._is_other_file, {file for file, _ in places}):
            origin = before = None
            with contextlib.suppress(SetupError):  # The report may be another host's.
                lines = read_source(Path(file)).decode(errors="replace").splitlines()
                for number, text in enumerate(lines, 1):
                    comment = _HELIONS_ORIGIN.match(text)
                    origin, before = comment if comment and not before else origin, comment
                    if origin and origin[1] in own and (file, number) in places:
                        found[file, number] = own[origin[1]], int(origin[2])
        return found

    def _only_compile(self) -> OwnPlace | None:
        """Return where the candidate names torch.compile, if it does so once.

        A generated kernel keeps no finer origin.
        """
        places = [
            (path, node.lineno)
            for path, content in self._contents.items()
            for node in ast.walk(parse_python(content) or ast.Module([], []))
            if isinstance(node, ast.Attribute) and ast.unparse(node) == "torch.compile"
        ]
        return places[0] if len(places) == 1 else None

    def _from_string(
        self, kernel: str, home: Path, texts: Mapping[Place, str | None]
    ) -> dict[Place, OwnPlace]:
        """Map the lines of the .cu file that was written from the source in `home`."""
        files = [file for file, _ in texts if file.endswith(".cu")]
        if not files or any(_is_name_of(file, home) for file in files):
            return {}
        written = statistics.mode(files)
        lines = {line: text for (file, line), text in texts.items() if file == written}
        own = [line.strip() for line in self._all[home].decode(errors="replace").splitlines()]
        shifts = [
            own.index(text.strip()) + 1 - line
            for line, text in lines.items()
            if text and own.count(text.strip()) == 1
        ]
        if shifts:
            shift: int | None = statistics.mode(shifts)
        else:  # CuPy has deleted its file, which held the string and nothing else.
            shift = None if any(lines.values()) else _lines_before_string(self._all[home], kernel)
        if shift is None:
            return {}
        # What was put before the string has no line of the user's.
        return {
            (written, line): (home, line + shift)
            for line, text in lines.items()
            if 0 < line + shift <= len(own) and (text or "").strip() in own[line + shift - 1]
        }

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


def _lines_before_string(content: bytes, kernel: str) -> int | None:
    """Return the lines before the string that holds a kernel, if its lines are the file's."""
    name = kernel.partition("<")[0].rpartition("::")[2]
    for node in ast.walk(parse_python(content) or ast.Module([], [])):
        text = node.value if isinstance(node, ast.Constant) else None
        if (
            isinstance(node, ast.Constant)
            and isinstance(text, str)
            and "__global__" in text
            and name in text
        ):
            before = (node.end_lineno or node.lineno) - text.count("\n") - 1
            # A backslash may follow the opening quotes.
            return before if before in (node.lineno - 1, node.lineno) else None
    return None


def _is_name_of(file: str, own: Path) -> bool:
    return file == own.name or os.path.realpath(file) == os.path.realpath(own)
