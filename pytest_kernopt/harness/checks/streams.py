"""Work on a stream that the candidate never joined.

A mark is queued on the caller's stream as the call returns. Joined work cannot end after it.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from pytest_kernopt.backends.nvidia.helper_kernels import HelperKernels, current_stream
from pytest_kernopt.backends.torch import trace
from pytest_kernopt.backends.torch.hooks import SideStreams
from pytest_kernopt.backends.torch.trace import FENCE, after_fence
from pytest_kernopt.harness.check import Violation

__tracebackhide__ = True

_JOIN_IT = (
    "before returning, call torch.cuda.current_stream().wait_stream(side), or in CUDA record an "
    "event on the side stream and pass it to cudaStreamWaitEvent"
)


def check_joined(
    next_call: Callable[[], Callable[[], object]],
    helpers: HelperKernels,
    streams: SideStreams,
    call_s: float,
) -> bool:
    """Raise if work outlasts the mark. False if no trace could be had."""
    limit_us = 2000 + 3e6 * call_s
    own = torch.cuda.current_stream()

    def marked(call: Callable[[], object]) -> None:
        try:
            call()
        finally:
            torch.cuda.set_stream(own)
        helpers.fence()

    def with_side_streams_held(call: Callable[[], object]) -> None:
        """So that even the shortest kernel on one of them comes late."""
        main = current_stream()

        def hold(stream: int) -> None:
            if stream != main and not torch.cuda.is_current_stream_capturing():
                helpers.hold(stream, limit_us)

        with helpers.holding(), streams.each(hold):
            marked(call)
            own.synchronize()

    def with_own_stream_held(call: Callable[[], object]) -> None:
        """For streams that only an extension knows: if forked, they start with the mark."""
        helpers.run_held(lambda: marked(call), limit_us)

    for provoke in (with_side_streams_held, with_own_stream_held):
        call = next_call()
        torch.cuda.synchronize()
        activities = trace.trace(lambda: provoke(call))  # noqa: B023
        if not any(each.name == FENCE for each in activities):
            return False
        if late := after_fence(activities):
            what = f"{late[0].name:.100} runs on a stream that the call never joins"
            raise Violation("streams", f"{what}, so its caller would not wait for it", _JOIN_IT)
    return True
