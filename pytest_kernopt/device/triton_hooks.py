"""Every use of Triton's private API. tests/test_outside_apis.py names what a release broke."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

__tracebackhide__ = True


class TritonHooks:
    """Watches Triton once something has imported it, so that other candidates never pay for it."""

    def __init__(self, building: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._building = building
        self._on_interpreted_launch: Callable[[], None] = lambda: None
        self._tuners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pinned: dict[str, str] | None = None
        self._installed: set[str] = set()

    def install(self) -> None:
        for name, patch in (
            ("triton.runtime.jit", self._report_builds),
            ("triton.runtime.autotuner", self._watch_tuners),
            ("triton.runtime.interpreter", self._mend_interpreter),
        ):
            if name in sys.modules and name not in self._installed:
                self._installed.add(name)
                patch(sys.modules[name])

    @contextlib.contextmanager
    def watch_interpreter(self, on_launch: Callable[[], None]) -> Iterator[None]:
        self.install()
        before, self._on_interpreted_launch = self._on_interpreted_launch, on_launch
        try:
            yield
        finally:
            self._on_interpreted_launch = before

    def autotune_choices(self) -> dict[str, str]:
        """The configuration that each autotuner chose for each of its keys."""
        return {
            _choice_name(tuner, key): str(config)
            for tuner in self._tuners
            for key, config in tuner.cache.items()
        }

    def pin_autotune(self, choices: dict[str, str]) -> None:
        """Use another process's choices. Tuning again, under a profiler, could choose others."""
        if autotuner := sys.modules.get("triton.runtime.autotuner"):
            if self._pinned is None:
                self._wrap(autotuner.Autotuner, "run", self._run_pinned)
            self._pinned = choices

    def _run_pinned(self, run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(tuner.cache, "choices", None) is not self._pinned:
            tuner.cache = _PinnedCache(tuner, self._pinned or {})
        return run(tuner, *args, **kwargs)

    def _report_builds(self, jit: ModuleType) -> None:
        def compile_as_build(do_compile: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._building():
                return do_compile(*args, **kwargs)

        self._wrap(jit.JITFunction, "_do_compile", compile_as_build)

    def _watch_tuners(self, autotuner: ModuleType) -> None:
        # prune_configs runs once per tuning; wrapping `run` would add to every call's host time.
        def note_tuner(prune_configs: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._tuners.add(tuner)
            if type(_innermost_kernel(tuner)).__name__ == "InterpretedFunction":
                tuner.do_bench = _run_trial_once
            return prune_configs(tuner, *args, **kwargs)

        self._wrap(autotuner.Autotuner, "prune_configs", note_tuner)

    def _mend_interpreter(self, interpreter: ModuleType) -> None:
        def announce_launch(run: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._on_interpreted_launch()
            return run(*args, **kwargs)

        # Triton 3.6 turns a loop bound into an int in a way that numpy 2.4 refuses.
        def allow_loop_bounds(patch_tensor: Any, tensor: Any, scope: Any) -> None:
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))

        self._wrap(interpreter.InterpretedFunction, "run", announce_launch)
        self._wrap(interpreter, "_patch_lang_tensor", allow_loop_bounds)

    @staticmethod
    def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name, None)
        if original is None:
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, name, wrapper)


def defines_kernels(modules: Iterable[ModuleType]) -> bool:
    jit = sys.modules.get("triton.runtime.jit")
    return jit is not None and any(
        isinstance(value, jit.KernelInterface)
        for module in modules
        for value in vars(module).values()
    )


def _run_trial_once(trial: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
    """The interpreter has no clock, but the trials still run, with their side effects."""
    trial()
    return [1.0] * len(quantiles)


def _innermost_kernel(kernel: Any) -> Any:
    while hasattr(kernel.fn, "run"):
        kernel = kernel.fn
    return kernel


def _choice_name(tuner: Any, key: object) -> str:
    return f"{tuner.base_fn.__qualname__}:{tuner.base_fn.__code__.co_firstlineno}{key!r}"


class _PinnedCache(dict[object, object]):
    def __init__(self, tuner: Any, choices: dict[str, str]) -> None:
        super().__init__()
        self.choices = choices
        self._tuner = tuner

    def __contains__(self, key: object) -> bool:
        choice = self.choices.get(_choice_name(self._tuner, key))
        if choice is not None and not super().__contains__(key):
            self.update((key, config) for config in self._tuner.configs if str(config) == choice)
        return super().__contains__(key)
