"""Giving Triton's autotuners the choices that another process made, through private API.

Running each configuration of an autotuned kernel, through Triton's private API.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from pytest_kernopt.backends.patching import wrap, wrapped
from pytest_kernopt.backends.triton.compiler import meaning_of
from pytest_kernopt.core import cache
from pytest_kernopt.core.errors import root_cause

__tracebackhide__ = True

# With these a configuration drops out of a tuning.
_DOES_NOT_BUILD = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


class Pin:
    """Holds for the rest of the process. Tuning again, under a profiler, could choose others."""

    def __init__(self) -> None:
        self._choices: dict[str, str] = {}
        self._is_installed = False

    def to(self, choices: dict[str, str]) -> None:
        if autotuner := sys.modules.get("triton.runtime.autotuner"):
            if not self._is_installed:
                wrap(autotuner.Autotuner, "run", self._run)
            self._choices, self._is_installed = choices, True

    def _run(self, run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(tuner.cache, "choices", None) is not self._choices:
            tuner.cache = _PinnedCache(tuner, self._choices)
        return run(tuner, *args, **kwargs)


def choosing(choices: dict[str, str]) -> contextlib.AbstractContextManager[None]:
    """The autotuners that run in this block take these choices, and keep them."""

    def run_chosen(run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuned, tuner.cache = tuner.cache, _PinnedCache(tuner, choices)
        tuner.cache.update(tuned)
        try:
            return run(tuner, *args, **kwargs)
        finally:
            tuner.cache = dict(tuner.cache)

    autotuner = sys.modules.get("triton.runtime.autotuner")
    return wrapped(autotuner and autotuner.Autotuner, "run", run_chosen)


@contextlib.contextmanager
def sharing(choices: dict[str, str]) -> Iterator[dict[str, str]]:
    """Takes another process's choices, and yields this one's.

    Two tunings of one kernel can differ by more than a gate's limit. A choice holds only for the
    same source, constants, configurations and key, so that a change to any is tuned and shows.
    """
    chosen: dict[str, str] = {}

    def run_shared(run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        allowed, given = tuner.prune_configs(kwargs), {**tuner.nargs, **kwargs}
        key = [
            (name, str(getattr(v, "dtype", v if name in tuner.keys else "")))
            for name, v in given.items()
        ]
        name = cache.digest(meaning_of(tuner), list(map(str, allowed)), key)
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


def choice_name(tuner: Any, key: object) -> str:
    return f"{tuner.base_fn.__qualname__}:{tuner.base_fn.__code__.co_firstlineno}{key!r}"


class _PinnedCache(dict[object, object]):
    def __init__(self, tuner: Any, choices: dict[str, str]) -> None:
        super().__init__()
        self.choices = choices
        self._tuner = tuner

    def __contains__(self, key: object) -> bool:
        choice = self.choices.get(choice_name(self._tuner, key))
        if choice is not None and not super().__contains__(key):
            self.update((key, config) for config in self._tuner.configs if str(config) == choice)
        return super().__contains__(key)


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


def drops_out(error: BaseException) -> bool:
    innermost = traceback.extract_tb(root_cause(error).__traceback__)[-1:]
    is_interpreted_assert = any(frame.name == "_new_static_assert" for frame in innermost)
    return is_interpreted_assert or type(error).__name__ in _DOES_NOT_BUILD
