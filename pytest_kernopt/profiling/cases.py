"""A case as it runs under ncu: one warmed call inside the profiled range, and nothing else."""

from __future__ import annotations

from collections.abc import Callable

import torch

from pytest_kernopt.harness.rerun_rerun import Rerun
from pytest_kernopt.harness.spec import Inputs

__tracebackhide__ = True

_WARM_CALLS = 2


class ProfiledCase(Rerun):
    """Its label is the name of its NVTX range."""

    def _run(self, fresh_inputs: Callable[[], Inputs], label: str) -> None:
        for _ in range(_WARM_CALLS):
            fresh_inputs().bound_to(self._subject.candidate)()
        call = fresh_inputs().bound_to(self._subject.candidate)
        torch.cuda.synchronize()
        # A start/end range, unlike push/pop, also labels launches from other threads.
        range_id = torch.cuda.nvtx.range_start(label)
        torch.cuda.profiler.start()
        try:
            call()
            torch.cuda.synchronize()
        finally:
            torch.cuda.profiler.stop()
            torch.cuda.nvtx.range_end(range_id)
