"""Reading a task.yml."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.problems.shapes import Shape, check_count, parse_number
from pytest_kernopt.problems.sources import read_limited

_MAX_BYTES = 1 << 20
_SCALARS = (int, float, str, bool, type(None))


@dataclass(frozen=True)
class Task:
    tests: tuple[Shape, ...] = ()
    benchmarks: tuple[Shape, ...] = ()


def read_task(path: Path) -> Task:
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
    return Task(_shapes(path, document, "tests"), _shapes(path, document, "benchmarks"))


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
    return named and all(isinstance(each, _SCALARS) for each in values)


def _value(value: Any) -> Any:
    if isinstance(value, list):
        return [_value(each) for each in value]
    # YAML 1.1 reads 1e6 as text.
    return parse_number(value) if isinstance(value, str) and "e" in value.lower() else value
