"""The constants that a Triton kernel reads from outside itself, through private API.

Triton's cache counts only a `tl.constexpr` that the body names bare. After a change to
`config.BLOCK`, a dtype or a helper's default, the old binary would be checked and timed.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pytest_kernopt.base import cache
from pytest_kernopt.base.frames import file_of_module, is_users
from pytest_kernopt.device.triton_kernels import function_of

_KEPT = "_kernopt_constants"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def count_constants(jit: ModuleType) -> None:
    """Add them to each kernel's key in Triton's cache."""
    owner: Any = getattr(jit, "JITCallable", None)
    if not isinstance(original := getattr(owner, "cache_key", None), property):
        return

    def key_of(held: Any) -> str:
        return str(held.cache_key) if isinstance(held, owner) else _without_address(held)

    def cache_key(kernel: Any) -> str:
        tritons = original.__get__(kernel)
        if _KEPT not in vars(kernel):
            vars(kernel)[_KEPT] = ""  # A constant may lead back to this kernel.
            if is_users(kernel.fn.__code__.co_filename):
                # Triton follows the functions that the body names.
                constants, _ = _outer_values(kernel.fn, kernel.parse())
                if constants:
                    vars(kernel)[_KEPT] = cache.digest(_described(constants, key_of))
        return f"{tritons}{vars(kernel)[_KEPT]}"

    owner.cache_key = property(cache_key)


def meaning_of(kernel: Any) -> Any:
    """Its source, helpers and constants. Unlike its cache key, with no comments or line numbers."""
    seen: set[Any] = set()

    def follow(wrapped: Any) -> Any:
        function = function_of(wrapped)
        if function in seen or not is_users(function.__code__.co_filename):
            return function.__qualname__
        seen.add(function)
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        except (OSError, SyntaxError):
            return repr(function)  # With its address, it equals no other.
        return ast.dump(tree), _described(_outer_values(function, tree), follow)

    return follow(kernel)


def _outer_values(function: Any, tree: ast.AST) -> tuple[dict[str, Any], dict[str, Any]]:
    """The constants and the functions that it names."""
    from triton.language import constexpr

    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    scope |= dict.fromkeys(function.__code__.co_varnames + function.__code__.co_cellvars)
    named = {
        ast.unparse(node): _value_of(node, scope)
        for node in ast.walk(tree)
        if isinstance(node, (ast.Name, ast.Attribute))
    }
    constants = {
        name: value
        for name, value in named.items()
        if isinstance(value, constexpr)
        or not (value is None or callable(value) or isinstance(value, ModuleType))
    }
    arguments = inspect.signature(function).parameters.values()
    constants |= {each.name: each.default for each in arguments if each.default is not each.empty}
    return constants, {name: value for name, value in named.items() if function_of(value)}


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


def _described(value: Any, of_function: Callable[[Any], Any]) -> Any:
    """The same in every process."""
    from triton.language import constexpr

    if isinstance(value, constexpr):
        return _described(value.value, of_function)
    if function_of(value):
        return of_function(value)
    if isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    if isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else value
        return [getattr(value, "_fields", ()), *(_described(each, of_function) for each in items)]
    return _without_address(value)


def _without_address(value: object) -> str:
    return _ADDRESS.sub("", repr(value))
