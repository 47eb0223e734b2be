"""Gathers the checks and formats that the plugin, other plugins and conftest files register."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.sources import read_source
from pytest_kernopt.harness.check import Check
from pytest_kernopt.plugin import internals
from pytest_kernopt.problems.format import Format

Extension = TypeVar("Extension", Check, Format)


def checks_of(item: pytest.Item, kernel: Path | None) -> list[type[Check]]:
    """Return a test's checks in their order, whether they are on or off."""
    checks = _gather(Check, item.config, _hooks_of(item, kernel))
    names = [check.name for check in checks]
    for name in names:
        if not re.fullmatch(r"[\w-]+", name) or name == "all":
            raise SetupError(
                f"a check is named {name!r}. Use letters, digits, - and _, and not `all`."
            )
        if names.count(name) > 1:
            raise SetupError(f"two checks are named {name!r}. Rename yours.")
    return checks


def check_defaults(items: Iterable[pytest.Item], kernel: Path | None) -> dict[str, bool]:
    """Return each check that any of these tests has, and whether it is on by default."""
    per_folder = {item.path.parent: item for item in items}.values()
    return {check.name: check.default for item in per_folder for check in checks_of(item, kernel)}


def formats_of(item: pytest.Item, kernel: Path | None) -> list[Format]:
    """Return the formats that a test's files may be in, in the order in which they are tried."""
    return [format() for format in _gather(Format, item.config, _hooks_of(item, kernel))]


def known_formats(config: pytest.Config, kernel: Path | None) -> list[Format]:
    """Return every format that is known before collection, with those beside `kernel`."""
    _load_conftests(config, kernel)
    return [format() for format in _gather(Format, config, [config.hook])]


def _hooks_of(item: pytest.Item, kernel: Path | None) -> list[Any]:
    """Return the hooks of the conftest files above the test, and above the `--kernel` file."""
    _load_conftests(item.config, kernel)
    return [item.ihook, *([item.session.gethookproxy(kernel)] if kernel else [])]


def _load_conftests(config: pytest.Config, kernel: Path | None) -> None:
    """Load those above the kernel. pytest would only in collection, if a test lay beside them."""
    if kernel is not None and _has_extending_conftest(kernel.parent):
        internals.load_conftests(config, kernel.parent)


@functools.cache
def _has_extending_conftest(folder: Path) -> bool:
    conftests = filter(Path.is_file, (above / "conftest.py" for above in (folder, *folder.parents)))
    return any(
        re.search(rb"pytest_kernopt_(checks|formats|result)", read_source(file))
        for file in conftests
    )


def _gather(
    base: type[Extension], config: pytest.Config, hooks: list[Any]
) -> list[type[Extension]]:
    """Return the subclasses of `base` that the hooks name, each once and in their order."""
    hook_name, found = f"pytest_kernopt_{base.__name__.lower()}s", []
    answers = (answer for hook in hooks for answer in getattr(hook, hook_name)(config=config))
    for returned in answers:
        for kind in returned if isinstance(returned, Iterable) else [returned]:
            if not (isinstance(kind, type) and issubclass(kind, base)):
                raise SetupError(
                    f"{hook_name} returned {kind!r:.80}. It must return a list of classes that "
                    f"derive from pytest_kernopt.{base.__name__}."
                )
            if not isinstance(getattr(kind, "name", None), str):
                raise SetupError(f'{kind.__name__} has no name. Give it one, as in name = "mine".')
            found.append(kind)
    return sorted(dict.fromkeys(found), key=lambda kind: kind.order)
