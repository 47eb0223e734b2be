"""Running each configuration of an autotuned kernel, through Triton's private API."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from pytest_kernopt.backends.patching import wrapped
from pytest_kernopt.core.errors import root_cause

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


def drops_out(error: BaseException) -> bool:
    innermost = traceback.extract_tb(root_cause(error).__traceback__)[-1:]
    is_interpreted_assert = any(frame.name == "_new_static_assert" for frame in innermost)
    return is_interpreted_assert or type(error).__name__ in _DOES_NOT_BUILD
