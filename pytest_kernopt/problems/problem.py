"""Finding a candidate's problem on disk. Nothing here imports the user's code."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_kernopt.core import cache
from pytest_kernopt.core.cpp_text import as_utf8
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.sources import read_source, read_sources
from pytest_kernopt.problems.task import SUBMISSION, Task, read_task

_TASK_NAMES = ("task.yml", "task.yaml")
# As far as from solutions/correct/ to its task.
_LEVELS_UP = 2


@dataclass(frozen=True)
class Problem:
    reference: Path | None
    task_file: Path | None
    task: Task

    def source_hash(self) -> str:
        return cache.digest(*(read_sources(file).hash for file in self._modules()))

    def files(self) -> list[Path]:
        used = (file.parent / name for file in self._modules() for name in read_sources(file).files)
        return [*used, *filter(None, [self.task_file])]

    def _modules(self) -> list[Path]:
        return list(dict.fromkeys(filter(None, (self.reference, *self.task.modules.values()))))


def problem_hash(problems: Iterable[Problem]) -> str:
    return cache.digest(*sorted({problem.source_hash() for problem in problems}))


def problem_title(problems: Iterable[Problem]) -> str:
    references = filter(None, (problem.reference for problem in problems))
    return ", ".join(sorted("/".join(each.parts[-2:]) for each in references)) or "no reference"


def find_problem(candidate: Path, ref: Path | None) -> Problem:
    """The problem that `ref` names (a .py file, a task.yml or a folder), else the candidate's."""
    if ref is not None and not ref.exists():
        raise SetupError(f"the reference {ref} does not exist. Check the path.")
    if ref is None or ref.is_dir():
        folder = ref or _problem_folder(candidate)
        task_file = _first([folder], _TASK_NAMES)
    elif ref.suffix == ".py":
        folder, task_file = ref.parent, _first([ref.parent, candidate.parent], _TASK_NAMES)
    elif ref.suffix in (".yml", ".yaml"):
        folder, task_file = ref.parent, ref
    else:
        raise SetupError(f"the reference {ref} must be a .py file, a task.yml or their folder.")
    task = read_task(task_file) if task_file else Task()
    if ref is not None and ref.suffix == ".py" and ref.is_file():
        return Problem(ref, task_file, task)
    reference = task.modules.get("reference") or _first([folder], ["reference.py"])
    if ref == folder and not reference:
        raise SetupError(f"{ref} holds no reference.py. Name the reference's file.")
    return Problem(reference, task_file, task)


def _problem_folder(candidate: Path) -> Path:
    """The candidate's own, unless that has no problem and lies inside a GPU MODE task's."""
    if _first([candidate.parent], ["reference.py", *_TASK_NAMES]) is None:
        above = _first(candidate.parents[1 : 1 + _LEVELS_UP], _TASK_NAMES)
        if above and SUBMISSION.encode() in as_utf8(read_source(above)):
            return above.parent
    return candidate.parent


def _first(folders: Iterable[Path], names: Iterable[str]) -> Path | None:
    return next(filter(Path.is_file, (f / name for f in folders for name in names)), None)
