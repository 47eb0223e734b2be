"""Whether a case has regressed, and what the gate as a whole found. It sees only records.

A baseline that --benchmark-json or --benchmark-save has written.
"""

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import MAX_BYTES, read_text
from pytest_kernopt.core.records import GPU_MARKS, Record, Timing, from_plain
from pytest_kernopt.core.stats import STORED_MARGINS, Speedup, relative_error
from pytest_kernopt.core.text import Table, format_us, one_line, plural

Outcome = Literal["ok", "within noise", "regressed", "too noisy"]

# An interval this wide could not have shown a kernel that takes twice as long.
_USELESS_ERROR = math.log(2) / 2
_NAMES_SHOWN, _MAX_NAME = 20, 300


_MAKE_ONE = "Write one with --benchmark-json=FILE or --benchmark-save=NAME"
_MAX_TEXT = 200


class Measured(Record, frozen=True):
    baseline_us: float
    now_us: float
    # The time now over the baseline's.
    ratio: Speedup
    # What two measurements of one kernel can differ by, beyond their intervals.
    margin: float
    # The baseline's own name for the case.
    matched: str = ""
    doubts: tuple[str, ...] = ()


class CaseVerdict(Record, frozen=True):
    case: str
    limit: float
    measured: Measured | None = None
    why_no_baseline: str = ""

    @property
    def outcome(self) -> Outcome | None:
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

    def complaint(self, baseline: str) -> str:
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
    found = (
        re.fullmatch(r"\s*([0-9]{1,6}(?:\.[0-9]+)?)\s*%\s*", text)
        if isinstance(text, str)
        else None
    )
    if found is None:
        raise SetupError(f"{where} is {text!r:.60}; it must be a percentage, as in 5% or 2.5%.")
    return float(found[1]) / 100


def table(verdicts: Sequence[CaseVerdict], baseline: str, unmatched: Collection[str]) -> Table:
    """`unmatched` names the baseline's cases that nothing was compared with."""
    rows = [
        (
            each.case,
            *map(format_us, (each.measured.baseline_us, each.measured.now_us)),
            *(str(each.measured.ratio), f"+{_percent(each.limit)}"),
            "REGRESSED" if each.outcome == "regressed" else each.outcome or "",
        )
        for each in verdicts
        if each.measured
    ]
    notes = [
        *(f"NO BASELINE: {v.case}: {v.why_no_baseline}" for v in verdicts if v.measured is None),
        *(
            f"NOT TIMED NOW: {one_line(name, _MAX_NAME)}"
            for name in sorted(unmatched)[:_NAMES_SHOWN]
        ),
    ]
    if len(unmatched) > _NAMES_SHOWN:
        notes.append(f"NOT TIMED NOW: {len(unmatched) - _NAMES_SHOWN} more of the baseline's cases")
    if margins := [
        v.measured.margin for v in verdicts if v.measured and v.outcome == "within noise"
    ]:
        notes.append(f"note: these two measurements cannot show a change under {max(margins):.0%}")
    header = ("case", "baseline", "now", "time over the baseline's", "limit", "gate")
    return Table((header, *rows) if rows else (), (*notes, summary(verdicts, baseline)))


def summary(verdicts: Sequence[CaseVerdict], baseline: str) -> str:
    counts = Counter(each.outcome for each in verdicts)
    compared = plural(sum(each.is_compared for each in verdicts), "case")
    gaps = {"with no baseline": counts[None], "too noisy to tell": counts["too noisy"]}
    left_out = "".join(f"; {count} {what}" for what, count in gaps.items() if count)
    if counts["regressed"]:
        return (
            f"GATE FAILED: {counts['regressed']} of {compared} regressed from {baseline}{left_out}"
        )
    if any(each.is_compared for each in verdicts):
        return f"gate passed: {compared} compared with {baseline}{left_out}"
    return f"GATE FAILED: nothing was compared with {baseline}{left_out or '; no case was timed'}"


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


class SavedCase(Record, frozen=True):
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
