"""Reads a kernel's knobs, and writes copies of it in which they have other values.

A knob is a constant that the source marks as tunable: `BLOCK = 64  # tune: 64, 128, 256`.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator

from pytest_kernopt.core import cpp_text
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Record
from pytest_kernopt.core.sources import Sources
from pytest_kernopt.problems.shapes import parse_number
from pytest_kernopt.runs.history.records import Tags, parse_tags

MAX_KNOBS, MAX_VALUES = 16, 64
EXAMPLE = "`BLOCK = 64  # tune: 64, 128, 256` or `constexpr int kTile = 16;  // tune: 16, 32`"

_MARK = re.compile(r"(?:#|//)[ \t]*tune:")
_COMMENTED_OUT = re.compile(r"(?:\xef\xbb\xbf)?\s*(?://|#(?!\s*define\b))")
_VALUE = r"""[\w.+-]{1,60}|"[\w.+-]{1,60}"|'[\w.+-]{1,60}'"""
_BEFORE_VALUE = (
    r"#\s*define\s+(\w+)\s+\(?",
    r"\b(\w+)\s*(?::\s*[\w.\[\]]+\s*)?=\s*(?:[\w.]*constexpr\()?",
    r"""["'](\w+)["']\s*:\s*""",
)
_ASSIGNMENT = re.compile(
    rf"(?:{'|'.join(_BEFORE_VALUE)})(?P<value>{_VALUE})[\s,;:)\]}}]*$", re.ASCII
)
# Of a long line, only the end can hold the assignment.
_TAIL = 300

# A setting has a value for each knob, in the order of the source.
Setting = tuple[str, ...]
# A point is a setting as the positions of its values.
Point = tuple[int, ...]


class Knob(Record, frozen=True):
    """A tunable constant and the values that it may take, which are sorted if they are numbers."""

    name: str
    values: tuple[str, ...]
    is_numeric: bool


class _Place(Record, frozen=True):
    """Where a knob's value stands in the sources."""

    file: str
    line: int
    start: int
    end: int


class Tunable:
    """A kernel's sources, with the knobs that they mark and the setting that those have now."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._lines = {name: _lines(content) for name, content in sources.files.items()}
        self._places: list[_Place] = []
        self.knobs: list[Knob] = []
        self.setting: Setting = ()
        for file, lines in self._lines.items():
            # A solution's JSON has a whole file on one line.
            for number, line in enumerate(() if file.endswith(".json") else lines):
                self._read_knob(file, number, line)

    @property
    def size(self) -> int:
        """The number of settings."""
        return math.prod(len(knob.values) for knob in self.knobs)

    @functools.cached_property
    def own_tag(self) -> str:
        """A tag shared by the versions that differ only in their knobs' values and in comments."""
        blank = self.with_setting(("_",) * len(self.knobs))
        code = {name: _without_comments(name, content) for name, content in blank.files.items()}
        return f"tuned_{dataclasses.replace(blank, files=code).hash[:6]}"

    def with_setting(self, setting: Setting) -> Sources:
        """Return the sources with these values written into them."""
        edited = {place.file: list(self._lines[place.file]) for place in self._places}
        for place, value in zip(self._places, setting, strict=True):
            line = edited[place.file][place.line]
            edited[place.file][place.line] = line[: place.start] + value + line[place.end :]
        changed = {name: "".join(lines).encode("latin-1") for name, lines in edited.items()}
        return dataclasses.replace(self._sources, files=self._sources.files | changed)

    def point_of(self, setting: Setting) -> Point:
        """Return a setting's point. Raise ValueError if it has a value that is not listed."""
        pairs = zip(self.knobs, setting, strict=True)
        return tuple(knob.values.index(value) for knob, value in pairs)

    def setting_at(self, point: Point) -> Setting:
        return tuple(knob.values[index] for knob, index in zip(self.knobs, point, strict=True))

    def assignments(self, setting: Setting) -> Iterator[str]:
        """Yield `NAME=value` for each knob."""
        return (f"{knob.name}={value}" for knob, value in zip(self.knobs, setting, strict=True))

    def tags(self, setting: Setting) -> Tags:
        """Return a setting's strategy tags.

        They name the code too, since values that suit one kernel need not suit another.
        """
        return parse_tags(",".join([*self.assignments(setting), self.own_tag]))

    def _read_knob(self, file: str, number: int, line: str) -> None:
        line = line.replace("\xc2\xa0", "  ")  # A no-break space would hide the mark.
        if (mark := _MARK.search(line)) is None or _COMMENTED_OUT.match(line[: mark.start()]):
            return
        where = f"{file}, line {number + 1}"
        assignment = _ASSIGNMENT.search(line, max(0, mark.start() - _TAIL), mark.start())
        if assignment is None:
            raise SetupError(f"{where}: `tune:` must follow one plain value, as in {EXAMPLE}.")
        listed = re.split("#|//", line[mark.end() :])[0].strip().rstrip(",").split(",")
        values = list(dict.fromkeys([*map(str.strip, listed), assignment["value"]]))
        if not all(re.fullmatch(_VALUE, value, re.ASCII) for value in values):
            raise SetupError(f"{where}: list numbers or words with commas, as in {EXAMPLE}.")
        if len(values) > MAX_VALUES or len(self.knobs) == MAX_KNOBS:
            raise SetupError(
                f"{where}: the limit is {MAX_KNOBS} constants of {MAX_VALUES} values. Mark fewer."
            )
        # C's suffixes, as in 256u and 0.5f, are no part of the number.
        numbers = {value: parse_number(value.rstrip("uUlLfF")) for value in values}
        if is_numeric := not any(isinstance(parsed, str) for parsed in numbers.values()):
            values.sort(key=numbers.__getitem__)
        name = next(filter(None, assignment.groups()))[:100]
        if any(knob.name.casefold() == name.casefold() for knob in self.knobs):
            name = f"{name}@{len(self.knobs) + 1}"
        self.knobs.append(Knob(name, tuple(values), is_numeric))
        self.setting += (assignment["value"],)
        self._places.append(_Place(file, number, *assignment.span("value")))


def _lines(content: bytes) -> list[str]:
    """Split a file into lines, decoded as Latin-1 so that every byte can be written back."""
    if cpp_text.decode(content)[1] != "utf-8":
        content = cpp_text.as_utf8(content)
    return [line.decode("latin-1") for line in content.splitlines(keepends=True)]


def _without_comments(name: str, content: bytes) -> bytes:
    comment = b"#" if name.endswith(".py") else b"//"
    lines = (line.partition(comment)[0].rstrip() for line in content.splitlines())
    return b"\n".join(filter(None, lines))
