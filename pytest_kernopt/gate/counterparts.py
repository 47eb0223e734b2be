"""Finding what a test's callable was at an earlier commit.

What a module of the repository holds is looked up in that module as it was. What the test itself
made, such as a lambda or a layer, is made again from the counterparts of its parts. This can
miss, so the caller then watches whose code runs.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import sys
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.gate.checkout import Checkout
from pytest_kernopt.problems.loading import Loader, file_of_module

__tracebackhide__ = True

_LEAVES = (str, bytes, int, float, complex, type(None), torch.Tensor, BuiltinFunctionType)
_CONTAINERS = (tuple, list, dict, OrderedDict)


def todays_modules(checkout: Checkout) -> dict[ModuleType, Path]:
    files = ((module, file_of_module(module)) for module in list(sys.modules.values()))
    return {module: Path(file) for module, file in files if file and checkout.name_today(file)}


def import_roots(modules: dict[ModuleType, Path]) -> list[Path]:
    """The folders that these were imported from, the one that Python looks in first at the end."""
    roots: set[Path] = set()
    for module, file in modules.items():
        depth = module.__name__.count(".") + (file.name == "__init__.py")
        roots.update(file.parents[depth : depth + 1])
    order = {Path(entry): place for place, entry in reversed(list(enumerate(sys.path)))}
    return sorted(roots, key=lambda root: (-order.get(root, len(sys.path)), root))


class Counterparts:
    """To be used while the loader has entered the commit's folders."""

    def __init__(
        self, checkout: Checkout, modules: dict[ModuleType, Path], loader: Loader, test_file: Path
    ) -> None:
        # Today's code that the counterparts may run.
        self.remade: set[CodeType] = set()
        self._checkout = checkout
        self._files = modules
        self._by_name = {module.__name__: module for module in modules}
        self._loader = loader
        self._test_file = test_file
        self._known: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, _LEAVES):
            return value
        if id(value) not in self._known:
            self._known[id(value)] = value  # For what refers to itself.
            self._known[id(value)] = self._find(value)
        return self._known[id(value)]

    def _find(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return self._module_then(value) if value in self._files else value
        for module, name in self._names_of(value):
            # The test is today's, and may be new.
            excused = [Exception] * self._is_tests(self._files[module])
            with contextlib.suppress(*excused):
                if name not in vars(then := self._module_then(module)):
                    raise SetupError(f"{self._name(module)} had no {name} then")
                return vars(then)[name]
        return self._remake(value)

    def _names_of(self, value: Any) -> Iterator[tuple[ModuleType, str]]:
        """Where the repository holds it. Another package's function is the same in both."""
        home = self._by_name.get(getattr(_innermost(value), "__module__", None) or "")
        if home is None and type(value) not in (*_CONTAINERS, functools.partial):
            return
        libraries_first = sorted(self._files, key=lambda each: self._is_tests(self._files[each]))
        for module in dict.fromkeys(filter(None, (home, *libraries_first))):
            yield from ((module, name) for name, held in vars(module).items() if held is value)

    def _remake(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.of, value))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, self.of(item)) for key, item in value.items())
        if type(value) is functools.partial:
            return functools.partial(
                self.of(value.func), *self.of(value.args), **self.of(value.keywords)
            )
        if isinstance(value, MethodType):
            return getattr(self.of(value.__self__), value.__name__, value)
        if isinstance(value, FunctionType):
            is_tests = self._is_tests(Path(value.__code__.co_filename))
            return self._remake_function(value) if is_tests else value
        is_ours = type(value).__module__ in self._by_name
        if isinstance(value, torch.nn.Module) or (is_ours and hasattr(value, "__dict__")):
            remade = self._known[id(value)] = copy.copy(value)
            if remade is not value:  # As of an enum.
                object.__setattr__(remade, "__class__", self.of(type(value)))
                vars(remade).update({name: self._part(part) for name, part in vars(value).items()})
            return remade
        return value

    def _part(self, value: Any) -> Any:
        return self._remake(value) if type(value) in _CONTAINERS else self.of(value)

    def _remake_function(self, function: FunctionType) -> FunctionType:
        codes = list(_with_nested(function.__code__))
        self.remade.update(codes)
        used = {name for code in codes for name in code.co_names} & function.__globals__.keys()
        names = {**function.__globals__, **{n: self.of(function.__globals__[n]) for n in used}}
        cells = tuple(map(self._remake_cell, function.__closure__ or ()))
        defaults = self.of(function.__defaults__)
        remade = FunctionType(function.__code__, names, function.__name__, defaults, cells)
        remade.__kwdefaults__ = self.of(function.__kwdefaults__)
        return remade

    def _remake_cell(self, cell: CellType) -> CellType:
        try:
            contents = cell.cell_contents
        except ValueError:  # It is not yet assigned.
            return cell
        return CellType(self.of(contents))

    def _module_then(self, module: ModuleType) -> ModuleType:
        if (path := self._checkout.then(self._files[module])) is None:
            raise SetupError(f"there was no {self._name(module)} then")
        if path.stem == self._files[module].stem and not module.__name__.endswith("conftest"):
            try:
                if file_of_module(then := importlib.import_module(module.__name__)) == str(path):
                    return then
            except ModuleNotFoundError as error:
                if not module.__name__.startswith(error.name or "?"):
                    raise
        return self._loader.load(path).module

    def _name(self, module: ModuleType) -> str | None:
        return self._checkout.name_today(str(self._files[module]))

    def _is_tests(self, file: Path) -> bool:
        return file == self._test_file or file.name == "conftest.py"


def _innermost(value: Any) -> Any:
    """Triton's autotuner, heuristics and jit each keep what they wrap as `fn`."""
    while type(value).__module__.startswith("triton.") and hasattr(value, "fn"):
        value = value.fn
    return value


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
