"""Choosing an autotuned kernel's configuration for it, through Triton's private API."""

from __future__ import annotations

import ast
import contextlib
import inspect
import math
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from pytest_kernopt.base import cache
from pytest_kernopt.base.errors import root_cause
from pytest_kernopt.base.frames import file_of, is_users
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


@contextlib.contextmanager
def sharing(choices: dict[str, str]) -> Iterator[dict[str, str]]:
    """Takes another process's choices, and yields this one's.

    Two tunings of one kernel can differ by more than a gate's limit. A choice holds only for the
    same source, configurations and key, so that a change to any of them is tuned and shows.
    """
    chosen: dict[str, str] = {}

    def run_shared(run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        allowed, given = tuner.prune_configs(kwargs), {**tuner.nargs, **kwargs}
        key = [
            (name, str(getattr(v, "dtype", v if name in tuner.keys else "")))
            for name, v in given.items()
        ]
        name = cache.digest(_sources_of(tuner, set()), list(map(str, allowed)), key)
        kept = [each for each in allowed if str(each) == choices.get(name)]
        tuned, tuner.cache = tuner.cache, {} if kept else tuner.cache
        with wrapped(tuner, "prune_configs", lambda prune, named: kept or prune(named)):
            result = run(tuner, *args, **kwargs)
        tuner.cache = {**tuned, **tuner.cache}
        chosen[name] = str(tuner.best_config)
        return result

    autotuner = sys.modules.get("triton.runtime.autotuner")
    with wrapped(autotuner and autotuner.Autotuner, "run", run_shared):
        yield chosen


def file_of_launch(frame: FrameType) -> str | None:
    """The kernel's, if this frame launches one. A compiled kernel has no frame of its own."""
    if frame.f_code.co_name != "run" or "/triton/runtime/" not in frame.f_code.co_filename:
        return None
    return file_of(_function_of(frame.f_locals.get("self")))


def run_trial_once(trial: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
    """In place of do_bench in the interpreter, so that the trials' side effects still show."""
    try:
        trial()
    except Exception as error:
        if not drops_out(error):
            raise
        return [math.inf] * len(quantiles)
    return [1.0] * len(quantiles)


def drops_out(error: BaseException) -> bool:
    innermost = traceback.extract_tb(root_cause(error).__traceback__)[-1:]
    is_interpreted_assert = any(frame.name == "_new_static_assert" for frame in innermost)
    return is_interpreted_assert or type(error).__name__ in _DOES_NOT_BUILD


def _function_of(kernel: Any) -> Any:
    """The autotuner, heuristics and jit each keep what they wrap as `fn`."""
    while type(kernel).__module__.startswith("triton.") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel if inspect.isfunction(kernel) else None


def _sources_of(kernel: Any, seen: set[Any]) -> list[str]:
    """Without comments and line numbers, and with the user's functions and constants it names."""
    function = _function_of(kernel)
    if function is None:
        return [repr(kernel)] if type(kernel).__name__ == "constexpr" else []
    if function in seen or not is_users(function.__code__.co_filename):
        return []
    seen.add(function)
    try:
        own = ast.dump(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, SyntaxError):
        own = repr(function)  # With its address, it equals no other.
    named = map(function.__globals__.get, function.__code__.co_names)
    return [own, *(source for each in named for source in _sources_of(each, seen))]
