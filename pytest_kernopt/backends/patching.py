"""Standing in front of another package's function."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

__tracebackhide__ = True


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the original, then the call's arguments. A name that is gone is left so."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


@contextlib.contextmanager
def wrapped(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """As `wrap`, for the length of a block."""
    original = getattr(owner, name, None)
    wrap(owner, name, around)
    try:
        yield
    finally:
        if original is not None:
            setattr(owner, name, original)


def once_imported(name: str, patch: Callable[[], None]) -> None:
    """Call `patch` now if that module is imported, or else before its import returns."""
    if name in sys.modules:
        patch()
    else:
        sys.meta_path.insert(0, _PatchingFinder(name, patch))


class _PatchingFinder:
    def __init__(self, name: str, patch: Callable[[], None]) -> None:
        self._name = name
        self._patch = patch

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name == self._name:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                    wrap(spec.loader, "exec_module", self._run_and_patch)
                    return spec
        return None

    def _run_and_patch(self, exec_module: Any, module: Any) -> None:
        exec_module(module)
        if module.__name__ == self._name:  # A loader may serve other modules too.
            self._patch()
