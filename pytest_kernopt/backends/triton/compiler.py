"""Keys for a Triton kernel that count its constants, through private API.

Triton's cache counts only a `tl.constexpr` that the body names bare. After a change to
`config.BLOCK`, a dtype, an alias or a default, the old binary would be checked and timed.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from types import ModuleType
from typing import Any

from pytest_kernopt.backends.triton.kernels import function_of
from pytest_kernopt.backends.triton.triton_values import described, outer_values
from pytest_kernopt.core import cache
from pytest_kernopt.core.introspection import is_users

_KEPT = "_kernopt_constants"


def count_constants(jit: ModuleType) -> None:
    """Add them to each kernel's key in Triton's cache."""
    owner: Any = getattr(jit, "JITCallable", None)
    if not isinstance(original := getattr(owner, "cache_key", None), property):
        return

    def cache_key(kernel: Any) -> str:
        tritons = original.__get__(kernel)
        if _KEPT not in vars(kernel):
            vars(kernel)[_KEPT] = ""  # A constant may lead back to this kernel.
            is_own = is_users(kernel.fn.__code__.co_filename)
            if is_own and (values := outer_values(kernel.fn, kernel.parse())):
                text = described(values, lambda held: getattr(held, "cache_key", ""))
                vars(kernel)[_KEPT] = cache.digest(text)
        return f"{tritons}{vars(kernel)[_KEPT]}"

    owner.cache_key = property(cache_key)
    if "__hash__" in vars(owner):  # It goes by the key, and a dict may already hold a kernel.
        owner.__hash__ = lambda kernel: hash(original.__get__(kernel))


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
        return ast.dump(tree), described(outer_values(function, tree), follow)

    return follow(kernel)
