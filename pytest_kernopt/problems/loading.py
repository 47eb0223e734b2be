"""Importing candidates and references from their files."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType

from pytest_kernopt.problems.sources import package_root, read_sources

__tracebackhide__ = True


@dataclass(frozen=True)
class Loaded:
    module: ModuleType
    local_modules: tuple[ModuleType, ...]
    source_hash: str


class _FreshLoader(importlib.machinery.SourceFileLoader):
    """Ignores .pyc files, which miss an edit that keeps the size within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class Loader:
    """Loads each file once, and keeps apart the like-named helpers of different folders."""

    def __init__(self, building: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._building = building
        self._loaded: dict[Path, Loaded] = {}
        self._folders: set[Path] = set()
        self._entered: list[Path] = []
        self._set_aside: dict[tuple[Path, str], dict[str, ModuleType]] = {}

    def enter(self, folders: Iterable[Path]) -> None:
        """Make `import name` find these folders' modules, the last folder's first."""
        wanted = list(dict.fromkeys(folders))
        if wanted == self._entered and sys.path[:1] == list(map(str, wanted[-1:])):
            return
        self._entered = wanted
        for folder in wanted:
            self._folders.add(folder)
            entry = str(folder)
            sys.path[:] = [entry, *(other for other in sys.path if other != entry)]
            sys.path_importer_cache[entry] = importlib.machinery.FileFinder(
                entry,
                (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
                (_FreshLoader, importlib.machinery.SOURCE_SUFFIXES),
            )
            for path in folder.iterdir():
                if path.stem != "conftest" and (path.suffix == ".py" or any(path.glob("*.py"))):
                    self._prefer(folder, path.stem)

    def load(self, path: Path) -> Loaded:
        if path not in self._loaded:
            sources = read_sources(path)
            with self._building():
                module = _import(path)
            files = {os.path.normpath(path.parent / name) for name in sources.files}
            modules = (each for each in list(sys.modules.values()) if _file_of(each) in files)
            self._loaded[path] = Loaded(module, tuple(modules), sources.hash)
        return self._loaded[path]

    def _prefer(self, folder: Path, name: str) -> None:
        if name in sys.modules:
            family = [each for each in sys.modules if each.partition(".")[0] == name]
            home = _home_of(family)
            if home != folder and home in self._folders:
                self._set_aside[home, name] = {each: sys.modules.pop(each) for each in family}
        if name not in sys.modules:
            sys.modules.update(self._set_aside.pop((folder, name), {}))


def _file_of(module: object) -> str | None:
    # Not getattr, which would wake lazy modules.
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return file if isinstance(file, str) else None


def _home_of(family: list[str]) -> Path | None:
    """The sys.path folder that a top-level module, or a package and its parts, came from."""
    for member in family:
        if file := _file_of(sys.modules[member]):
            depth = member.count(".") + (Path(file).name == "__init__.py")
            return Path(file).parents[depth]
    return None


def _import(path: Path) -> ModuleType:
    # Under its own name, select.py or random.py would hide another module.
    name = f"kernopt_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if package := _package_of(path):
        name = f"{package}.{name}"
    loader = _FreshLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _package_of(path: Path) -> str:
    """The package that holds the file, made importable so that relative imports work."""
    root = package_root(path)
    if root != path.parent and str(root) not in sys.path:
        sys.path.insert(0, str(root))
    return ".".join(path.parent.relative_to(root).parts)
