"""A baseline that --benchmark-json or --benchmark-save has written."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import MAX_BYTES
from pytest_kernopt.core.plain import from_plain
from pytest_kernopt.core.reading import read_text
from pytest_kernopt.core.records import GPU_MARKS, Timing
from pytest_kernopt.core.stats import STORED_MARGINS, Speedup
from pytest_kernopt.core.stats_stats import relative_error
from pytest_kernopt.core.text import one_line
from pytest_kernopt.runs.gate.verdicts import Measured

_MAKE_ONE = "Write one with --benchmark-json=FILE or --benchmark-save=NAME"
_MAX_TEXT = 200


@dataclass(frozen=True)
class SavedCase:
    device: str
    timer: str
    median_us: float
    # Half the width of the median's interval, as a share of it.
    error: float
    marks: tuple[str, ...]

    def __post_init__(self) -> None:
        if not (1e-6 < self.median_us < 1e15 and 0 <= self.error < math.inf):
            raise ValueError(f"a time is {self.median_us} us +-{self.error}")


@dataclass(frozen=True)
class Saved:
    name: str
    cases: dict[str, SavedCase]

    def refuse_another_device(self, device: str) -> None:
        if device not in (theirs := sorted({case.device for case in self.cases.values()})):
            raise self._refusal("on", " and ".join(theirs), device)

    def compare(self, case: str, timing: Timing, device: str) -> Measured | None:
        if (name := self._find(case)) is None:
            return None
        saved = self.cases[name]
        if saved.device != device:
            raise self._refusal("on", saved.device, device)
        if saved.timer != timing.timer:
            raise self._refusal("by the timer", saved.timer, timing.timer)
        error = math.log1p(saved.error) + math.log1p(relative_error(timing.samples_us))
        doubts = (*marks_of(timing.notes), *(f"in the baseline: {mark}" for mark in saved.marks))
        ratio = Speedup.around(timing.median_us / saved.median_us, error)
        margin = STORED_MARGINS[timing.timer]
        return Measured(saved.median_us, timing.median_us, ratio, margin, name, doubts)

    def _find(self, name: str) -> str | None:
        """Under another rootdir an id has more folders in front, or fewer."""
        if name in self.cases:
            return name
        alike = self._by_file.get(_without_folders(name), ())
        found = [each for each in alike if each.endswith(f"/{name}") or name.endswith(f"/{each}")]
        return found[0] if len(found) == 1 else None

    @functools.cached_property
    def _by_file(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.cases:
            names.setdefault(_without_folders(name), []).append(name)
        return names

    def _refusal(self, how: str, theirs: str, ours: str) -> SetupError:
        return SetupError(
            f"the baseline {self.name} was measured {how} {one_line(theirs, _MAX_TEXT)}, and this "
            f"session {how} {ours}, so they cannot be compared. Save a baseline here, or use "
            "--kernopt-baseline=git:REF."
        )


def read_saved(path: Path, name: str) -> Saved:
    if not path.is_file():
        what = "is a folder" if path.is_dir() else "does not exist"
        raise SetupError(f"the baseline {path} {what}. {_MAKE_ONE}, or name a commit as git:REF.")
    text = read_text(path, MAX_BYTES)
    try:
        rows = json.loads(text)["benchmarks"]
        cases = {row["fullname"] + "": _case(row) for row in rows if "timer" in row["extra_info"]}
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RecursionError,
        OverflowError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SetupError(
            f"the baseline {path} is not pytest-benchmark's JSON "
            f"({cause if text.strip() else 'it is empty'}). {_MAKE_ONE}."
        ) from None
    if not cases:
        raise SetupError(f"the baseline {path} has no case that kernopt timed. {_MAKE_ONE}.")
    return Saved(name, cases)


def marks_of(notes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(one_line(note, _MAX_TEXT) for note in notes if note.startswith(GPU_MARKS))


def _case(row: dict[str, Any]) -> SavedCase:
    extra = row["extra_info"]
    fields = {
        "device": extra["device"],
        "timer": extra["timer"],
        "median_us": 1e6 * row["stats"]["median"],
        "error": extra["median_error"],
        "marks": marks_of(extra["notes"]),
    }
    return from_plain(SavedCase, fields)


def _without_folders(name: str) -> str:
    file, _, rest = name.partition("::")
    return f"{file.rpartition('/')[2]}::{rest}"
