"""Recognising Triton's kernels and their launches, through private API."""

import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any

from pytest_kernopt.backends.patching import Feature, Wrapper, assigned, wrapping
from pytest_kernopt.core.introspection import file_of

LAUNCH_NAMES = Feature("Triton", "telling which Triton kernel a launch is")


def function_of(kernel: Any) -> Any:
    """Return the Python function inside a kernel, or None if there is none.

    The autotuner, heuristics and jit each keep what they wrap as `fn`.
    """
    while type(kernel).__module__.startswith("triton.") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel if inspect.isfunction(kernel) else None


def file_of_launch(frame: FrameType) -> str | None:
    """Return the kernel's file if this frame launches one. A compiled kernel has no frame."""
    if frame.f_code.co_name != "run" or "/triton/runtime/" not in frame.f_code.co_filename:
        return None
    return file_of(function_of(frame.f_locals.get("self")))


@contextlib.contextmanager
def launched_functions() -> Iterator[dict[int, str]]:
    """Yield a dict of the Triton kernels that the block launches: their names by their handles."""
    launched: dict[int, str] = {}

    def note(metadata: Any) -> None:
        launched[metadata.data["function"]] = metadata.data["name"]

    target = "triton.knobs:runtime.launch_enter_hook"
    has_one_hook = LAUNCH_NAMES.is_before(3, 5)
    hooks: Any = "triton" in sys.modules and not has_one_hook and LAUNCH_NAMES.find(target)
    with contextlib.ExitStack() as stack:
        if has_one_hook:
            stack.enter_context(
                assigned(sys.modules["triton.knobs"].runtime, "launch_enter_hook", note)
            )
        elif hasattr(hooks, "add"):  # A profiler may have put its own hook in the list's place.
            hooks.add(note)
            stack.callback(hooks.remove, note)
        yield launched


def wrapping_launches(wrapper: Wrapper) -> contextlib.AbstractContextManager[None]:
    """Pass each launch of a compiled kernel in the block through `wrapper`."""
    target = "triton.runtime.jit:JITFunction.run"
    if "triton" in sys.modules and (run := LAUNCH_NAMES.find(target)):
        return LAUNCH_NAMES.replaced(target, wrapping(run, wrapper))
    return contextlib.nullcontext()


def without_launch_handle(returned: Any) -> Any:
    """Return a candidate's result, or None in place of a compiled kernel.

    `return kernel[grid](...)` gives the compiled kernel on a GPU, and None if it is interpreted.
    """
    return None if type(returned).__module__.startswith("triton.compiler") else returned


def defines_kernels(modules: Iterable[ModuleType]) -> bool:
    """Return whether any of these modules has a Triton kernel at its top level."""
    jit = sys.modules.get("triton.runtime.jit")
    return jit is not None and any(
        isinstance(value, jit.KernelInterface)
        for module in modules
        for value in vars(module).values()
    )
