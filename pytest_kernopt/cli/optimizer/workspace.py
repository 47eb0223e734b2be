"""Manages the working copy in a run's folder, and protects the user's own files.

A version is checked out into the working copy, and the best one can be applied to the user's files.
A guard puts back the files that an agent must not change. It is for accidents, and is no sandbox.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import filelock

from pytest_kernopt.core import files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Record
from pytest_kernopt.core.sources import Sources, read_source
from pytest_kernopt.runs.history import layout
from pytest_kernopt.runs.history.layout import StoredRun

STEPS = "agent"
# While this file is in the working copy, the copy holds an agent's work that no iteration has.
BRIEF = "brief.md"
_CLAIM = f".{layout.WORK}.claimed"
_GUARD_PREFIX, _LISTING = "guard_", "files.json"


@contextlib.contextmanager
def reserved(run: Path) -> Iterator[None]:
    """Hold the run's working copy, or raise if another process or the user has it."""
    try:
        held = files.lock(run / layout.WORK).acquire(timeout=0)
    except filelock.Timeout:
        raise SetupError(
            f"another `kernopt optimize` is at work in {run}. Wait, or pass --kernopt-new-run."
        ) from None
    with held:
        if os.path.lexists(run / layout.WORK) and not (run / _CLAIM).exists():
            raise SetupError(
                f"{run / layout.WORK} is not ours, and the working copy goes there. "
                "Move it, or name another --run-dir."
            )
        (run / _CLAIM).touch()
        yield


def check_out(run: StoredRun, sources: Sources, name: str) -> Path:
    """Replace the working copy with these sources, and return the kernel's path in it.

    An agent's work that no iteration recorded is moved aside first.
    """
    work = run.folder / layout.WORK
    if (work / BRIEF).exists():
        shutil.move(work, layout.unused(run.folder / STEPS / f"v{len(run.iterations)}_unrecorded"))
    elif work.exists():
        shutil.rmtree(work)
    return layout.write_snapshot(work, sources, name)


def paths_beside(kernel: Path, sources: Sources) -> dict[Path, bytes]:
    """Return each source's path and content, given that the first lies at `kernel`."""
    (_, main), *helpers = sources.files.items()
    beside = {Path(os.path.normpath(kernel.parent / name)): content for name, content in helpers}
    return {kernel: main} | beside


def apply(
    kernel: Path, began_as: Sources, best: Sources, problem_files: Collection[Path]
) -> list[Path]:
    """Write the best version over the kernel and its helpers, and return the files written.

    It overwrites only what the run holds a snapshot of.
    """
    known = paths_beside(kernel, began_as)
    changes = {}
    for path, content in paths_beside(kernel, best).items():
        if (current := read_source(path) if path.exists() else None) == content:
            continue
        if path in problem_files:
            raise SetupError(f"not applied: it would change {path}, a file of the problem.")
        if current is not None and current != known.get(path):
            raise SetupError(f"not applied: {path} is not as the run knows it. Merge it by hand.")
        changes[path] = content
    for path, content in reversed(changes.items()):
        files.write_bytes(path.resolve(), content)
    return list(changes)


class _Listing(Record, frozen=True):
    """The guarded paths. The copy of each file, if it existed, has its position as its name."""

    paths: tuple[str, ...]


class Guard:
    """Copies of the files that an agent must not change, from which to put them back.

    The copies are on disk, in case this process is killed.
    """

    def __init__(self, root: Path, fixed: Iterable[Path], records: Iterable[Path]) -> None:
        """`records` may be rewritten by other sessions, and only have to stay readable."""
        self._fixed = {path: _content(path) for path in fixed}
        self._records = {path: _content(path) for path in filter(_is_readable, records)}
        root.mkdir(exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(prefix=_GUARD_PREFIX, dir=root))
        self._lock = files.lock(self._folder / _LISTING)
        self._lock.acquire()
        for position, content in enumerate(self._fixed.values()):
            if content is not None:
                (self._folder / str(position)).write_bytes(content)
        files.write_record(self._folder / _LISTING, _Listing(tuple(map(str, self._fixed))))

    def restore(self, keep_in: Path) -> list[Path]:
        """Put back the files that have changed, and return them.

        What they had become is kept in `keep_in`, as it may be the user's work.
        """
        changed = {path: old for path, old in self._fixed.items() if _content(path) != old}
        changed |= {path: old for path, old in self._records.items() if not _is_readable(path)}
        for path, old in changed.items():
            if (new := _content(path)) is not None:
                files.write_bytes(layout.unused(keep_in / path.name), new)
            if old is None:
                path.unlink()
            else:
                files.write_bytes(path.resolve(), old)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._lock.release()
        return list(changed)


def check_leftovers(root: Path) -> None:
    """Raise if a file has changed since a process was killed while guarding it.

    The change may be the agent's, or the user's since then, so the user must decide.
    """
    for listing in root.glob(f"{_GUARD_PREFIX}*/{_LISTING}"):
        with contextlib.suppress(filelock.Timeout), files.lock(listing).acquire(timeout=0):
            for position, name in enumerate(files.read_record(listing, _Listing).paths):
                copy = listing.with_name(str(position))
                if _content(Path(name)) != _content(copy):
                    undo = f"copy {copy} over it" if copy.exists() else "delete it"
                    raise SetupError(
                        f"{name} has changed since an agent's step began that never ended. If the "
                        f"agent changed it, {undo}. If you did, delete {listing.parent}."
                    )
            shutil.rmtree(listing.parent)


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if os.path.isfile(path) else None


def _is_readable(record: Path) -> bool:
    with contextlib.suppress(SetupError):
        return bool(files.read_versioned(record))
    return False
