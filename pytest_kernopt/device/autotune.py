"""Running each configuration of an autotuned kernel, through Triton's private API."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from pytest_kernopt.base.errors import root_cause
from pytest_kernopt.base.frames import file_of
from pytest_kernopt.device.patching import wrapped

__tracebackhide__ = True

# With these a configuration drops out of a tuning.
_DOES_NOT_BUILD = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


class Configurations:
    """Call the candidate under `turn(n)` for each n below `count`, which the first turn sets."""

    def __init__(self) -> None:
        self.count = 1
        self.forced: dict[str, None] = {}

    @contextlib.contextmanager
    def turn(self, number: int) -> Iterator[None]:
        self.forced = {}
        if (autotuner := sys.modules.get("triton.runtime.autotuner")) is None:
            yield
            return
        with wrapped(autotuner.Autotuner, "run", lambda *a, **k: self._run(number, *a, **k)):
            yield

    def _run(self, number: int, run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) < 2:
            return run(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        allowed, every_config = tuner.prune_configs(kwargs), tuner.configs
        self.count = max(self.count, len(allowed))
        tuner.configs = [allowed[number % len(allowed)]]
        self.forced[f"{tuner.base_fn.__name__} configured as {tuner.configs[0]}"] = None
        try:
            return run(tuner, *args, **kwargs)
        except Exception as error:
            if not drops_out(error):
                raise
            tuner.configs = every_config
            return run(tuner, *args, **kwargs)
        finally:
            tuner.configs = every_config


def file_of_launch(frame: FrameType) -> str | None:
    """The kernel's, if this frame launches one. A compiled kernel has no frame of its own."""
    if frame.f_code.co_name != "run" or "/triton/runtime/" not in frame.f_code.co_filename:
        return None
    return file_of(function_of(frame.f_locals.get("self")))


def run_once(call: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
    """In place of do_bench in the interpreter, so that a tuning's side effects still show."""
    try:
        call()
    except Exception as error:
        if not drops_out(error):
            raise
        return [math.inf] * len(quantiles)
    return [1.0] * len(quantiles)


def drops_out(error: BaseException) -> bool:
    innermost = traceback.extract_tb(root_cause(error).__traceback__)[-1:]
    is_interpreted_assert = any(frame.name == "_new_static_assert" for frame in innermost)
    return is_interpreted_assert or type(error).__name__ in _DOES_NOT_BUILD


def function_of(kernel: Any) -> Any:
    """The autotuner, heuristics and jit each keep what they wrap as `fn`."""
    while type(kernel).__module__.startswith("triton.") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel if inspect.isfunction(kernel) else None
