"""What becomes of a kernel test that needs a GPU and has none."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from typing import NoReturn

import pytest

from pytest_kernopt.backends.torch.cuda_on_cpu import StandIn, why_it_needs_a_gpu
from pytest_kernopt.core.errors import NeedsGpu, SetupError
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.plugin.configuration import settings_of

__tracebackhide__ = True

# The rest is for the interpreter's estimate to be off by.
_SHARE_OF_DEADLINE = 0.8


class WithoutGpu:
    """For one test. On a GPU, with Triton compiling, it changes nothing."""

    def __init__(self, item: pytest.Item, runtime: Runtime, timeout_s: float | None) -> None:
        self.why_not_run: str | None = None
        self.stand_in = StandIn()
        self._item = item
        self._device = runtime.device
        allowed_s = math.inf if timeout_s is None else _SHARE_OF_DEADLINE * timeout_s
        runtime.interpreter.deadline = time.monotonic() + allowed_s

    def standing_in(self) -> contextlib.AbstractContextManager[None]:
        return self.stand_in.active() if self._device.kind == "cpu" else contextlib.nullcontext()

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        try:
            yield
        except (NeedsGpu, Exception) as error:
            if isinstance(error, NeedsGpu):
                self.why_not_run = str(error)
            elif self._device.kind == "cpu":
                self.why_not_run = why_it_needs_a_gpu(
                    error, self._item.path, self.stand_in.poses_as_gpu
                )
            if self.why_not_run is None:
                raise
            # The traceback gives the skip its place in the user's code.
            raise self._outcome(self.why_not_run).with_traceback(error.__traceback__) from None

    def skip(self, reason: str) -> NoReturn:
        raise self._outcome(reason)

    def _outcome(self, reason: str) -> BaseException:
        if (why := self._device.why_not_on_gpu) and settings_of(self._item.config).require_gpu:
            return SetupError(f"--kernopt-require-gpu is given, and {why}: {reason}")
        return pytest.skip.Exception(reason)
