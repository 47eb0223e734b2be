"""A program's profile as two rankings: of its modules, and of its ops."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_kernopt.capture.plan import Profile, Row
from pytest_kernopt.core.text import align, format_us, one_line, plural

_ROWS_SHOWN, _NAME_WIDTH = 10, 48


def merged(profiles: Sequence[Profile]) -> Profile:
    """Add up the processes' profiles. If any has used a GPU, the others are only its helpers."""
    used = [one for one in profiles if one.device != "cpu"] or profiles
    rows: dict[tuple[object, ...], Row] = {}
    for row in (row for profile in used for row in profile.rows):
        if earlier := rows.get(key := (row.is_module, row.name, row.target, row.shape)):
            row = row.replace(
                calls=earlier.calls + row.calls,
                time_us=earlier.time_us + row.time_us,
                least_us=earlier.least_us + row.least_us,
            )
        rows[key] = row
    return max(used, key=lambda one: one.total_us).replace(
        total_us=sum(one.total_us for one in used),
        rows=sorted(rows.values(), key=lambda row: -row.time_us),
    )


def most_saved_us(row: Row) -> float | None:
    """Return the most that a row could save, or None if it beats the estimate of its least time."""
    return row.time_us - row.least_us if 0 < row.least_us <= row.time_us else None


def next_command(row: Row, program: Sequence[str]) -> str | None:
    if row.target is None:
        return None
    folder = f"{row.name.rpartition(':')[2].lower().strip('_')}_problem"
    return shlex.join(["kernopt", "capture", row.target, f"--output={folder}", "--", *program])


def as_plain(profile: Profile, program: Sequence[str]) -> dict[str, Any]:
    def plain(row: Row) -> dict[str, Any]:
        return {
            "name": row.name,
            "shape": row.shape,
            "calls": row.calls,
            "time_us": row.time_us,
            "share": row.time_us / profile.total_us,
            "most_saved_us": most_saved_us(row),
            "command": next_command(row, program),
        }

    return {
        "device": profile.device,
        "time_us": profile.total_us,
        "steps": profile.steps,
        "modules": [plain(row) for row in profile.rows if row.is_module],
        "ops": [plain(row) for row in profile.rows if not row.is_module],
    }


def describe_window(profile: Profile) -> str:
    """Return which part of the program a profile covers."""
    if not profile.steps:
        return "the whole program" if profile.is_whole else "the start of the program"
    steps = plural(profile.steps, "step") + (" after the first" if profile.steps_left_out else "")
    return steps if profile.is_whole else f"{steps}, where the trace ends"


def lines(profile: Profile, program: Sequence[str]) -> Iterator[str]:
    what = "time on the CPU" if profile.device == "cpu" else f"device time on the {profile.device}"
    yield f"{format_us(profile.total_us)} of {what}, in {describe_window(profile)}"
    for title, is_module in (("module", True), ("op", False)):
        rows = [row for row in profile.rows if row.is_module == is_module][:_ROWS_SHOWN]
        if not rows:
            continue
        cells = [[title, "shapes", "calls", "time", "share", "at best", "would save"]]
        header, *body = align(cells + [_cells(row, profile.total_us) for row in rows])
        yield from ("", header)
        for row, line in zip(rows, body, strict=True):
            yield line
            if command := next_command(row, program):
                yield f"    {command}"
    yield ""
    yield "time: with the backward pass, and for a module with all that it calls"
    yield "at best: the speedup if its bytes and arithmetic ran at the device's peaks"


def _cells(row: Row, total_us: float) -> list[str]:
    saved_us = most_saved_us(row)
    bound = (
        ["-", "-"]
        if saved_us is None
        else [f"{row.time_us / row.least_us:,.1f}x", f"{saved_us / total_us:.0%}"]
    )
    names = one_line(row.name, _NAME_WIDTH), row.shape or "-"
    return [
        *names,
        f"{row.calls:,}",
        format_us(row.time_us),
        f"{row.time_us / total_us:.0%}",
        *bound,
    ]
