"""Gathers the checks and formats that the plugin, other plugins and conftest files register."""

import functools
import inspect
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import pytest

from pytest_kernopt.core.errors import SetupError, problem_at_fault
from pytest_kernopt.core.settings import Settings
from pytest_kernopt.core.sources import read_source
from pytest_kernopt.harness.check import Check
from pytest_kernopt.plugin import internals
from pytest_kernopt.problems.format import Format

Extension = TypeVar("Extension", Check, Format)

# What another package's subclass may set. The other members are for the built-in ones.
_PUBLIC = {
    *("name", "default", "remedy", "after_call", "why_unavailable", "fail"),
    *("candidate_names", "reference_names", "load"),
}
# The first release let a project give its own check one of these names, so that one holds.
_LATER_CHECKS = {"gradients", "graph", "huge", "values"}
# A conftest.py can get a hook from another module without naming it.
_MAY_EXTEND = re.compile(rb"pytest_kernopt_(checks|formats|result)|import\s+\*")


def checks_of(item: pytest.Item, settings: Settings) -> list[type[Check]]:
    """Return a test's checks in their order, whether they are on or off."""
    checks = _gather(Check, item.config, _hooks_of(item, settings))
    own = {check.name for check in checks if not _is_built_in(check)} & _LATER_CHECKS
    checks = [check for check in checks if check.name not in own or not _is_built_in(check)]
    names = [check.name for check in checks]
    for name in names:
        if not re.fullmatch(r"[\w-]+", name) or name == "all":
            raise SetupError(
                f"a check is named {name!r}. Use letters, digits, - and _, and not `all`."
            )
        if names.count(name) > 1:
            raise SetupError(f"two checks are named {name!r}. Rename yours.")
    return checks


def _is_built_in(check: type[Check]) -> bool:
    return check.__module__.startswith("pytest_kernopt.")


def check_defaults(items: Iterable[pytest.Item], settings: Settings) -> dict[str, bool]:
    """Return each check that any of these tests has, and whether it is on by default."""
    per_folder = {item.path.parent: item for item in items}.values()
    return {check.name: check.default for item in per_folder for check in checks_of(item, settings)}


def formats_of(item: pytest.Item, settings: Settings) -> list[Format]:
    """Return the formats that a test's files may be in, in the order in which they are tried."""
    return [format() for format in _gather(Format, item.config, _hooks_of(item, settings))]


def known_formats(config: pytest.Config, kernels: Iterable[Path] = ()) -> list[Format]:
    """Return every format that is known before collection, with those beside `kernels`."""
    _load_conftests(config, kernels)
    return [format() for format in _gather(Format, config, [config.hook])]


def _hooks_of(item: pytest.Item, settings: Settings) -> list[Any]:
    """Return the hooks of the conftest files above the test, and above any `--kernel` file."""
    per_folder = {kernel.parent: kernel for kernel in settings.users_kernels}.values()
    _load_conftests(item.config, per_folder)
    return [item.ihook, *map(item.session.gethookproxy, per_folder)]


def _load_conftests(config: pytest.Config, kernels: Iterable[Path]) -> None:
    """Load the conftest files above these kernels, which pytest does only for tests beside them."""
    for folder in filter(_has_extending_conftest, (kernel.parent for kernel in kernels)):
        internals.load_conftests(config, folder)


@functools.cache
def _has_extending_conftest(folder: Path) -> bool:
    conftests = filter(Path.is_file, (above / "conftest.py" for above in (folder, *folder.parents)))
    return any(_MAY_EXTEND.search(read_source(file)) for file in conftests)


def _gather(
    base: type[Extension], config: pytest.Config, hooks: list[Any]
) -> list[type[Extension]]:
    """Return the subclasses of `base` that the hooks name, each once and in their order."""
    hook_name, found = f"pytest_kernopt_{base.__name__.lower()}s", list[Any]()
    with problem_at_fault(hook_name):
        for hook in hooks:
            for returned in getattr(hook, hook_name)(config=config):
                found += returned if isinstance(returned, Iterable) else [returned]
        for kind in found:
            if not (isinstance(kind, type) and issubclass(kind, base)):
                raise SetupError(
                    f"{hook_name} returned {kind!r:.80}. It must return a list of classes that "
                    f"derive from pytest_kernopt.{base.__name__}."
                )
            if not kind.__module__.startswith("pytest_kernopt.") or kind is base:
                _refuse_mistakes(kind, base)
    return sorted(dict.fromkeys(found), key=lambda kind: kind.order)


def _refuse_mistakes(kind: Any, base: type) -> None:
    """Raise for another package's class that would crash later, or could never fail."""
    if not isinstance(getattr(kind, "name", None), str):
        raise SetupError(f'{kind.__name__} has no name as text. Give it one, as in name = "mine".')
    own = {name for name in vars(base) if getattr(kind, name) is not getattr(base, name)}
    if taken := sorted(name for name in own - _PUBLIC if not name.startswith("__")):
        raise SetupError(f"{kind.__name__}.{taken[0]} has a name that kernopt uses. Rename it.")
    needed = "after_call" if base is Check else "load"
    method = getattr(kind, needed)
    if (
        needed not in own
        or inspect.isgeneratorfunction(method)
        or inspect.iscoroutinefunction(method)
    ):
        raise SetupError(f"{kind.__name__} must define {needed}, as a plain method.")
    if base is Format:
        for names in (kind.candidate_names, kind.reference_names):
            if isinstance(names, str) or not names:
                raise SetupError(
                    f"{kind.__name__} needs candidate_names and reference_names, each a tuple "
                    'such as ("forward",).'
                )
    kind()  # An __init__ that needs arguments raises here, where the error names the hook.
