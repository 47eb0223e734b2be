"""A copy of a kernel for every setting of its marked constants, for one session to rank."""

from __future__ import annotations

import itertools
import math
import os
from pathlib import Path

from pytest_kernopt.core import cache, files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.runs.history import layout, snapshot
from pytest_kernopt.runs.history.knobs import EXAMPLE, Setting, Tunable


def write_copies(kernel: Path, limit: int) -> dict[str, Path]:
    """By their settings, the kernel's own first."""
    sources = read_sources(kernel)
    tunable = Tunable(sources)
    values = [knob.values for knob in tunable.knobs]
    if (count := math.prod(map(len, values))) == 1:
        raise SetupError(f"{kernel} marks nothing to sweep. List the values, as in {EXAMPLE}.")
    if count > limit:
        raise SetupError(
            f"{kernel} marks {count:,} settings; the limit is {limit}. List fewer values, "
            "or have `kernopt optimize` search them."
        )
    if why := snapshot.why_not_together(sources, sources):
        raise SetupError(
            f"copies of {kernel} might run one another's code, as {why}. Run one setting at a time."
        )

    def label(setting: Setting) -> str:
        pairs = zip(tunable.assignments(setting), values, strict=True)
        return ",".join(assignment for assignment, listed in pairs if len(listed) > 1)

    def write(number: int, setting: Setting) -> Path:
        return snapshot.write(folder / str(number), tunable.with_setting(setting), kernel.name)

    folder = cache.cache_root() / layout.SWEEPS / cache.digest(str(kernel), sources.hash)
    settings = dict.fromkeys([tunable.setting, *itertools.product(*values)])
    try:
        with files.lock(folder):
            files.write_bytes(folder / layout.SWEPT, os.fsencode(layout.home_of(kernel)))
            return {label(each): write(number, each) for number, each in enumerate(settings)}
    except OSError as error:
        raise SetupError(
            f"the copies cannot be written to {folder}: {error.strerror}. "
            f"Set {cache.VARIABLE} to a folder that can."
        ) from None
