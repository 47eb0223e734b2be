"""Where a run's files lie."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from datetime import datetime, timezone
from pathlib import Path

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import read_record
from pytest_kernopt.core.reading import read_limited
from pytest_kernopt.runs.history.records import Manifest

RUNS = "optimize_runs"
MEMORY = "global_strategy_memory.json"
MANIFEST = "run_manifest.json"
FINAL_SUMMARY = "final_summary.md"
# Where `kernopt optimize` keeps its working copy.
WORK = "work"
RESULT = "benchmark_result.json"
SUMMARY = "iteration_summary.md"
PROPOSAL = "optimization_proposal.md"
FULL_REPORT = "full.ncu-rep"
# In the cache: the folder of the sweeps' copies, and the file in each that names their original.
SWEEPS, SWEPT = "sweeps", "original"
_MAX_PATH_BYTES = 1 << 20


def runs_newest_first(root: Path) -> list[Path]:
    def age(run: Path) -> list[int]:
        return list(map(int, re.findall("[0-9]+", run.name)))

    return sorted((path.parent for path in root.glob(f"run_*/{MANIFEST}")), key=age, reverse=True)


def nearest_runs_folders() -> list[Path]:
    """Those in this folder and above it."""
    return list(filter(Path.is_dir, (each / RUNS for each in (Path.cwd(), *Path.cwd().parents))))


def newest_run_here() -> Path | None:
    return next((run for root in nearest_runs_folders() for run in runs_newest_first(root)), None)


def create_run(root: Path) -> Path:
    root.mkdir(exist_ok=True)
    name = datetime.now(timezone.utc).strftime("run_%Y%m%d_%H%M%S")
    while True:
        with contextlib.suppress(FileExistsError):  # Another session took it first.
            (folder := unused(root / name)).mkdir()
            return folder


def unused(path: Path) -> Path:
    others = (path.with_name(f"{path.name}_{copy}") for copy in itertools.count(2))
    return next(each for each in itertools.chain([path], others) if not os.path.lexists(each))


def home_of(kernel: Path) -> Path:
    """The file beside which its problem is: a copy's original, or else the kernel itself."""
    return original_of(kernel) or kernel


def original_of(kernel: Path) -> Path | None:
    """For a copy that a run or a sweep made, the user's file that it began with, if it is there."""
    for folder in kernel.parents:
        if folder.parent.name == SWEEPS:
            with contextlib.suppress(SetupError):
                original = Path(os.fsdecode(read_limited(folder / SWEPT, _MAX_PATH_BYTES)))
                return original if os.path.isfile(original) else None
        if re.fullmatch(rf"iter_v[0-9]+|{WORK}", folder.name):
            with contextlib.suppress(SetupError):
                source = read_record(folder.parent / MANIFEST, Manifest).source_path
                original = Path(os.path.normpath(folder.parent / source))
                return original if os.path.isfile(original) else None
    return None
