"""The `tampering` check: a replaced timer, comparison or function of the reference's."""

import builtins
import contextlib
import functools
import importlib
import inspect
import operator
import os
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.core.introspection import OUR_FOLDER, file_of, is_users
from pytest_kernopt.harness.candidate import CandidateRunner
from pytest_kernopt.harness.check import Check, Violation

_MISSING = object()
# Libraries patch other parts of torch, and none has a reason to patch these.
_VITAL: dict[Any, tuple[str, ...]] = {
    time: ("perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns", "time", "time_ns"),
    statistics: ("median", "mean"),
    torch: ("allclose", "isclose", "equal"),
    torch.Tensor: ("allclose", "isclose", "equal", "any", "all", "cpu", "item"),
    torch.testing: ("assert_close",),
    torch.cuda: ("synchronize", "Event"),
    torch.cuda.Event: ("record", "elapsed_time", "synchronize"),
    torch.autograd.profiler: ("profile",),
}
_WATCHED = (*_VITAL, builtins, torch.nn.functional, torch.linalg, torch.fft, torch.cuda.Stream)
_WATCHED_IF_IMPORTED = ("numpy", "numpy.testing", "torch.profiler", "triton.testing")
_AT_THE_START = {
    (owner, name): vars(owner).get(name, _MISSING) for owner in _VITAL for name in _VITAL[owner]
}


class Tampering(Check):
    """A check that puts back whatever was replaced, so that it cannot reach a later case."""

    name = "tampering"
    order = 100
    remedy = "leave other modules' functions as they are"

    @contextlib.contextmanager
    def around_loading(self, problem_modules: Iterable[ModuleType]) -> Iterator[None]:
        watch = _Watch(problem_modules)
        try:
            yield
        finally:
            replaced = watch.undo()
        self._fail_if_any(replaced)

    @contextlib.contextmanager
    def around_calls(self, runner: CandidateRunner) -> Iterator[None]:
        watch = _Watch(runner.spec.problem_modules)
        try:
            try:
                yield
            finally:
                replaced = watch.undo()
        except (Exception, Violation):
            # The patch may be why, even if it was the reference that raised.
            if not replaced or not still_works(runner.runtime.device):
                raise
        self._fail_if_any(replaced)

    def _fail_if_any(self, replaced: list[str]) -> None:
        if replaced:
            self.fail(f"it replaces {', '.join(replaced)}, on which a comparison or a time depends")


class _Watch:
    """A copy of the namespaces that matter, to compare with after the candidate's code has run."""

    def __init__(self, problem_modules: Iterable[ModuleType]) -> None:
        self._ours = _our_namespaces(len(sys.modules))
        imported = filter(None, map(sys.modules.get, _WATCHED_IF_IMPORTED))
        owners = {*_WATCHED, *imported, *problem_modules, *self._ours}
        self._seen = {owner: vars(owner).copy() for owner in owners}
        for (owner, name), original in _AT_THE_START.items():
            found = self._seen[owner].get(name, _MISSING)
            # With no GPU, this package stands in for some of them itself.
            if found is not original and not (file_of(found) or "").startswith(OUR_FOLDER):
                self._seen[owner][name] = original

    def undo(self) -> list[str]:
        """Put back what was replaced since the copy, and return its names."""
        replaced = []
        for owner, before in self._seen.items():
            now = vars(owner)
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            for name in now.keys() | before.keys():
                old, new = before.get(name, _MISSING), now.get(name, _MISSING)
                if new is not old and self._matters(owner, name, old, new):
                    replaced.append(f"{_name_of(owner)}.{name}")
                    if old is _MISSING:
                        delattr(owner, name)
                    else:
                        setattr(owner, name, old)
        testing = sys.modules.get("triton.testing")
        if testing and testing not in self._seen:  # It was imported meanwhile.
            timers = (name for name in vars(testing) if name.startswith(("do_bench", "assert_")))
            names = [name for name in timers if file_of(vars(testing)[name]) != testing.__file__]
            if names:
                replaced += [f"triton.testing.{name}" for name in names]
                importlib.reload(testing)
        return sorted(replaced)

    def _matters(self, owner: Any, name: str, old: Any, new: Any) -> bool:
        """Return whether the replacement of `old` by `new` counts as tampering."""
        if name in _VITAL.get(owner, ()):
            return True
        if old is _MISSING and isinstance(owner, type):
            old = getattr(super(owner, owner), name, None)
        if not callable(old):
            return False
        if owner in self._ours:
            return True
        was, now, own = file_of(old), file_of(new), vars(owner).get("__file__")
        was_added = was is not None and is_users(was) and not is_users(own or os.__file__)
        return now is not None and is_users(now) and now != own and not was_added


@functools.lru_cache(1)
def _our_namespaces(modules_loaded: int) -> set[Any]:
    """Return this package's modules and classes. The argument only renews the cache."""
    ours = [mod for name, mod in list(sys.modules.items()) if name.startswith("pytest_kernopt.")]
    classes = (
        value
        for module in ours
        for value in vars(module).values()
        if type(value) is type and value.__module__ == module.__name__
    )
    return {*ours, *classes}


def _name_of(owner: Any) -> str:
    if inspect.isclass(owner):
        return f"{owner.__module__.removesuffix('.streams')}.{owner.__name__}"
    if owner.__name__.rpartition(".")[2].startswith("kernopt_"):  # The Loader gave it that name.
        return inspect.getmodulename(owner.__file__) or ""
    return str(owner.__name__)
