"""Whether a case has regressed, and what the gate as a whole found. It sees only records."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.formatting import Table, format_us, plural
from pytest_kernopt.core.stats import Speedup
from pytest_kernopt.core.text import one_line

Outcome = Literal["ok", "within noise", "regressed", "too noisy"]

# An interval this wide could not have shown a kernel that takes twice as long.
_USELESS_ERROR = math.log(2) / 2
_NAMES_SHOWN, _MAX_NAME = 20, 300


@dataclass(frozen=True)
class Measured:
    baseline_us: float
    now_us: float
    # The time now over the baseline's.
    ratio: Speedup
    # What two measurements of one kernel can differ by, beyond their intervals.
    margin: float
    # The baseline's own name for the case.
    matched: str = ""
    doubts: tuple[str, ...] = ()


@dataclass(frozen=True)
class CaseVerdict:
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
