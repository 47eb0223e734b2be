"""The working copy in a run's folder, and the way from it back to the user's files."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from pytest_kernopt.core import files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.sources import Sources, read_source
from pytest_kernopt.runs.history import layout, snapshot
from pytest_kernopt.runs.history.stored import StoredRun

STEPS = "agent"
# While it is in the working copy, that holds an agent's work which no iteration has.
BRIEF = "brief.md"
_CLAIM = f".{layout.WORK}.claimed"


@contextlib.contextmanager
def reserved(run: Path) -> Iterator[None]:
    lock = files.lock(run / layout.WORK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise SetupError(
            f"another `kernopt optimize` is at work in {run}. Wait, or pass --kernopt-new-run."
        ) from None
    try:
        if os.path.lexists(run / layout.WORK) and not (run / _CLAIM).exists():
            raise SetupError(
                f"{run / layout.WORK} is not ours, and the working copy goes there. "
                "Move it, or name another --run-dir."
            )
        (run / _CLAIM).touch()
        yield
    finally:
        lock.release()


def check_out(run: StoredRun, sources: Sources, name: str) -> Path:
    work = run.folder / layout.WORK
    if (work / BRIEF).exists():
        shutil.move(work, layout.unused(run.folder / STEPS / f"v{len(run.iterations)}_unrecorded"))
    elif work.exists():
        shutil.rmtree(work)
    return snapshot.write(work, sources, name)


def paths_beside(kernel: Path, sources: Sources) -> dict[Path, bytes]:
    """Where the sources lie if `kernel` is the first."""
    (_, main), *helpers = sources.files.items()
    return {kernel: main} | {Path(os.path.normpath(kernel.parent / n)): c for n, c in helpers}


def apply(
    kernel: Path, began_as: Sources, best: Sources, untouchable: Collection[Path]
) -> list[Path]:
    """Returns the files written. It overwrites only what the run holds a snapshot of."""
    known = paths_beside(kernel, began_as)
    changes = {}
    for path, content in paths_beside(kernel, best).items():
        if (current := read_source(path) if path.exists() else None) == content:
            continue
        if path in untouchable:
            raise SetupError(f"not applied: it would change {path}, a file of the problem.")
        if current is not None and current != known.get(path):
            raise SetupError(f"not applied: {path} is not as the run knows it. Merge it by hand.")
        changes[path] = content
    for path, content in reversed(changes.items()):
        files.write_bytes(path.resolve(), content)
    return list(changes)
