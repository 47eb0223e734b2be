"""The import of candidates and references from their files."""

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType

from pytest_kernopt.backends.torch import flags
from pytest_kernopt.core import cache
from pytest_kernopt.core.introspection import file_of_module
from pytest_kernopt.core.sources import package_root, read_sources, with_constants


@dataclass(frozen=True)
class Loaded:
    """An imported file, with the modules of the local files that it imports."""

    module: ModuleType
    local_modules: tuple[ModuleType, ...]
    source_hash: str
    # It set these precision flags. They are put back, and set again for its calls.
    flags: flags.Flags


class _FreshLoader(importlib.machinery.SourceFileLoader):
    """A loader that ignores .pyc files, which miss a same-size edit within the same second."""

    constants: Mapping[str, object] = {}

    def get_code(self, fullname: str) -> CodeType:
        source: bytes | ast.Module = self.get_data(self.path)
        if self.constants:
            source = with_constants(ast.parse(source, self.path), dict(self.constants))
        return compile(source, self.path, "exec", dont_inherit=True)


@dataclass(frozen=True)
class _TaskFinder:
    """A finder that treats a task.yml on sys.path as a folder with the modules that it lists."""

    task_file: Path
    modules: Mapping[str, Path]

    def find_spec(
        self, name: str, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.modules:
            return None
        spec = _spec(name, _FreshLoader(name, str(self.modules[name])))
        spec.loader_state = self.task_file
        return spec


class Loader:
    """A loader of each file once, which keeps apart the like-named helpers of different places.

    A place is a folder, or a task.yml.
    """

    def __init__(self, building: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._building = building
        self._loaded: dict[tuple[Path, str], Loaded] = {}
        self._tasks: dict[Path, _TaskFinder] = {}
        self._places: set[Path] = set()
        self._entered: list[Path] = []
        self._copies: dict[Path, set[str]] = {}
        self._set_aside: dict[tuple[Path, str], dict[str, ModuleType]] = {}

    def add_task(self, task_file: Path, modules: Mapping[str, Path]) -> None:
        """Make a task.yml a place, which holds the modules that it lists."""
        self._tasks[task_file] = _TaskFinder(task_file, modules)

    def keep_apart(self, places: Iterable[Path]) -> None:
        """Have modules already imported from these places give way to the places entered."""
        if not self._places.issuperset(places := tuple(places)):
            self._places.update(places)
            self._entered = []

    def pass_over_copies(self, place: Path, modules: Iterable[ModuleType]) -> None:
        """Have a place use these modules themselves, where it holds unchanged copies of them.

        A copy would have classes and functions of its own, which equal none in the inputs.
        """
        copies = {module.__name__ for module in modules if _has_copy_of(place, module)}
        if copies != self._copies.get(place, set()):
            self._copies[place], self._entered = copies, []

    def enter(self, places: Iterable[Path]) -> None:
        """Make `import name` find these places' modules, the last place's first."""
        wanted = list(dict.fromkeys(places))
        if wanted == self._entered and sys.path[:1] == list(map(str, wanted[-1:])):
            return
        self._entered = wanted
        providers: dict[str, Path] = {}
        for place in wanted:
            self._places.add(place)
            entry, task = str(place), self._tasks.get(place)
            sys.path[:] = [entry, *(other for other in sys.path if other != entry)]
            sys.path_importer_cache[entry] = task or _folder_finder(entry)
            names = task.modules if task else _module_names(place, place.stat().st_mtime_ns)
            copies = self._copies.get(place, set()) & providers.keys()
            providers.update({name: place for name in names if name not in copies})
        for name, place in providers.items():
            self._prefer(place, name)

    @contextlib.contextmanager
    def entered(self, places: Iterable[Path]) -> Iterator[None]:
        """Enter these places for the block, and the earlier ones again after it."""
        before = self._entered
        self.enter(places)
        try:
            yield
        finally:
            self.enter(before)

    def load(
        self,
        path: Path,
        constants: Mapping[str, object] | None = None,
        inherited: Mapping[str, object] | None = None,
    ) -> Loaded:
        """Import a file, with `constants` in place of its top-level values of those names.

        Its namespace begins with the `inherited` names.
        """
        key = path, variant_of(constants, inherited)
        if key not in self._loaded:
            sources = read_sources(path)
            with self._building(), flags.set_to(flags.pinned()) as changes:
                module = _import(path, constants or {}, inherited or {})
            files = {os.path.normpath(path.parent / name) for name in sources.files}
            modules = [mod for mod in list(sys.modules.values()) if file_of_module(mod) in files]
            self._loaded[key] = Loaded(module, tuple(modules), sources.hash, changes)
        return self._loaded[key]

    def _prefer(self, place: Path, name: str) -> None:
        """Set aside another place's module of this name, and bring back this place's."""
        if name in sys.modules:
            family = [member for member in sys.modules if member.partition(".")[0] == name]
            origin = _place_of(family)
            if origin != place and origin in self._places:
                self._set_aside[origin, name] = {
                    member: sys.modules.pop(member) for member in family
                }
        if name not in sys.modules:
            sys.modules.update(self._set_aside.pop((place, name), {}))


def variant_of(
    constants: Mapping[str, object] | None, inherited: Mapping[str, object] | None
) -> str:
    """Return what tells apart two imports of one file. Inherited values live as long as we do."""
    identities = [(name, id(value)) for name, value in (inherited or {}).items()]
    return repr(constants or {}) + (repr(identities) if identities else "")


def _folder_finder(folder: str) -> importlib.machinery.FileFinder:
    return importlib.machinery.FileFinder(
        folder,
        (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
        (_FreshLoader, importlib.machinery.SOURCE_SUFFIXES),
    )


@functools.lru_cache
def _module_names(folder: Path, changed_ns: int) -> list[str]:
    """Return a folder's modules. Paired timing asks for them before every sample."""
    paths = (path for path in folder.iterdir() if path.stem != "conftest")
    return [path.stem for path in paths if path.suffix == ".py" or any(path.glob("*.py"))]


def _has_copy_of(place: Path, module: ModuleType) -> bool:
    """Return whether a folder has a copy of a one-file module, and of all that it imports."""
    copy, file = place / f"{module.__name__}.py", file_of_module(module)
    if file is None or not copy.is_file() or copy == Path(file):
        return False
    return [*read_sources(copy).files.values()] == [*read_sources(Path(file)).files.values()]


def _place_of(family: list[str]) -> Path | None:
    """Return the place that a top-level module, or a package and its parts, came from."""
    for member in family:
        if file := file_of_module(sys.modules[member]):
            state = getattr(sys.modules[member].__spec__, "loader_state", None)
            if isinstance(state, Path):
                return state
            path = Path(file).parent if Path(file).name == "__init__.py" else Path(file)
            return path.parents[member.count(".")]
    return None


def _import(
    path: Path, constants: Mapping[str, object], inherited: Mapping[str, object]
) -> ModuleType:
    # Under its own name, select.py or random.py would hide another module.
    name = f"kernopt_{cache.digest(path, constants)}"
    if package := _package_of(path):
        name = f"{package}.{name}"
    loader = _FreshLoader(name, str(path))
    loader.constants = constants
    module = sys.modules[name] = importlib.util.module_from_spec(_spec(name, loader))
    vars(module).update(inherited)
    loader.exec_module(module)
    return module


def _spec(name: str, loader: _FreshLoader) -> importlib.machinery.ModuleSpec:
    spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    assert spec is not None
    return spec


def _package_of(path: Path) -> str:
    """Return the package that holds the file, and make it importable for relative imports."""
    root = package_root(path)
    if root != path.parent and str(root) not in sys.path:
        sys.path.insert(0, str(root))
    return ".".join(path.parent.relative_to(root).parts)
