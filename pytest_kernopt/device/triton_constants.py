"""Adding to a kernel's key in Triton's cache the constants that Triton leaves out of it.

It counts only a `tl.constexpr` that the body names bare. After a change to `config.BLOCK`, a dtype
or a helper's default, the old binary would be checked and timed. Through private API.
"""

from __future__ import annotations

import ast
import inspect
import re
from types import ModuleType
from typing import Any

from pytest_kernopt.base import cache
from pytest_kernopt.base.frames import file_of_module, is_users

_KEPT = "_kernopt_constants"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def count_constants(jit: ModuleType) -> None:
    owner: Any = getattr(jit, "JITCallable", None)
    if not isinstance(original := getattr(owner, "cache_key", None), property):
        return

    def cache_key(kernel: Any) -> str:
        tritons = original.__get__(kernel)
        if _KEPT not in vars(kernel):
            vars(kernel)[_KEPT] = ""  # A constant may lead back to this kernel.
            if is_users(kernel.fn.__code__.co_filename) and (constants := _constants_of(kernel)):
                vars(kernel)[_KEPT] = cache.digest(_described(constants, owner))
        return f"{tritons}{vars(kernel)[_KEPT]}"

    owner.cache_key = property(cache_key)


def _constants_of(kernel: Any) -> dict[str, Any]:
    from triton.language import constexpr

    function = kernel.fn
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    scope |= dict.fromkeys(function.__code__.co_varnames + function.__code__.co_cellvars)
    named = {
        ast.unparse(node): _value_of(node, scope)
        for node in ast.walk(kernel.parse())
        if isinstance(node, (ast.Name, ast.Attribute))
    }
    # Triton follows functions and aggregates itself.
    found = {
        name: value
        for name, value in named.items()
        if isinstance(value, constexpr)
        or not (value is None or callable(value) or isinstance(value, ModuleType))
    }
    arguments = inspect.signature(function).parameters.values()
    return found | {each.name: each.default for each in arguments if each.default is not each.empty}


def _value_of(node: ast.expr, scope: dict[str, Any]) -> Any:
    """Of an outer name, or of what a module, class or object of the user's holds."""
    if isinstance(node, ast.Name):
        return scope.get(node.id)
    if not isinstance(node, ast.Attribute):
        return None
    holder = _value_of(node.value, scope)
    if isinstance(holder, ModuleType) and not is_users(file_of_module(holder) or ""):
        return None
    return getattr(holder, node.attr, None)


def _described(value: Any, kernel_type: Any) -> Any:
    """The same in every process."""
    from triton.language import constexpr

    if isinstance(value, constexpr):
        return _described(value.value, kernel_type)
    if isinstance(value, kernel_type):
        return value.cache_key
    if isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    if isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else value
        return [getattr(value, "_fields", ()), *(_described(each, kernel_type) for each in items)]
    return _ADDRESS.sub("", repr(value))
