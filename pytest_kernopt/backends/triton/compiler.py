"""Triton's compiler: its deadline, and a key for its cache that counts a kernel's constants.

Triton's own key counts only a `tl.constexpr` that the body names bare. After a change to
`config.BLOCK`, a dtype, an alias or a default, the old binary would be checked and timed.
"""

import ast
import contextlib
import functools
import inspect
import json
import os
import re
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_kernopt.backends.patching import Feature
from pytest_kernopt.backends.triton.kernels import function_of
from pytest_kernopt.core import cache
from pytest_kernopt.core.introspection import file_of_module, is_users

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_NOT_HASHED = ("__pycache__", "include")

_CONSTANTS_DIGEST = "_kernopt_constants"
_FIRST_CONSTANTS = "kernopt_constants.json"

FRESH_BINARIES = Feature("Triton", "whether a binary from Triton's cache is stale")
STALE_WARNINGS = Feature("Triton", "warning of stale binaries")
BUILD_DEADLINE = Feature("Triton", "keeping compiles off a test's deadline")
QUICK_START = Feature("Triton", "remembering the hash of Triton's installation")


class Compiler:
    """The patches of Triton's compiler. Each compile runs inside `building`."""

    def __init__(self, building: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._building = building
        self._launched: Any = None
        self._warnings: list[str] = []

    def install(self) -> None:
        remember_key()
        if BUILD_DEADLINE.is_before(3, 5):
            BUILD_DEADLINE.wrap("triton.compiler:compile", self._compile_source)
        else:
            BUILD_DEADLINE.wrap("triton.runtime.jit:JITFunction._do_compile", self._compile)
        STALE_WARNINGS.find("triton.runtime.cache:get_cache_manager")
        kind = "JITFunction" if FRESH_BINARIES.is_before(3, 5) else "JITCallable"
        if original := FRESH_BINARIES.find(f"triton.runtime.jit:{kind}.cache_key"):
            owner = getattr(sys.modules["triton.runtime.jit"], kind)
            owner.cache_key = property(lambda kernel: self._key(kernel, original.__get__(kernel)))
            if "__hash__" in vars(owner):  # It goes by the key, and a dict may already hold one.
                owner.__hash__ = lambda kernel: hash(original.__get__(kernel))

    def take_warnings(self) -> list[str]:
        """Return the stale binaries that were noticed since the last call, a line for each."""
        warnings, self._warnings = self._warnings, []
        return warnings

    def _compile(self, do_compile: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._launched = kernel
        with self._building():
            return do_compile(kernel, *args, **kwargs)

    def _compile_source(self, compile: Any, source: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._launched = getattr(source, "fn", None)
        with self._building():
            return compile(source, *args, **kwargs)

    def _key(self, kernel: Any, tritons_key: str) -> str:
        """Return Triton's key for a kernel, followed by a digest of the constants that it uses."""
        if _CONSTANTS_DIGEST not in vars(kernel):
            vars(kernel)[_CONSTANTS_DIGEST] = ""  # A constant may lead back to this kernel.
            is_own = is_users(kernel.fn.__code__.co_filename)
            if is_own and (values := _outer_values(kernel.fn, kernel.parse())):
                digests = {name: _digest_of_constant(value) for name, value in values.items()}
                vars(kernel)[_CONSTANTS_DIGEST] = cache.digest(digests)
                with contextlib.suppress(OSError, ValueError):  # The cache may be read-only.
                    self._warn_if_stale(kernel, tritons_key, digests)
        return f"{tritons_key}{vars(kernel)[_CONSTANTS_DIGEST]}"

    def _warn_if_stale(self, kernel: Any, tritons_key: str, digests: dict[str, str]) -> None:
        """Compare the constants with those that Triton's own key was first seen with.

        They are kept in Triton's cache, so that clearing it also ends the warning.
        """
        if STALE_WARNINGS.why_broken:
            return
        folder = sys.modules["triton.runtime.cache"].get_cache_manager(cache.digest(tritons_key))
        if (path := folder.get_file(_FIRST_CONSTANTS)) is None:
            folder.put(json.dumps(digests), _FIRST_CONSTANTS, binary=False)
            return
        first = json.loads(Path(path).read_bytes())
        changed = [name for name in digests | first if digests.get(name) != first.get(name)]
        if kernel is self._launched:  # A launch passes its defaults, so Triton sees those.
            changed = [name for name in changed if not name.endswith("=")]
        if changed:
            names = ", ".join(sorted(name.removesuffix("=") for name in changed))
            self._warnings.append(
                f"STALE BINARY: Triton's cache does not see that {names} has changed in "
                f"{kernel.fn.__name__}. It was compiled again here, but your own program would run "
                "the old binary. Pass it as a tl.constexpr argument, or clear "
                f"{Path(path).parents[1]}"
            )


def _digest_of_constant(value: Any) -> str:
    return cache.digest(described(value, lambda kernel: getattr(kernel, "cache_key", "")))


def _outer_values(function: Any, tree: ast.Module) -> dict[str, Any]:
    """Return the outer values that a function's body names, and its defaults as `name=`.

    What its decorators name is no part of its code.
    """
    code = function.__code__
    scope = function.__globals__ | dict.fromkeys(code.co_varnames + code.co_cellvars)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable was never assigned.
            scope[name] = cell.cell_contents
    values = {}
    pending: list[ast.AST] = list(getattr(tree.body[0], "body", ()))
    while pending:
        if names := _dotted(node := pending.pop()):
            values[".".join(names)] = _value_of(names, scope)
        else:
            pending += ast.iter_child_nodes(node)
    for name, parameter in inspect.signature(function).parameters.items():
        values[f"{name}="] = None if parameter.default is parameter.empty else parameter.default
    return {name: value for name, value in values.items() if value is not None}


def _dotted(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Attribute) and (holder := _dotted(node.value)):
        return [*holder, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def _value_of(names: list[str], scope: dict[str, Any]) -> Any:
    """Return the value of `a.b.c` as far as it can be read, and never go into a library."""
    value: Any = scope.get(names[0])
    for name in names[1:]:
        if value is None or _is_library(value):
            break
        try:
            value = getattr(value, name)
        except Exception:  # A property may raise, in a branch that the kernel does not take.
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
    """Return a description of a value whose repr is the same in every process.

    `of_kernel` describes a Triton kernel. `within` has the ids of the values that hold this one.
    """
    from triton.language import constexpr

    def is_constant(item: Any) -> bool:
        return isinstance(item, constexpr) or not (callable(item) or isinstance(item, ModuleType))

    def inner(part: Any) -> Any:
        return described(part, of_kernel, (*within, id(value)))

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
        plain = {name: item for name, item in own.items() if is_constant(item)}
        return inner(plain) if own else value.__name__
    if isinstance(value, (set, frozenset)):
        return sorted(repr(inner(item)) for item in value)
    if isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else value
        return [getattr(value, "_fields", ()), *map(inner, items)]
    kind = value if isinstance(value, type) else type(value)
    if own_classes := list(filter(_is_users_class, kind.__mro__)):
        holders = own_classes if value is kind else [value, *own_classes]
        # A default repr names the module, which for a candidate goes by its path.
        has_repr = value is not kind and any("__repr__" in vars(base) for base in kind.__mro__[:-1])
        shown = _shown(value) if has_repr else ""
        return kind.__qualname__, shown, [inner(_attributes(holder)) for holder in holders]
    return _shown(value)


def _is_users_class(kind: type) -> bool:
    return not _is_library(sys.modules.get(kind.__module__))


def _attributes(holder: Any) -> dict[str, Any]:
    slots = {name: getattr(holder, name, None) for name in getattr(type(holder), "__slots__", ())}
    every = slots | dict(getattr(holder, "__dict__", {}))
    return {name: value for name, value in every.items() if not name.startswith("__")}


def _shown(value: Any) -> str:
    """Return a repr with no addresses. An array gets all its values, as its repr abridges them."""
    is_array = callable(getattr(type(value), "tolist", None))
    return _ADDRESS.sub("", repr(value)) + (repr(value.tolist()) if is_array else "")


def remember_key() -> None:
    """Keep the hash of Triton's installation, which takes it half a second in every process."""
    home = "triton.compiler.compiler" if QUICK_START.is_before(3, 5) else "triton.runtime.cache"
    if compute := QUICK_START.find(f"{home}:triton_key"):
        package = Path(inspect.getfile(sys.modules["triton"])).parent
        remembered = functools.cache(lambda: stored_key(package, compute))
        for name in (home, "triton.runtime.autotuner"):
            if getattr(module := sys.modules.get(name), "triton_key", None) is compute:
                vars(module)["triton_key"] = remembered


def stored_key(package: Path, compute: Callable[[], str]) -> str:
    """Return the stored result of `compute`, until any file of the package is touched."""
    try:
        path = cache.cache_root() / "triton_key" / cache.digest(_stamps(package))
    except OSError:
        return compute()
    with contextlib.suppress(OSError, ValueError):
        if (text := path.read_text()).endswith("\n"):  # Another process may still be writing it.
            return text.removesuffix("\n")
    key = compute()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(key + "\n")
    return key


def _stamps(package: Path) -> list[tuple[str, int, int, int]]:
    stamps = []
    for folder, folders, names in os.walk(package, followlinks=True):
        folders[:] = [name for name in folders if name not in _NOT_HASHED]
        for path in (os.path.join(folder, name) for name in names):
            status = os.stat(path)
            stamps.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return sorted(stamps)


def meaning_of(kernel: Any) -> Any:
    """Return a description of a kernel's source, helpers and constants.

    Unlike its cache key, it does not depend on comments or line numbers.
    """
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
        return ast.dump(tree), described(_outer_values(function, tree), follow)

    return follow(kernel)
