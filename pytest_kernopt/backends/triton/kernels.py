"""Recognising Triton's kernels and their launches, through private API."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any

from pytest_kernopt.core.introspection import file_of

__tracebackhide__ = True


def function_of(kernel: Any) -> Any:
    """The autotuner, heuristics and jit each keep what they wrap as `fn`."""
    while type(kernel).__module__.startswith("triton.") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel if inspect.isfunction(kernel) else None


def file_of_launch(frame: FrameType) -> str | None:
    """The kernel's, if this frame launches one. A compiled kernel has no frame of its own."""
    if frame.f_code.co_name != "run" or "/triton/runtime/" not in frame.f_code.co_filename:
        return None
    return file_of(function_of(frame.f_locals.get("self")))


@contextlib.contextmanager
def launched_functions() -> Iterator[dict[int, str]]:
    """The driver's handle and the name of each Triton kernel that is launched meanwhile."""
    launched: dict[int, str] = {}

    def note(metadata: Any) -> None:
        facts = metadata.data
        launched[facts["function"]] = facts["name"]

    knobs = sys.modules.get("triton.knobs")
    hooks = knobs and knobs.runtime.launch_enter_hook
    with contextlib.ExitStack() as stack:
        if hooks is not None and hasattr(hooks, "add"):  # A profiler may have put in its own.
            hooks.add(note)
            stack.callback(hooks.remove, note)
        yield launched


def without_launch_handle(returned: Any) -> Any:
    """`return kernel[grid](...)` gives the compiled kernel on a GPU, and None if interpreted."""
    return None if type(returned).__module__.startswith("triton.compiler") else returned


def defines_kernels(modules: Iterable[ModuleType]) -> bool:
    jit = sys.modules.get("triton.runtime.jit")
    return jit is not None and any(
        isinstance(value, jit.KernelInterface)
        for module in modules
        for value in vars(module).values()
    )
