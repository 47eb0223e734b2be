"""Importing candidates and references from their files."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType

from pytest_kernopt.problems.sources import read_sources

__tracebackhide__ = True


@dataclass(frozen=True)
class Loaded:
    module: ModuleType
    helpers: tuple[ModuleType, ...]
    source_hash: str


class _FreshLoader(importlib.machinery.SourceFileLoader):
    """Ignores .pyc files, which miss an edit that keeps the size within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class Loader:
    """Loads each file once, and keeps apart the like-named helpers of different folders."""

    def __init__(self, building: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._building = building
        self._loaded: dict[Path, Loaded] = {}
        self._folders: set[Path] = set()
        self._set_aside: dict[Path, ModuleType] = {}

    def enter(self, folders: Iterable[Path]) -> None:
        """Make `import name` find name.py in these folders, the last one first."""
        for folder in folders:
            self._folders.add(folder)
            entry = str(folder)
            sys.path[:] = [entry, *(other for other in sys.path if other != entry)]
            sys.path_importer_cache[entry] = importlib.machinery.FileFinder(
                entry,
                (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
                (_FreshLoader, importlib.machinery.SOURCE_SUFFIXES),
            )
            for file in folder.glob("*.py"):
                self._prefer(file)

    def load(self, path: Path) -> Loaded:
        if path not in self._loaded:
            sources = read_sources(path)
            with self._building():
                module = _import(path)
            helpers = (sys.modules.get(Path(name).stem) for name in list(sources.files)[1:])
            self._loaded[path] = Loaded(module, tuple(filter(None, helpers)), sources.hash)
        return self._loaded[path]

    def _prefer(self, file: Path) -> None:
        name = file.stem
        origin = _origin(sys.modules.get(name))
        if origin and origin != file and origin.parent in self._folders and name != "conftest":
            self._set_aside[origin] = sys.modules.pop(name)
        if name not in sys.modules and file in self._set_aside:
            sys.modules[name] = self._set_aside.pop(file)


def _origin(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file) if file else None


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
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    if root != path.parent and str(root) not in sys.path:
        sys.path.insert(0, str(root))
    return ".".join(path.parent.relative_to(root).parts)
