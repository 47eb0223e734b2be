"""Having other languages' compilers note their source lines, in a process that a tool watches."""

import os
from typing import Any

from pytest_kernopt.backends.patching import Feature, once_imported

# If one of these is broken, the diagnosis says how to get the lines.
_CUPY = Feature("CuPy", "source lines")
_NUMBA = Feature("Numba", "source lines")
_SWITCHES = ("CUTE_DSL_LINEINFO", "TILELANG_EMIT_LINE_DIRECTIVES")


def switch_on() -> None:
    """Call this before any kernel is compiled. None of these switches changes a kernel's code."""
    for name in _SWITCHES:
        os.environ.setdefault(name, "1")
    cupy, numba = "cupy.cuda.compiler:_compile_module_with_cache", "numba.cuda.dispatcher:_Kernel"
    once_imported("cupy", lambda: _CUPY.wrap(cupy, _compile_for_cupy, "source", "options"))
    once_imported("numba.cuda", lambda: _NUMBA.wrap(f"{numba}.__init__", _compile_for_numba))


def _compile_for_cupy(
    compile: Any, source: str, options: Any = (), *args: Any, **kwargs: Any
) -> Any:
    if not {"-lineinfo", "--generate-line-info"} & set(options):
        options = (*options, "--generate-line-info")
    return compile(source, options, *args, **kwargs)


def _compile_for_numba(compile: Any, /, *args: Any, **kwargs: Any) -> Any:
    return compile(*args, **{**kwargs, "lineinfo": not kwargs.get("debug")})
