"""Finding a candidate's problem on disk. Nothing here imports the user's code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.problems.shapes import Shape
from pytest_kernopt.problems.sources import parameters
from pytest_kernopt.problems.task import Task, read_task

_TASK_NAMES = ("task.yml", "task.yaml")


@dataclass(frozen=True)
class Problem:
    reference: Path | None
    task_file: Path | None
    task: Task
    # The parameters of generate_input, where its source shows them.
    dimensions: list[str] | None

    def check_dims(self, dims: Mapping[str, Any], shapes: Iterable[Shape]) -> None:
        """Refuse a dimension that the problem lacks: it may be a mistyped option."""
        known = self.dimensions
        if known is None:
            known = list(dict.fromkeys(name for shape in shapes for name in shape)) or list(dims)
        for name in dims:
            if name not in known:
                raise SetupError(
                    f"--{name} is neither an option nor a dimension of this problem. "
                    f"Its dimensions are: {', '.join(known) or 'none'}."
                )


def check_candidate(path: Path) -> None:
    if not path.is_file():
        what = "is a folder" if path.is_dir() else "does not exist"
        raise SetupError(f"the kernel {path} {what}. Name the file that defines custom_kernel.")
    if path.suffix != ".py":
        raise SetupError(f"the kernel {path} must be a .py file that defines custom_kernel(data).")


def find_problem(candidate: Path, ref: Path | None) -> Problem:
    """The problem that `ref` names (a .py file, a task.yml or a folder), else the candidate's."""
    if ref is not None and not ref.exists():
        raise SetupError(f"the reference {ref} does not exist. Check the path.")
    if ref is None or ref.is_dir():
        folder = ref or candidate.parent
        reference, task_file = _first([folder], ["reference.py"]), _first([folder], _TASK_NAMES)
        if ref and not reference:
            raise SetupError(f"{ref} holds no reference.py. Name the reference's file.")
    elif ref.suffix == ".py":
        reference, task_file = ref, _first([ref.parent, candidate.parent], _TASK_NAMES)
    elif ref.suffix in (".yml", ".yaml"):
        reference, task_file = _first([ref.parent], ["reference.py"]), ref
    else:
        raise SetupError(f"the reference {ref} must be a .py file, a task.yml or their folder.")
    return Problem(
        reference,
        task_file,
        read_task(task_file) if task_file else Task(),
        parameters(reference or candidate, "generate_input"),
    )


def _first(folders: Iterable[Path], names: Iterable[str]) -> Path | None:
    return next(filter(Path.is_file, (f / name for f in folders for name in names)), None)
