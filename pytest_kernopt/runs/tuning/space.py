"""The settings of one kernel as the points of a grid, and a copy of the kernel for each."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from pytest_kernopt.core import cache, files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Record
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.runs.history import layout
from pytest_kernopt.runs.tuning.knobs import Point, Tunable
from pytest_kernopt.runs.tuning.neighbours import Axis

# For each autotuned Triton kernel, this has its configurations by their text, with their values.
AutotuneLists = Mapping[str, Mapping[str, Mapping[str, str]]]

_CONFIGURATIONS = "kernopt_configurations.json"


class Narrowed(Record, frozen=True):
    """The one configuration that each autotuned kernel of a copy is held to."""

    configurations: dict[str, str]


class Space:
    """A kernel's settings: those of its marked constants, or else of its `triton.autotune` lists.

    The sources are read once, so that an edit meanwhile reaches no copy.
    """

    def __init__(self, kernel: Path) -> None:
        self.kernel = kernel
        self._sources = read_sources(kernel)
        self._tunable = Tunable(self._sources)
        self._lists: AutotuneLists = {}
        self.axes = [Axis(len(knob.values), knob.is_numeric) for knob in self._tunable.knobs]
        self.has_marks = self.size > 1
        self.own = self._tunable.point_of(self._tunable.setting)
        # If this is set, two copies must not share a process.
        self.why_apart = layout.why_not_together(self._sources, self._sources)

    @property
    def size(self) -> int:
        return math.prod(axis.length for axis in self.axes)

    @property
    def mentions_autotune(self) -> bool:
        return self._mentions(b"autotune")

    @property
    def names_its_build_folder(self) -> bool:
        """Whether its copies may all build in one folder, and so only one at a time."""
        return self._mentions(b"build_directory")

    def _mentions(self, word: bytes) -> bool:
        return any(word in content for content in self._sources.files.values())

    def use_lists(self, lists: AutotuneLists) -> None:
        """Make each autotuned kernel an axis, in place of the marks."""
        self._lists = lists
        self.axes = [Axis(len(listed), is_ordered=False) for listed in lists.values()]
        self.own = (0,) * len(lists)

    def points(self) -> Iterator[Point]:
        """Yield every point, the kernel's own first."""
        yield self.own
        grid = itertools.product(*(range(axis.length) for axis in self.axes))
        yield from (point for point in grid if point != self.own)

    def label(self, point: Point) -> str:
        """Name a setting by the values in which it can differ from others."""
        if self.has_marks:
            assignments = self._tunable.assignments(self._tunable.setting_at(point))
            pairs = zip(assignments, self.axes, strict=True)
            return ",".join(assignment for assignment, axis in pairs if axis.length > 1)
        labels = {
            name: _label_in_list(list(listed.values()), index)
            for (name, listed), index in zip(self._lists.items(), point, strict=False)
            if len(listed) > 1
        }
        return ",".join(f"{name}:{own}" if len(labels) > 1 else own for name, own in labels.items())

    def copies(self, points: Iterable[Point]) -> dict[str, Path]:
        """Write a copy for each of these settings, and return their paths by label."""
        return {self.label(point): self.copy(point) for point in points}

    def copy(self, point: Point) -> Path:
        """Write a copy of the kernel with this setting, and return the file to run."""
        sweep = cache.entry(cache.SWEEPS, cache.digest(str(self.kernel), self._sources.hash))
        chosen = zip(self._lists.items(), point, strict=False)
        narrowed = Narrowed({name: list(listed)[index] for (name, listed), index in chosen})
        folder = sweep / cache.digest(point, narrowed)[:12]
        sources = self._sources
        try:
            with files.lock(sweep):
                files.write_bytes(sweep / layout.SWEPT, os.fsencode(layout.home_of(self.kernel)))
                if self.has_marks:
                    sources = self._tunable.with_setting(self._tunable.setting_at(point))
                else:
                    files.write_record(folder / _CONFIGURATIONS, narrowed)
                return layout.write_snapshot(folder, sources, self.kernel.name)
        except OSError as error:
            raise SetupError(
                f"the copies cannot be written to {sweep}: {error.strerror}. "
                f"Set {cache.VARIABLE} to a folder that can."
            ) from None


def narrowing_of(candidate: Path) -> tuple[Path, dict[str, str]] | None:
    """Return the folder of a sweep's copy and its autotuners' configurations, if it has any."""
    for folder in candidate.parents:
        if folder.parent.parent.name == cache.SWEEPS and (folder / _CONFIGURATIONS).is_file():
            return folder, files.read_record(folder / _CONFIGURATIONS, Narrowed).configurations
    return None


def _label_in_list(listed: Sequence[Mapping[str, str]], index: int) -> str:
    return (
        ",".join(
            f"{name}={value}"
            for name, value in listed[index].items()
            if any(other.get(name) != value for other in listed)
        )
        or f"#{index + 1}"
    )
