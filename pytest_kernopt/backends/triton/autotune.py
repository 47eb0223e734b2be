"""Steering Triton's autotuners: reading their choices, repeating them, and forcing others."""

import contextlib
import functools
import math
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_kernopt.backends.patching import Feature, Wrapper, assigned, wrapping
from pytest_kernopt.backends.triton.compiler import meaning_of
from pytest_kernopt.core import cache
from pytest_kernopt.core.errors import root_cause

AUTOTUNING = Feature("Triton", "repeating an autotuner's choices")

# With these errors a configuration drops out of a tuning.
_DOES_NOT_BUILD = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


class Autotuners:
    """The one wrapper of `Autotuner.run`. Each way of steering it is a policy in a list.

    A policy takes the function to go on with, then the autotuner and the launch's arguments. The
    latest policy is the outermost.
    """

    def __init__(self, is_interpreted: bool) -> None:
        self._policies: list[Wrapper] = [_tune_without_timing] if is_interpreted else []
        self._tuners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pinned: dict[str, str] = {}
        self._narrowed: dict[Path, Mapping[str, str]] = {}
        self._dropped: set[tuple[int, str]] = set()
        # These are the configurations that the narrowed kernels were allowed, with their values.
        self.listed: dict[str, dict[str, dict[str, str]]] = {}

    def install(self) -> None:
        AUTOTUNING.wrap("triton.runtime.autotuner:Autotuner.run", self._run)
        AUTOTUNING.wrap("triton.runtime.autotuner:Autotuner.prune_configs", self._note_tuning)

    def have_tuned(self) -> bool:
        return bool(self._tuners)

    def choices(self, own: Iterable[ModuleType]) -> dict[str, str]:
        """Return the configuration that each autotuner chose for each of its keys.

        Two versions of a kernel go by one name, so those of the `own` modules come last, and win.
        """
        namespaces = {id(vars(module)) for module in own}
        tuners = sorted(self._tuners, key=lambda tuner: id(tuner.base_fn.__globals__) in namespaces)
        return {
            _choice_name(tuner, key): str(config)
            for tuner in tuners
            for key, config in tuner.cache.items()
        }

    @contextlib.contextmanager
    def following(self, policy: Wrapper) -> Iterator[None]:
        """Apply a policy to the autotuners that run in this block."""
        self._policies.append(policy)
        try:
            yield
        finally:
            self._policies.remove(policy)

    def pin(self, choices: dict[str, str]) -> None:
        """Use these choices from now on. Tuning again, under a profiler, could choose others."""
        self._pinned = choices
        if self._run_pinned not in self._policies:
            self._policies.append(self._run_pinned)

    def narrow(self, folder: Path, configurations: Mapping[str, str]) -> None:
        """Hold each autotuned kernel in this folder to the configuration given for its name.

        If none is given, or its own pruning forbids that one, it takes the first that works.
        """
        self._narrowed[folder] = configurations
        if self._run_narrowed not in self._policies:
            self._policies.insert(0, self._run_narrowed)

    def choosing(self, choices: dict[str, str]) -> contextlib.AbstractContextManager[None]:
        """Have the autotuners that run in this block take these choices, and keep them."""

        def run_chosen(run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            tuned, tuner.cache = tuner.cache, _PinnedCache(tuner, choices)
            tuner.cache.update(tuned)
            try:
                return run(tuner, *args, **kwargs)
            finally:
                tuner.cache = dict(tuner.cache)

        return self.following(run_chosen)

    @contextlib.contextmanager
    def sharing(self, choices: dict[str, str]) -> Iterator[dict[str, str]]:
        """Take another process's choices in this block, and yield those that are made here.

        Two tunings of one kernel can differ by more than a gate's limit. A choice holds only for
        the same source, constants, configurations and key, so that a change to any is tuned again.
        """
        chosen: dict[str, str] = {}

        def run_shared(run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            allowed = _allowed_configs(tuner, args, kwargs)
            key = [
                (name, str(getattr(value, "dtype", value if name in tuner.keys else "")))
                for name, value in {**tuner.nargs, **kwargs}.items()
            ]
            name = cache.digest(meaning_of(tuner), list(map(str, allowed)), key)
            kept = [config for config in allowed if str(config) == choices.get(name)]
            tuned, tuner.cache = tuner.cache, {} if kept else tuner.cache
            prune_to_kept = wrapping(tuner.prune_configs, lambda prune, named: kept or prune(named))
            with assigned(tuner, "prune_configs", prune_to_kept):
                result = run(tuner, *args, **kwargs)
            tuner.cache = {**tuned, **tuner.cache}
            chosen[name] = str(tuner.best_config)
            return result

        with self.following(run_shared):
            yield chosen

    def _run(self, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        for policy in self._policies:
            run = functools.partial(policy, run)
        return run(*args, **kwargs)

    def _run_pinned(self, run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(tuner.cache, "choices", None) is not self._pinned:
            tuner.cache = _PinnedCache(tuner, self._pinned)
        return run(tuner, *args, **kwargs)

    def _note_tuning(self, prune_configs: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._tuners.add(tuner)
        allowed = prune_configs(tuner, *args, **kwargs)
        if (configurations := self._narrowing_of(tuner)) is None:
            return allowed
        name = tuner.base_fn.__name__
        for config in allowed:
            values = {key: str(value) for key, value in config.all_kwargs().items()}
            self.listed.setdefault(name, {})[str(config)] = values
        wanted = [config for config in allowed if str(config) == configurations.get(name)]
        others = [config for config in allowed if (id(tuner), str(config)) not in self._dropped]
        return (wanted or others or list(allowed))[:1]

    def _narrowing_of(self, tuner: Any) -> Mapping[str, str] | None:
        above = Path(tuner.base_fn.__code__.co_filename).parents if self._narrowed else ()
        return next((self._narrowed[folder] for folder in above if folder in self._narrowed), None)

    def _run_narrowed(self, run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Go on to the next configuration if one that only stands in for another does not build."""
        while True:
            try:
                return run(tuner, *args, **kwargs)
            except Exception as error:
                configurations, tried = self._narrowing_of(tuner), getattr(tuner, "best_config", "")
                if configurations is None or not _drops_out(error):
                    raise
                is_wanted = str(tried) == configurations.get(tuner.base_fn.__name__)
                if is_wanted or (id(tuner), str(tried)) in self._dropped:
                    raise
                self._dropped.add((id(tuner), str(tried)))
                tuner.cache.clear()


class ForcedConfiguration:
    """A policy that runs each autotuned kernel in its configuration of this `number`.

    Afterwards `count` is the most configurations that any kernel has, and `forced` names those
    that ran.
    """

    def __init__(self, number: int) -> None:
        self.count = 1
        self.forced: dict[str, None] = {}
        self._number = number

    def __call__(self, run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) < 2:
            return run(tuner, *args, **kwargs)
        allowed = _allowed_configs(tuner, args, kwargs)
        self.count = max(self.count, len(allowed))
        config = allowed[self._number % len(allowed)]
        self.forced[f"{tuner.base_fn.__name__} configured as {config}"] = None
        try:
            with assigned(tuner, "configs", [config]):
                return run(tuner, *args, **kwargs)
        except Exception as error:
            if not _drops_out(error):
                raise
            return run(tuner, *args, **kwargs)


def _allowed_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return tuner.prune_configs(kwargs)


def _tune_without_timing(run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    tuner.do_bench = _run_once
    return run(tuner, *args, **kwargs)


def _run_once(call: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
    """Run a configuration once in place of do_bench, so that a tuning's side effects still show."""
    try:
        call()
    except Exception as error:
        if not _drops_out(error):
            raise
        return [math.inf] * len(quantiles)
    return [1.0] * len(quantiles)


def _choice_name(tuner: Any, key: object) -> str:
    return f"{tuner.base_fn.__qualname__}:{tuner.base_fn.__code__.co_firstlineno}{key!r}"


class _PinnedCache(dict[object, object]):
    """An autotuner's cache that already holds the given choices when it is asked for a key."""

    def __init__(self, tuner: Any, choices: dict[str, str]) -> None:
        super().__init__()
        self.choices = choices
        self._tuner = tuner

    def __contains__(self, key: object) -> bool:
        choice = self.choices.get(_choice_name(self._tuner, key))
        if choice is not None and not super().__contains__(key):
            self.update((key, config) for config in self._tuner.configs if str(config) == choice)
        return super().__contains__(key)


def _drops_out(error: BaseException) -> bool:
    """Return whether this error only takes one configuration out of a tuning."""
    innermost = traceback.extract_tb(root_cause(error).__traceback__)[-1:]
    is_interpreted_assert = any(frame.name == "_new_static_assert" for frame in innermost)
    return is_interpreted_assert or type(error).__name__ in _DOES_NOT_BUILD
