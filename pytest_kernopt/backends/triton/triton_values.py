"""The values that a Triton function takes from outside itself, in a form that can be compared."""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pytest_kernopt.backends.triton.kernels import function_of
from pytest_kernopt.core.introspection import file_of_module, is_users

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def outer_values(function: Any, tree: ast.Module) -> dict[str, Any]:
    """What its body names, and its defaults. What its decorators name is no part of its code."""
    code = function.__code__
    scope = function.__globals__ | dict.fromkeys(code.co_varnames + code.co_cellvars)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Never assigned.
            scope[name] = cell.cell_contents
    values = {}
    pending: list[ast.AST] = list(getattr(tree.body[0], "body", ()))
    while pending:
        if names := _dotted(node := pending.pop()):
            values[".".join(names)] = _value_of(names, scope)
        else:
            pending += ast.iter_child_nodes(node)
    for each in inspect.signature(function).parameters.values():
        values[f"{each.name}="] = None if each.default is each.empty else each.default
    return {name: value for name, value in values.items() if value is not None}


def _dotted(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Attribute) and (holder := _dotted(node.value)):
        return [*holder, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def _value_of(names: list[str], scope: dict[str, Any]) -> Any:
    """As far along `a.b.c` as can be read, and never into a library."""
    value: Any = scope.get(names[0])
    for name in names[1:]:
        if value is None or _is_library(value):
            break
        try:
            value = getattr(value, name)
        except Exception:  # A property, in a branch that is not taken.
            break
    # Only an alias can stand for another library. A kernel with none keeps Triton's own key.
    if _is_library(value) and names[0] in ("tl", value.__name__.rpartition(".")[2]):
        return None
    return value


def _is_library(value: Any) -> bool:
    if not isinstance(value, ModuleType):
        return False
    return value.__name__ in sys.builtin_module_names or not is_users(file_of_module(value) or "")


def described(value: Any, of_kernel: Callable[[Any], Any], within: tuple[int, ...] = ()) -> Any:
    """The same in every process."""
    from triton.language import constexpr

    def inner(each: Any) -> Any:
        return described(each, of_kernel, (*within, id(value)))

    if id(value) in within:
        return "itself"
    if isinstance(value, constexpr):
        return inner(value.value)
    if function_of(value) not in (None, value):
        return of_kernel(value)
    if inspect.isroutine(value):
        module = sys.modules.get(getattr(value, "__module__", ""))
        home = module.__name__ if module and _is_library(module) else ""
        return home, getattr(value, "__qualname__", ""), inner(getattr(value, "__self__", None))
    if isinstance(value, ModuleType):
        own = {} if _is_library(value) else _attributes(value)
        plain = {n: v for n, v in own.items() if isinstance(v, constexpr) or not _is_code(v)}
        return inner(plain) if own else value.__name__
    if isinstance(value, (set, frozenset)):
        return sorted(repr(inner(each)) for each in value)
    if isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else value
        return [getattr(value, "_fields", ()), *map(inner, items)]
    kind = value if isinstance(value, type) else type(value)
    if own_classes := [each for each in kind.__mro__ if _is_users_class(each)]:
        holders = own_classes if value is kind else [value, *own_classes]
        # A default repr names the module, which for a candidate goes by its path.
        has_repr = value is not kind and any("__repr__" in vars(each) for each in kind.__mro__[:-1])
        shown = _shown(value) if has_repr else ""
        return kind.__qualname__, shown, [inner(_attributes(each)) for each in holders]
    return _shown(value)


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, ModuleType)


def _is_users_class(kind: type) -> bool:
    return not _is_library(sys.modules.get(kind.__module__))


def _attributes(holder: Any) -> dict[str, Any]:
    slots = {name: getattr(holder, name, None) for name in getattr(type(holder), "__slots__", ())}
    every = slots | dict(getattr(holder, "__dict__", {}))
    return {name: value for name, value in every.items() if not name.startswith("__")}


def _shown(value: Any) -> str:
    """An array's own repr rounds and leaves out."""
    is_array = callable(getattr(type(value), "tolist", None))
    return _ADDRESS.sub("", repr(value)) + (repr(value.tolist()) if is_array else "")
