"""Adding to a kernel's key in Triton's cache the constants that Triton leaves out of it.

It counts a global `tl.constexpr`, but neither `config.BLOCK` nor a global dtype. After a change to
one of those, the old binary would be checked and timed. Through private API.
"""

from __future__ import annotations

import ast
import inspect
from types import ModuleType
from typing import Any

from pytest_kernopt.base import cache
from pytest_kernopt.base.frames import file_of_module, is_users

_KEPT = "_kernopt_constants"
_PLAIN = (bool, int, float, str, type(None))


def count_constants(jit: ModuleType) -> None:
    owner: Any = getattr(jit, "JITCallable", None)
    if not isinstance(original := getattr(owner, "cache_key", None), property):
        return

    def cache_key(kernel: Any) -> str:
        if _KEPT not in vars(kernel):
            constants = _constants_of(kernel) if is_users(kernel.fn.__code__.co_filename) else []
            vars(kernel)[_KEPT] = cache.digest(constants) if constants else ""
        return f"{original.__get__(kernel)}{vars(kernel)[_KEPT]}"

    owner.cache_key = property(cache_key)


def _constants_of(kernel: Any) -> list[tuple[str, str]]:
    from triton.language import constexpr, dtype

    def is_constant(value: Any) -> bool:
        if isinstance(value, constexpr):
            return is_constant(value.value)
        if isinstance(value, tuple):
            return all(map(is_constant, value))
        return isinstance(value, (dtype, *_PLAIN))

    found = {}
    for node in ast.walk(kernel.parse()):
        if isinstance(node, (ast.Name, ast.Attribute)):
            value = _value_of(node, kernel.fn.__globals__)
            is_left_out = isinstance(node, ast.Attribute) or isinstance(value, dtype)
            if value is not None and is_left_out and is_constant(value):
                found[ast.unparse(node)] = repr(value)
    return sorted(found.items())


def _value_of(node: ast.expr, namespace: dict[str, Any]) -> Any:
    """Of a global, or of what a module, class or object of the user's holds. No code is run."""
    if isinstance(node, ast.Name):
        return namespace.get(node.id)
    if not isinstance(node, ast.Attribute):
        return None
    holder = _value_of(node.value, namespace)
    if isinstance(holder, ModuleType) and not is_users(file_of_module(holder) or ""):
        return None
    return inspect.getattr_static(holder, node.attr, None)
