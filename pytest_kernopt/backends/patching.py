"""Patching other packages' functions, and keeping track of those that a release has changed.

Every patch belongs to a `Feature`. A name that is missing is recorded there, so that whatever
relies on the feature can say NOT CHECKED in place of passing in silence.
"""

import contextlib
import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

Wrapper = Callable[..., Any]


class Feature:
    """Something that the plugin does through a package's private names.

    A target is written as `module:Class.name`. `purpose` says in a few words what the feature does.
    """

    def __init__(self, package: str, purpose: str) -> None:
        self.purpose = purpose
        self._package = package
        self._faults: dict[str, None] = {}

    @property
    def why_broken(self) -> str | None:
        """What this version of the package lacks, or None if all was found so far."""
        if not self._faults:
            return None
        version = getattr(sys.modules.get(self._package.lower()), "__version__", "")
        return f"{self._package} {version} {' and '.join(self._faults)}"

    def is_before(self, *release: int) -> bool:
        """Return whether the imported package is older than this release."""
        version = str(getattr(sys.modules.get(self._package.lower()), "__version__", ""))
        return bool(found := release_of(version)) and found < release

    def note_fault(self, fault: str) -> None:
        """Record what the package lacks, in words that follow its name and version."""
        self._faults[fault] = None

    def find(self, target: str, *parameters: str) -> Any:
        """Return the target, or None if it is gone or no longer begins with these parameters."""
        name = target.replace(":", ".")
        try:
            found = pkgutil.resolve_name(target)
        except (ImportError, AttributeError):
            found = None
        owner, attribute = _owner_and_name(target) if found is not None else (None, "")
        # A base class's method of that name is not the one that was meant.
        if found is None or (isinstance(owner, type) and attribute not in vars(owner)):
            self.note_fault(f"has no {name}")
            return None
        if (
            parameters
            and tuple(inspect.signature(found).parameters)[: len(parameters)] != parameters
        ):
            self.note_fault(f"has changed the parameters of {name}")
            return None
        return found

    def wrap(self, target: str, wrapper: Wrapper, *parameters: str) -> None:
        """Have `wrapper` called in the target's place, with the original as its first argument."""
        if (original := self.find(target, *parameters)) is not None:
            setattr(*_owner_and_name(target), wrapping(original, wrapper))

    def replaced(self, target: str, replacement: object) -> contextlib.AbstractContextManager[None]:
        """Put `replacement` in the target's place for the length of a block."""
        if self.find(target) is None:
            return contextlib.nullcontext()
        return assigned(*_owner_and_name(target), replacement)


def release_of(version: str) -> tuple[int, ...]:
    """Return a version's major and minor numbers."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@contextlib.contextmanager
def assigned(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute another value for the length of a block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def wrapping(original: Any, wrapper: Wrapper) -> Any:
    """Return a function that looks like `original`, and calls `wrapper` with it."""

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return wrapped


def _owner_and_name(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def once_imported(name: str, patch: Callable[[], None]) -> None:
    """Call `patch` now if that module is imported, or else before its import returns."""
    if name in sys.modules:
        patch()
    else:
        sys.meta_path.insert(0, _PatchingFinder(name, patch))


class _PatchingFinder:
    """An import hook that has the other finders load a module, and then patches it."""

    def __init__(self, name: str, patch: Callable[[], None]) -> None:
        self._name = name
        self._patch = patch

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name == self._name:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                    loader: Any = spec.loader
                    loader.exec_module = wrapping(loader.exec_module, self._run_and_patch)
                    return spec
        return None

    def _run_and_patch(self, exec_module: Any, module: Any) -> None:
        exec_module(module)
        if module.__name__ == self._name:  # A loader may serve other modules too.
            self._patch()
