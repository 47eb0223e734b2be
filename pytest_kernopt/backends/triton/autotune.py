"""Giving Triton's autotuners the choices that another process made, through private API."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from pytest_kernopt.backends.patching import wrap, wrapped
from pytest_kernopt.backends.triton.compiler import meaning_of
from pytest_kernopt.core import cache

__tracebackhide__ = True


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
