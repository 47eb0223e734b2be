"""Every use of pytest's private API.

tests/backends/test_outside_apis.py names what a release of pytest has broken.
"""

import contextlib
import importlib
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import _pytest.main
import pytest
from _pytest.skipping import evaluate_xfail_marks


class InstalledModule(pytest.Module):
    """A collector of an installed module's tests, as if they stood in the file at `path`."""

    module_name: str

    def _getobj(self) -> ModuleType:
        return importlib.import_module(self.module_name)


@contextlib.contextmanager
def without_capture(config: pytest.Config) -> Iterator[None]:
    """Let output reach the terminal in a block, although a test is running."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    disabled = capture.global_and_fixture_disabled() if capture else contextlib.nullcontext()
    # As it resumes, pytest puts its own streams in the place of any that the test has set.
    with contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr), disabled:
        yield


def stop_rewriting_our_modules(plugins: pytest.PytestPluginManager) -> None:
    """Exempt our modules from assert rewriting, which with no cache parses them in every run."""
    hook: Any = plugins.rewrite_hook
    if isinstance(marked := getattr(hook, "_must_rewrite", None), set):
        marked -= {name for name in marked if name.partition(".")[0] == "pytest_kernopt"}


def option_names(config: pytest.Config, parser: pytest.Parser) -> dict[str, str]:
    """Return pytest's own table of each option's attribute by its names, which can be added to."""
    names: dict[str, str] = getattr(parser, "_opt2dest", None) or config._opt2dest  # type: ignore[attr-defined]
    return names


@contextlib.contextmanager
def allowing_any_path() -> Iterator[None]:
    """Let a file's path have `[` or `::`, which pytest takes for the start of a test's name."""
    resolve = _pytest.main.resolve_collection_argument

    def resolve_file_first(here: Path, arg: str, *args: Any, **kwargs: Any) -> Any:
        for end in (found.start() for found in re.finditer(r"::|\Z", str(arg))):
            if re.search(r"\[|::", path := str(arg)[:end]) and os.path.isfile(here / path):
                return resolve(here / path, f".{str(arg)[end:]}", *args, **kwargs)
        return resolve(here, arg, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_pytest.main, "resolve_collection_argument", resolve_file_first)
        yield


def uses_our_fixture(node: pytest.Item, name: str) -> bool:
    """Return whether `name` leads to the plugin's fixture, and not to a project's own."""
    info = getattr(node, "_fixtureinfo", None)
    if info is None or name not in info.names_closure:
        return False
    for definition in reversed(info.name2fixturedefs.get(name, ())):
        if definition.func.__module__ == f"{__package__}.fixtures":
            return True
        if name not in definition.argnames:
            break
    return False


def needs_shapes(metafunc: pytest.Metafunc) -> bool:
    """Return whether the test has the plugin's `shape`, and nothing has parametrized it yet."""
    is_parametrized = any("shape" in call.params for call in metafunc._calls[:1])
    return uses_our_fixture(metafunc.definition, "shape") and not is_parametrized


def ids_so_far(metafunc: pytest.Metafunc) -> int:
    """Return how many parts the test's ids have before the next parameter is added."""
    return len(metafunc._calls[0]._idlist) if metafunc._calls else 0


def id_parts(item: pytest.Item) -> list[str]:
    """Return the parts between the brackets of a parametrized test's id."""
    return list(item.callspec._idlist)  # type: ignore[attr-defined]


def test_id(item: pytest.Item) -> str:
    """Return the node id, without the @group that xdist before 3.9 adds under --dist=loadgroup."""
    if not getattr(item.config.option, "loadgroup", False):
        return item.nodeid
    before, name, _ = item.nodeid.rpartition(f"::{item.name}@")
    return before + name[:-1] if name else item.nodeid


def forget_failure(config: pytest.Config, nodeid: str) -> None:
    """Keep a failure that belongs to no test out of what --lf reruns."""
    failed = getattr(config.pluginmanager.get_plugin("lfplugin"), "lastfailed", {})
    for key in list(failed):
        if str(key) == nodeid:  # From pytest 9.2 on, the keys are not strings.
            del failed[key]


def tear_down_for(session: pytest.Session, nextitem: pytest.Item | None) -> None:
    """Finish the fixtures that `nextitem` does not share, as a test run here would have."""
    session._setupstate.teardown_exact(nextitem)


def new_temp_folder(config: pytest.Config, name: str) -> str | None:
    """Make a folder under pytest's temporary one. Return None if its tmpdir plugin is off."""
    factory: Any = getattr(config, "_tmp_path_factory", None)
    return str(factory.mktemp(name)) if factory else None


def expected_failure_reason(item: pytest.Item) -> str | None:
    """Return the reason of the test's xfail marker, if it has one that covers any failure."""
    xfail = evaluate_xfail_marks(item)
    covers = xfail is not None and xfail.raises is None and not item.config.option.runxfail
    return xfail.reason if xfail and covers else None


def silence_terminal(config: pytest.Config) -> None:
    """Have the terminal reporter write nowhere. It stays, because other plugins need it."""
    if config.pluginmanager.has_plugin("terminalreporter"):
        config.get_terminal_writer()._file = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115


def ignore_warning(config: pytest.Config, start: str) -> None:
    """Ignore a warning even under -W error, which pytest 9.1 applies amid pytest_configure."""
    warnings.filterwarnings("ignore", start)
    early = config.known_args_namespace
    early.pythonwarnings = [*(early.pythonwarnings or ()), f"ignore:{start}"]


def load_conftests(config: pytest.Config, folder: Path) -> None:
    """Load the conftest files that apply to a folder, as collecting it would."""
    config.pluginmanager._loadconftestmodules(
        folder,
        config.getoption("importmode"),
        config.rootpath,
        consider_namespace_packages=config.getini("consider_namespace_packages"),
    )
