"""Triton's compiler and autotuner, through private API.

tests/test_outside_apis.py names what a release broke.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from pytest_kernopt.backends.patching import once_imported, wrap
from pytest_kernopt.backends.triton.autotune import choice_name
from pytest_kernopt.backends.triton.compiler import count_constants
from pytest_kernopt.backends.triton.triton_key import remember_key

__tracebackhide__ = True


class TritonHooks:
    """Watches Triton once something has imported it, so that other candidates never pay for it."""

    def __init__(self, building: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._building = building
        self._tuners: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> None:
        """In time for a kernel that is compiled while its file is imported."""
        once_imported("triton", self._patch)

    def _patch(self) -> None:
        for name, patch in (
            ("triton.runtime.cache", remember_key),
            ("triton.runtime.jit", self._watch_kernels),
            ("triton.runtime.autotuner", self._watch_tuners),
        ):
            if name in sys.modules:
                patch(sys.modules[name])

    def has_tuned(self) -> bool:
        return bool(self._tuners)

    def autotune_choices(self, own: Iterable[ModuleType]) -> dict[str, str]:
        """The configuration that each autotuner chose for each of its keys.

        Two versions of a kernel go by one name, so those of the `own` modules come last, and win.
        """
        namespaces = {id(vars(module)) for module in own}
        tuners = sorted(self._tuners, key=lambda each: id(each.base_fn.__globals__) in namespaces)
        return {
            choice_name(tuner, key): str(config)
            for tuner in tuners
            for key, config in tuner.cache.items()
        }

    def _watch_kernels(self, jit: ModuleType) -> None:
        def compile_as_build(do_compile: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._building():
                return do_compile(*args, **kwargs)

        wrap(jit.JITFunction, "_do_compile", compile_as_build)
        count_constants(jit)

    def _watch_tuners(self, autotuner: ModuleType) -> None:
        # prune_configs runs once per tuning; wrapping `run` would add to every call's host time.
        def note_tuner(prune_configs: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._tuners.add(tuner)
            return prune_configs(tuner, *args, **kwargs)

        wrap(autotuner.Autotuner, "prune_configs", note_tuner)
