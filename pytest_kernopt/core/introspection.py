"""Telling the user's code from libraries and from this package, and finding subclasses."""

import functools
import importlib
import os
import pkgutil
import re
import sys
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import TypeVar

Class = TypeVar("Class")

OUR_FOLDER = str(Path(__file__).parents[1])
_STANDARD_LIBRARY = str(Path(os.__file__).parent)
_INSTALLED = re.compile(r"/(site|dist)-packages/|^<frozen ")


@functools.cache
def is_users(filename: str) -> bool:
    """Return whether a file is the user's, and no part of Python, a library or this package."""
    is_elsewhere = filename.startswith((f"{OUR_FOLDER}/", f"{_STANDARD_LIBRARY}/"))
    return not is_elsewhere and not _INSTALLED.search(filename)


def file_of(function: object) -> str | None:
    """Return the file in which a callable was written, or None if it is not written in Python."""
    return getattr(_code_of(function), "co_filename", None)


def file_of_module(module: object) -> str | None:
    # getattr would make a lazy module load.
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return file if isinstance(file, str) else None


def place_of(function: object) -> str | None:
    """Return where the user wrote a callable, a module or an autograd function, as `file.py:12`."""
    forward = getattr(getattr(function, "__self__", function), "forward", None)
    for code in map(_code_of, (forward, getattr(function, "__wrapped__", None), function)):
        if code is not None and is_users(code.co_filename):
            return f"{code.co_filename}:{code.co_firstlineno}"
    return None


def users_line() -> str:
    """Return the innermost line of the user's code that is running, as `file.py:12`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "a library"


def _code_of(function: object) -> CodeType | None:
    while isinstance(function, functools.partial):
        function = function.func
    if not hasattr(function, "__code__") and callable(function):
        function = function.__init__ if isinstance(function, type) else type(function).__call__  # type: ignore[misc]
    code = getattr(function, "__code__", None)
    return code if isinstance(code, CodeType) else None


def subclasses_in(package: str, base: type[Class]) -> list[type[Class]]:
    """Import a package's modules, and return the subclasses of `base` that have a `name`."""
    folders = importlib.import_module(package).__path__
    modules = (found.name for found in pkgutil.walk_packages(folders, f"{package}."))
    return [
        value
        for module in map(importlib.import_module, modules)
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, base) and "name" in vars(value)
        if value.__module__ == module.__name__
    ]
