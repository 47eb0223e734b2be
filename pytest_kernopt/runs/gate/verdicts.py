"""Decides whether each case has regressed, and what the gate as a whole found.

The verdicts are functions of records. A saved baseline, which --benchmark-json or --benchmark-save
has written, is read here too.
"""

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import MAX_BYTES, read_text
from pytest_kernopt.core.records import GPU_MARKS, Record, Timing, from_plain
from pytest_kernopt.core.stats import STORED_MARGINS, Speedup, relative_error
from pytest_kernopt.core.text import Table, format_bytes, format_us, one_line, plural

Outcome = Literal["ok", "within noise", "regressed", "too noisy"]

# An interval this wide could not have shown a kernel that takes twice as long.
_USELESS_ERROR = math.log(2) / 2
_NAMES_SHOWN, _MAX_NAME = 20, 300
_HOW_TO_SAVE = "Write one with --benchmark-json=FILE or --benchmark-save=NAME"
_MAX_TEXT = 200
_PERCENTAGE = re.compile(r"\s*([0-9]{1,6}(?:\.[0-9]+)?)\s*%\s*")
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)


class Measured(Record, frozen=True):
    """A case's time now, beside its time in the baseline."""

    baseline_us: float
    now_us: float
    # This is the time now over the baseline's, so a ratio above 1 is a slowdown.
    ratio: Speedup
    # Two measurements of one kernel can differ by this much, beyond their intervals.
    margin: float
    # This is the baseline's own name for the case.
    matched: str = ""
    doubts: tuple[str, ...] = ()
    # These are the two peaks of memory.
    baseline_bytes: int | None = None
    now_bytes: int | None = None

    @property
    def peaks(self) -> tuple[int, int] | None:
        """The baseline's peak of memory and the one now, if both are known."""
        if self.baseline_bytes is None or self.now_bytes is None:
            return None
        return self.baseline_bytes, self.now_bytes


class CaseVerdict(Record, frozen=True):
    """The gate's verdict on one case. `limit` is the share by which it may be slower."""

    case: str
    limit: float
    measured: Measured | None = None
    why_no_baseline: str = ""
    # If set, its peak memory may grow by this share.
    memory_limit: float | None = None

    @property
    def outcome(self) -> Outcome | None:
        """The outcome, or None if the case has no baseline."""
        return "regressed" if self._has_outgrown_memory else self._outcome_in_time

    @property
    def _has_outgrown_memory(self) -> bool:
        if self.memory_limit is None or not (peaks := self.measured and self.measured.peaks):
            return False
        return peaks[1] - peaks[0] > peaks[0] * self.memory_limit

    @property
    def _outcome_in_time(self) -> Outcome | None:
        if self.measured is None:
            return None
        ratio, margin = self.measured.ratio, self.measured.margin
        if ratio.value > 1 + self.limit and ratio.is_gain(margin):
            return "regressed"
        if ratio.error > _USELESS_ERROR or ratio.value > 1 + max(self.limit, margin):
            return "too noisy"
        return "ok" if ratio.value <= 1 + self.limit else "within noise"

    @property
    def is_compared(self) -> bool:
        return self.outcome not in (None, "too noisy")

    @property
    def no_baseline_line(self) -> str:
        return f"NO BASELINE: {self.case}: {self.why_no_baseline}"

    def complaint(self, baseline: str) -> str:
        """Return the failure message for a case that has regressed."""
        complaints = (
            [self._time_complaint(baseline)] if self._outcome_in_time == "regressed" else []
        )
        if self._has_outgrown_memory:
            complaints.append(self._memory_complaint(baseline))
        return "\n".join(complaints)

    def _memory_complaint(self, baseline: str) -> str:
        assert self.measured is not None
        assert self.measured.peaks is not None
        then, now = self.measured.peaks
        return (
            f"its peak memory grew by {format_bytes(now - then)}, over the limit of "
            f"{_percent(self.memory_limit or 0)}: {self.case} takes {format_bytes(now)}, against "
            f"{format_bytes(then)} in {baseline}\n"
            'To accept it, move the baseline on, or mark the test max_regression(memory="N%").'
        )

    def _time_complaint(self, baseline: str) -> str:
        assert self.measured is not None
        now, then = map(format_us, (self.measured.now_us, self.measured.baseline_us))
        lines = [
            f"regressed by {self.measured.ratio.value - 1:.1%}, over the limit of "
            f"{_percent(self.limit)}: {self.case} takes {now}, against {then} in {baseline}",
            f"its time over the baseline's: {self.measured.ratio}",
            *(f"note: {doubt}" for doubt in self.measured.doubts),
            'To accept it, move the baseline on, or mark the test max_regression("N%").',
        ]
        return "\n".join(lines)


def parse_limit(text: object, where: str) -> float:
    """Return a percentage such as "5%" as a share. `where` names its source in the error."""
    found = _PERCENTAGE.fullmatch(text) if isinstance(text, str) else None
    if found is None:
        raise SetupError(f"{where} is {text!r:.60}; it must be a percentage, as in 5% or 2.5%.")
    return float(found[1]) / 100


def table(verdicts: Sequence[CaseVerdict], baseline: str, unmatched: Collection[str]) -> Table:
    """Return the gate's table. `unmatched` names the baseline's cases that were not compared."""
    rows, notes, margins = [], [], []
    gates_memory = any(verdict.memory_limit is not None for verdict in verdicts)
    for verdict in verdicts:
        if (measured := verdict.measured) is None:
            notes.append(verdict.no_baseline_line)
            continue
        then, now = format_us(measured.baseline_us), format_us(measured.now_us)
        limit = f"+{_percent(verdict.limit)}"
        outcome = "REGRESSED" if verdict.outcome == "regressed" else verdict.outcome or ""
        memory = [_memory_cell(verdict)] if gates_memory else []
        rows.append((verdict.case, then, now, str(measured.ratio), limit, *memory, outcome))
        if verdict.memory_limit is not None and measured.peaks is None:
            where = "in the baseline" if measured.baseline_bytes is None else "now"
            notes.append(f"NO BASELINE: {verdict.case}: its peak memory was not measured {where}")
        if verdict.outcome == "within noise":
            margins.append(measured.margin)
    for name in sorted(unmatched)[:_NAMES_SHOWN]:
        notes.append(f"NOT TIMED NOW: {one_line(name, _MAX_NAME)}")
    if len(unmatched) > _NAMES_SHOWN:
        notes.append(f"NOT TIMED NOW: {len(unmatched) - _NAMES_SHOWN} more of the baseline's cases")
    if margins:
        notes.append(f"note: these two measurements cannot show a change under {max(margins):.0%}")
    memory = ["peak memory"] if gates_memory else []
    header = ("case", "baseline", "now", "time over the baseline's", "limit", *memory, "gate")
    return Table((header, *rows) if rows else (), (*notes, summary(verdicts, baseline)))


def _memory_cell(verdict: CaseVerdict) -> str:
    if verdict.memory_limit is None or not (peaks := verdict.measured and verdict.measured.peaks):
        return "-"
    return f"{' to '.join(map(format_bytes, peaks))}, limit +{_percent(verdict.memory_limit)}"


def summary(verdicts: Sequence[CaseVerdict], baseline: str) -> str:
    """Return the line that says whether the gate passed. It fails if nothing was compared."""
    counts = Counter(verdict.outcome for verdict in verdicts)
    compared = sum(verdict.is_compared for verdict in verdicts)
    cases = plural(compared, "case")
    gaps = {"with no baseline": counts[None], "too noisy to tell": counts["too noisy"]}
    left_out = "".join(f"; {count} {what}" for what, count in gaps.items() if count)
    if counts["regressed"]:
        return f"GATE FAILED: {counts['regressed']} of {cases} regressed from {baseline}{left_out}"
    if compared:
        return f"gate passed: {cases} compared with {baseline}{left_out}"
    return f"GATE FAILED: nothing was compared with {baseline}{left_out or '; no case was timed'}"


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


class SavedCase(Record, frozen=True):
    """A case's time in a saved baseline. `marks` says if the GPU was busy or throttled."""

    device: str
    timer: str
    cache: str
    median_us: float
    # This is half the width of the median's interval, as a share of the median.
    error: float
    marks: tuple[str, ...]
    peak_bytes: Annotated[int, msgspec.Meta(ge=0, lt=2**62)] | None = None

    def __post_init__(self) -> None:
        if not (1e-6 < self.median_us < 1e15 and 0 <= self.error < math.inf):
            raise ValueError(f"a time is {self.median_us} us +-{self.error}")


@dataclass(frozen=True)
class SavedBaseline:
    """A saved baseline, with its cases by their test ids."""

    name: str
    cases: dict[str, SavedCase]

    def refuse_another_device(self, device: str) -> None:
        if device not in (theirs := sorted({case.device for case in self.cases.values()})):
            raise self._refusal("on", " and ".join(theirs), device)

    def compare(
        self, case: str, timing: Timing, device: str, peak_bytes: int | None = None
    ) -> Measured | None:
        """Compare a timing with the baseline's, or return None if the baseline lacks the case."""
        if (name := self._find(case)) is None:
            return None
        saved = self.cases[name]
        if saved.device != device:
            raise self._refusal("on", saved.device, device)
        if saved.timer != timing.timer:
            raise self._refusal("by the timer", saved.timer, timing.timer)
        if saved.cache != timing.cache:
            raise self._refusal("with the cache", saved.cache, timing.cache)
        error = math.log1p(saved.error) + math.log1p(
            relative_error(timing.samples_us, timing.placements)
        )
        doubts = (*marks_of(timing.notes), *(f"in the baseline: {mark}" for mark in saved.marks))
        ratio = Speedup.around(timing.median_us / saved.median_us, error)
        margin = STORED_MARGINS[timing.timer]
        return Measured(
            saved.median_us,
            timing.median_us,
            ratio,
            margin,
            name,
            doubts,
            saved.peak_bytes,
            peak_bytes,
        )

    def _find(self, name: str) -> str | None:
        """Return the baseline's name for a case, whose folders in front depend on the rootdir."""
        if name in self.cases:
            return name
        alike = self._by_file.get(_without_folders(name), ())
        found = [
            other for other in alike if other.endswith(f"/{name}") or name.endswith(f"/{other}")
        ]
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


def read_saved(path: Path, name: str) -> SavedBaseline:
    """Read a baseline from pytest-benchmark's JSON. `name` is what messages call it."""
    if not path.is_file():
        what = "is a folder" if path.is_dir() else "does not exist"
        raise SetupError(
            f"the baseline {path} {what}. {_HOW_TO_SAVE}, or name a commit as git:REF."
        )
    text = read_text(path, MAX_BYTES)
    try:
        rows = json.loads(text)["benchmarks"]
        timed = (row for row in rows if "timer" in row["extra_info"])
        cases = {from_plain(str, row["fullname"]): _saved_case(row) for row in timed}
    except _MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SetupError(
            f"the baseline {path} is not pytest-benchmark's JSON "
            f"({cause if text.strip() else 'it is empty'}). {_HOW_TO_SAVE}."
        ) from None
    if not cases:
        raise SetupError(f"the baseline {path} has no case that kernopt timed. {_HOW_TO_SAVE}.")
    return SavedBaseline(name, cases)


def marks_of(notes: tuple[str, ...]) -> tuple[str, ...]:
    """Return those of a timing's notes that say that the GPU was busy or throttled."""
    return tuple(one_line(note, _MAX_TEXT) for note in notes if note.startswith(GPU_MARKS))


def _saved_case(row: dict[str, Any]) -> SavedCase:
    extra = row["extra_info"]
    fields = {
        "device": extra["device"],
        "timer": extra["timer"],
        "cache": extra.get("cache", "warm" if extra["timer"] == "wall" else "cold"),
        "median_us": 1e6 * row["stats"]["median"],
        "error": extra["median_error"],
        "marks": marks_of(extra["notes"]),
        "peak_bytes": extra.get("peak_bytes"),
    }
    return from_plain(SavedCase, fields)


def _without_folders(name: str) -> str:
    file, _, rest = name.partition("::")
    return f"{file.rpartition('/')[2]}::{rest}"
