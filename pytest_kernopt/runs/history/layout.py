"""A run's files on disk: where they lie, reading them, and writing snapshots.

A snapshot is a copy of a candidate with its local files, which runs by itself.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from pytest_kernopt.core import cache
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import holds, read_limited, read_record, write_bytes
from pytest_kernopt.core.sources import Sources, read_sources
from pytest_kernopt.runs.history import verdicts
from pytest_kernopt.runs.history.records import Evaluation, Iteration, Manifest

RUNS = "optimize_runs"
MEMORY = "global_strategy_memory.json"
MANIFEST = "run_manifest.json"
FINAL_SUMMARY = "final_summary.md"
# `kernopt optimize` keeps its working copy in this folder.
WORK = "work"
RESULT = "benchmark_result.json"
SUMMARY = "iteration_summary.md"
PROPOSAL = "optimization_proposal.md"
FULL_REPORT = "full.ncu-rep"
# A sweep's folder in the cache has this file, which names the original.
SWEPT = "original"
_MAX_PATH_BYTES = 1 << 20
_SOURCE_TREE = "sources"
_REGISTERS_OPERATORS = re.compile(rb"torch\.library|\b(custom_op|triton_op|TORCH_LIBRARY)")


@dataclass(frozen=True)
class StoredRun:
    """A run as it lies on disk, for reading."""

    folder: Path
    manifest: Manifest
    _evaluations: dict[int, Evaluation] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> StoredRun:
        """Open the run in a folder. Raise SetupError if there is none, or it has no iteration."""
        if not (folder / MANIFEST).is_file():
            raise SetupError(f"{folder} has no {MANIFEST}. Name one of {RUNS}/run_*.")
        manifest = read_record(folder / MANIFEST, Manifest)
        if not manifest.iterations:
            raise SetupError(f"{folder} has no iteration yet. Run pytest --kernel=FILE first.")
        return cls(folder, manifest)

    @property
    def iterations(self) -> tuple[Iteration, ...]:
        return self.manifest.iterations

    @property
    def leader(self) -> Iteration | None:
        """The fastest iteration. It differs from the best only while it lacks its full report."""
        return verdicts.fastest(self.iterations, self.iterations)

    @property
    def next_proposal(self) -> Path:
        """The file in which the next version is planned."""
        return self.folder / self.iterations[-1].folder / PROPOSAL

    def evaluation(self, iteration: Iteration) -> Evaluation:
        if iteration.iteration not in self._evaluations:
            path = self.folder / iteration.folder / RESULT
            self._evaluations[iteration.iteration] = read_record(path, Evaluation)
        return self._evaluations[iteration.iteration]

    def sources(self, iteration: Iteration) -> Sources:
        return read_sources(self.folder / iteration.kernel_path)


def runs_newest_first(root: Path) -> list[Path]:
    def start_time(run: Path) -> list[int]:
        return list(map(int, re.findall("[0-9]+", run.name)))

    return sorted(
        (path.parent for path in root.glob(f"run_*/{MANIFEST}")), key=start_time, reverse=True
    )


def nearest_runs_folders() -> list[Path]:
    """Return the folders of runs in the current folder and above it, the nearest first."""
    here = Path.cwd()
    return [folder / RUNS for folder in (here, *here.parents) if (folder / RUNS).is_dir()]


def run_here() -> Path | None:
    """Return the run that holds the current folder, or else the newest run nearby."""
    around = (one for one in (Path.cwd(), *Path.cwd().parents) if os.path.exists(one / MANIFEST))
    nearby = (run for root in nearest_runs_folders() for run in runs_newest_first(root))
    return next(around, None) or next(nearby, None)


def create_run(root: Path) -> Path:
    root.mkdir(exist_ok=True)
    name = datetime.now(timezone.utc).strftime("run_%Y%m%d_%H%M%S")
    while True:
        with contextlib.suppress(FileExistsError):  # Another session took it first.
            folder = unused(root / name)
            folder.mkdir()
            return folder


def unused(path: Path) -> Path:
    """Return the path, with a number appended if it is taken."""
    numbered = (path.with_name(f"{path.name}_{number}") for number in itertools.count(2))
    return next(itertools.filterfalse(os.path.lexists, itertools.chain([path], numbered)))


def home_of(kernel: Path) -> Path:
    """Return the file beside which a kernel's problem is: a copy's original, or else the kernel."""
    return original_of(kernel) or kernel


def original_of(kernel: Path) -> Path | None:
    """Return the user's file that a run's or a sweep's copy began with, if it is still there."""
    for folder in kernel.parents:
        if folder.parent.name == cache.SWEEPS:
            with contextlib.suppress(SetupError):
                original = Path(os.fsdecode(read_limited(folder / SWEPT, _MAX_PATH_BYTES)))
                return original if os.path.isfile(original) else None
        if re.fullmatch(rf"iter_v[0-9]+|{WORK}", folder.name):
            with contextlib.suppress(SetupError):
                source = read_record(folder.parent / MANIFEST, Manifest).source_path
                original = Path(os.path.normpath(folder.parent / source))
                return original if os.path.isfile(original) else None
    return None


def autotune_choices_of(kernel: Path | None) -> dict[str, str]:
    """Return the autotune choices that a snapshot was timed with. Any other file has none."""
    for folder in kernel.parents if kernel else ():
        if folder.name.startswith("iter_v") and (folder / RESULT).is_file():
            return read_record(folder / RESULT, Evaluation).autotune_choices()
    return {}


def write_snapshot(folder: Path, sources: Sources, name: str) -> Path:
    """Copy the sources into a folder, and return the file to run.

    That is `name` in the folder, unless the file needs the folders above it. It then keeps its own
    name, in a copy of those folders.
    """
    main, *helpers = sources.files
    if sources.folders:
        home = folder.joinpath(_SOURCE_TREE, *sources.folders)
        for package in (home, *home.parents)[: sources.package_depth]:
            _write_if_new(package / "__init__.py", b"")
        name = main
    else:
        home = folder
    for helper in helpers:
        _write_if_new(Path(os.path.normpath(home / helper)), sources.files[helper])
    _write_if_new(home / name, sources.files[main])
    return home / name


def registers_operators(sources: Sources) -> bool:
    """Return whether the sources seem to register torch operators."""
    return any(map(_REGISTERS_OPERATORS.search, sources.files.values()))


def why_not_together(candidate: Sources, other: Sources) -> str | None:
    """Return why one of two versions might silently run the other's code in a shared process."""
    if registers_operators(candidate) and registers_operators(other):
        return "both versions register torch operators, whose names one process cannot keep apart"
    if other.depends_on_current_folder:
        return "it finds its sources from the current folder, not from __file__"
    return None


def _write_if_new(path: Path, content: bytes) -> None:
    """Write a file unless it has this content already.

    Another process may be building from it, and would take a new date for an edit.
    """
    if not holds(path, content):
        write_bytes(path, content)
