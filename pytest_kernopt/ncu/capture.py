"""A case as it runs under ncu: one warmed call inside the profiled range, and nothing else."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.records import CaseRecord
from pytest_kernopt.case import Case, Conditions
from pytest_kernopt.checks.cloning import clone
from pytest_kernopt.problems.subject import Inputs, Subject
from pytest_kernopt.result import Result

__tracebackhide__ = True

_WARM_CALLS = 2


class ProfiledCase(Case):
    """Captures at the step that the case got to when it was timed, as `earlier` records."""

    def __init__(
        self,
        title: str,
        earlier: CaseRecord,
        load: Callable[[], Subject],
        conditions: Conditions,
        range_name: str,
    ) -> None:
        super().__init__(title, earlier, load, conditions)
        self._earlier = earlier
        self._range_name: str | None = range_name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._prepare()
        if not self._earlier.checked and self._earlier.timing is None:
            self._capture(lambda: clone(Inputs(args, kwargs)))
        return super().__call__(*args, **kwargs)

    def check(self, *, atol: float | None = None, rtol: float | None = None) -> None:
        if self._earlier.timing is None:
            self._capture(self._referee.fresh_inputs)

    def benchmark(self) -> Result:
        """The earlier result. ncu owns CUPTI now, and would distort a time."""
        self._capture(self._referee.fresh_inputs)
        return Result(self._earlier, self._conditions.skip)

    def _prepare(self) -> None:
        if self._subject.source_hash != self._earlier.source_hash:
            raise SetupError(f"{self._title} was edited between timing and profiling. Run again.")
        self._runtime.triton.pin_autotune(self._earlier.autotune_choices)

    def _capture(self, fresh_inputs: Callable[[], Inputs]) -> None:
        if self._range_name is None:
            return
        range_name, self._range_name = self._range_name, None
        self._prepare()
        for _ in range(_WARM_CALLS):
            fresh_inputs().bound_to(self._enter_candidate())()
        call = fresh_inputs().bound_to(self._enter_candidate())
        torch.cuda.synchronize()
        # A start/end range, unlike push/pop, also labels launches from other threads.
        range_id = torch.cuda.nvtx.range_start(range_name)
        torch.cuda.profiler.start()
        try:
            call()
            torch.cuda.synchronize()
        finally:
            torch.cuda.profiler.stop()
            torch.cuda.nvtx.range_end(range_id)
