"""Finding a candidate's problem on disk, and reading its task.yml. No user's code is imported."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import yaml

from pytest_kernopt.core import cache
from pytest_kernopt.core.cpp_text import as_utf8
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import read_limited, read_text
from pytest_kernopt.core.records import Ranking
from pytest_kernopt.core.sources import read_source, read_sources
from pytest_kernopt.problems.captured.calls import CALLS, is_captured
from pytest_kernopt.problems.definitions import schema
from pytest_kernopt.problems.shapes import Shape, check_count, parse_number

SUBMISSION = "@SUBMISSION@"

_MAX_BYTES, _MAX_DATA_BYTES = 1 << 20, 64 << 20
_SCALARS = (int, float, str, bool, type(None))
_TASK_NAMES = ("task.yml", "task.yaml")
# This reaches from solutions/correct/ to its task.
_LEVELS_UP = 2


@dataclass(frozen=True)
class Task:
    """What a task.yml says. `modules` has its Python files, by the names that import them."""

    tests: tuple[Shape, ...] = ()
    benchmarks: tuple[Shape, ...] = ()
    modules: dict[str, Path] = field(default_factory=dict)
    test_timeout_s: float | None = None
    benchmark_timeout_s: float | None = None
    ranking_by: Ranking = "geom"
    # The problem is another if one of these changes, although they hold no code.
    data_files: tuple[Path, ...] = ()


def read_task(path: Path) -> Task:
    """Read a task.yml. Raise SetupError if it is malformed or cannot be run here."""
    try:
        document = yaml.safe_load(read_limited(path, _MAX_BYTES))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(f"{path}{line}: {error.problem}. Correct the YAML.") from None
    except yaml.YAMLError:
        raise SetupError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: {error}. Correct the YAML.") from None
    if not isinstance(document, dict) or not (document.get("tests") or document.get("benchmarks")):
        raise SetupError(
            f"{path} lists no shapes. Add `tests:` or `benchmarks:`, "
            "each a list of lines such as `- {size: 1024, seed: 1}`."
        )
    tests, benchmarks = _shapes(path, document, "tests"), _shapes(path, document, "benchmarks")
    if document.get("multi_gpu"):
        raise SetupError(
            f"{path} is a multi-GPU task (`multi_gpu: true`), and only tasks for one GPU can be "
            "run here. Use the task's own eval.py."
        )
    if str(document.get("lang") or "py").lower() != "py" and document.get("files"):
        raise SetupError(
            f"{path} has `lang: {document['lang']!s:.20}`; only tasks with `lang: py` can be run "
            "here. Use the task's own runner."
        )
    return Task(
        tests,
        benchmarks,
        _modules(path, document.get("files") or []),
        _seconds(path, document, "test_timeout"),
        _seconds(path, document, "benchmark_timeout") or _seconds(path, document, "ranked_timeout"),
        _ranking(path, document),
    )


def _modules(path: Path, entries: Any) -> dict[str, Path]:
    modules = {}
    for entry in entries if isinstance(entries, list) else [None]:
        fields = entry if isinstance(entry, dict) else {}
        name, source = fields.get("name"), fields.get("source")
        if not (isinstance(name, str) and isinstance(source, str)):
            raise SetupError(
                f"{path}: `files` must be a list of lines such as "
                "`- {name: utils.py, source: ../utils.py}`."
            )
        # eval.py is GPU MODE's runner, which people leave behind when they copy a task.
        if source != SUBMISSION and name.endswith(".py") and name != "eval.py":
            file = Path(os.path.normpath(path.parent / source.replace("\\", "/")))
            if not os.path.isfile(file):
                raise SetupError(
                    f"{path} lists {source} under `files`, and {file} does not exist. "
                    "Copy that file too, or correct the path."
                )
            modules[name.removesuffix(".py")] = file
    return modules


def _seconds(path: Path, document: dict[Any, Any], key: str) -> float | None:
    if (written := document.get(key)) is None:
        return None
    value = _value(written)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise SetupError(f"{path}: `{key}` must be a number of seconds above 0.")
    return float(value)


def _ranking(path: Path, document: dict[Any, Any]) -> Ranking:
    """Return the task's ranking. A GPU MODE task, known by its `files`, has GPU MODE's default."""
    ranking: Ranking = document.get("ranking_by") or ("last" if document.get("files") else "geom")
    if ranking not in get_args(Ranking):
        raise SetupError(f"{path}: `ranking_by` must be one of {', '.join(get_args(Ranking))}.")
    return ranking


def _shapes(path: Path, document: dict[Any, Any], key: str) -> tuple[Shape, ...]:
    entries = document.get(key) or []
    if not isinstance(entries, list):
        raise SetupError(f"{path}: `{key}` must be a list, with `- ` before each shape.")
    check_count(len(entries))
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or not all(map(_is_dimension, entry, entry.values())):
            raise SetupError(
                f"{path}: entry {number} of `{key}` must map names to numbers, text or lists of "
                "them, as in `{size: 1024, seed: 1}`, with a space after each colon."
            )
    return tuple({name: _value(value) for name, value in entry.items()} for entry in entries)


def _is_dimension(name: Any, value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    named = isinstance(name, str) and name.isidentifier()
    return named and all(isinstance(item, _SCALARS) for item in values)


def _value(value: Any) -> Any:
    if isinstance(value, list):
        return [_value(item) for item in value]
    # YAML 1.1 reads 1e6 as text, and GPU MODE's runner reads "1024" as a number.
    return parse_number(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Problem:
    """Where a problem's files are, and what its task.yml says."""

    reference: Path | None
    task_file: Path | None
    task: Task

    def source_hash(self) -> str:
        """Return a hash of the reference, the task's modules and the local files that they need."""
        data = (read_text(file, _MAX_DATA_BYTES).split() for file in self.task.data_files)
        return cache.digest(*(read_sources(file).hash for file in self._modules()), *data)

    def files(self) -> list[Path]:
        """Return every file that belongs to the problem."""
        used = (file.parent / name for file in self._modules() for name in read_sources(file).files)
        return [*used, *self.task.data_files, *filter(None, [self.task_file])]

    def reference_code(self) -> Path:
        """Return the Python file to import for the reference."""
        assert self.reference is not None
        is_definition = self.reference.suffix == ".json"
        return (
            schema.read_problem(self.reference).reference_file()
            if is_definition
            else self.reference
        )

    def _modules(self) -> list[Path]:
        files = dict.fromkeys(filter(None, (self.reference, *self.task.modules.values())))
        return [file for file in files if file not in self.task.data_files]


def problem_hash(problems: Iterable[Problem]) -> str:
    """Return one hash for the sources of these problems, in whatever order."""
    return cache.digest(*sorted({problem.source_hash() for problem in problems}))


def problem_title(problems: Iterable[Problem]) -> str:
    """Return a name for these problems, made of each reference's folder and file."""
    references = filter(None, (problem.reference for problem in problems))
    return ", ".join(sorted("/".join(path.parts[-2:]) for path in references)) or "no reference"


def find_problem(candidate: Path, ref: Path | None) -> Problem:
    """Return the problem that `ref` names, or else the one beside the candidate.

    `ref` may be a .py file, a task.yml, a definition or their folder.
    """
    if ref is not None and not ref.exists():
        raise SetupError(f"the reference {ref} does not exist. Check the path.")
    if definition := _definition_for(candidate, ref):
        return _defined_problem(definition)
    if ref is None or ref.is_dir():
        folder = ref or _problem_folder(candidate)
        task_file = _first([folder], _TASK_NAMES)
    elif ref.suffix == ".py":
        folder, task_file = ref.parent, _first([ref.parent, candidate.parent], _TASK_NAMES)
    elif ref.suffix in (".yml", ".yaml"):
        folder, task_file = ref.parent, ref
    else:
        raise SetupError(
            f"the reference {ref} must be a .py file, a task.yml, a definition or their folder."
        )
    task = read_task(task_file) if task_file else Task()
    is_named = ref is not None and ref.suffix == ".py" and ref.is_file()
    reference = (
        ref if is_named else task.modules.get("reference") or _first([folder], ["reference.py"])
    )
    if ref == folder and not reference:
        raise SetupError(f"{ref} holds no reference.py. Name the reference's file.")
    if reference and is_captured(reference):
        task = replace(task, data_files=(reference.with_name(CALLS),))
    return Problem(reference, task_file, task)


def _definition_for(candidate: Path, ref: Path | None) -> Path | None:
    """Return the definition that applies. A task.yml beside it goes first, but for a JSON file."""
    if ref is not None and not ref.is_dir():
        return ref if ref.suffix == ".json" else None
    is_solution = candidate.suffix == ".json" and candidate.is_file()
    if not is_solution and _first([ref or candidate.parent], _TASK_NAMES):
        return None
    if ref is not None:
        return _first([ref], [schema.DEFINITION])
    return schema.find_definition(candidate) if is_solution or candidate.suffix != ".json" else None


def _defined_problem(path: Path) -> Problem:
    """Return a definition's problem. Its smallest workload also runs where nothing can be timed."""
    defined = schema.read_problem(path)
    by_size = sorted(defined.shapes, key=lambda shape: math.prod(shape.values()))
    data_files = tuple(filter(None, (path, defined.workloads_path)))
    task = Task(tuple(by_size[:1]), tuple(defined.shapes), data_files=data_files)
    return Problem(path, defined.workloads_path, task)


def _problem_folder(candidate: Path) -> Path:
    """Return the candidate's folder, or that of a GPU MODE task above if it has no problem."""
    if _first([candidate.parent], ["reference.py", *_TASK_NAMES]) is None:
        above = _first(candidate.parents[1 : 1 + _LEVELS_UP], _TASK_NAMES)
        if above and SUBMISSION.encode() in as_utf8(read_source(above)):
            return above.parent
    return candidate.parent


def _first(folders: Iterable[Path], names: Iterable[str]) -> Path | None:
    paths = (folder / name for folder in folders for name in names)
    return next(filter(Path.is_file, paths), None)
