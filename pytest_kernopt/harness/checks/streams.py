"""The `streams` check: work on a stream that the candidate never joined.

A mark is queued on the caller's stream as the call returns. Joined work cannot end after it.
"""

import functools
from collections.abc import Callable, Iterator

import torch

from pytest_kernopt.backends.nvidia.helper_kernels import current_stream
from pytest_kernopt.backends.torch import trace
from pytest_kernopt.backends.torch.hooks import NEW_STREAMS
from pytest_kernopt.harness.check import Check
from pytest_kernopt.harness.checker import Checker


class Streams(Check):
    name = "streams"
    order = 10
    remedy = (
        "before returning, call torch.cuda.current_stream().wait_stream(side), or in CUDA record "
        "an event on the side stream and pass it to cudaStreamWaitEvent"
    )
    relies_on = (NEW_STREAMS,)

    def probe_gpu(self, checker: Checker, allocations: list[str]) -> None:
        with (
            # Another process's turn on the GPU could outlast a hold, and hide the late work.
            checker.runtime.access.timing(),
            checker.optional(self, "a call with its streams held"),
            checker.runner.running(),
        ):
            for activities in _traces_with_streams_held(checker):
                if not any(activity.name == trace.FENCE for activity in activities):
                    checker.remarks.not_checked(self.name, "CUPTI gave no trace")
                    return
                if late := trace.after_fence(activities):
                    self.fail(
                        f"{late[0].name:.100} runs on a stream that the call never joins, "
                        "so its caller would not wait for it"
                    )


def _traces_with_streams_held(checker: Checker) -> Iterator[list[trace.Activity]]:
    """Yield the traces of two calls, each of which makes unjoined work late in its own way."""
    helpers, streams = checker.runtime.helpers, checker.runtime.side_streams
    limit_us = 2000 + 3e6 * checker.quickest_s
    own = torch.cuda.current_stream()

    def marked(call: Callable[[], object]) -> None:
        try:
            call()
        finally:
            torch.cuda.set_stream(own)
        helpers.fence()

    def with_side_streams_held(call: Callable[[], object]) -> None:
        """Hold the side streams, so that even the shortest kernel on one of them comes late."""
        main = current_stream()

        def hold(stream: int) -> None:
            if stream != main and not torch.cuda.is_current_stream_capturing():
                helpers.hold(stream, limit_us)

        with helpers.holding(), streams.applying(hold):
            marked(call)
            own.synchronize()

    def with_own_stream_held(call: Callable[[], object]) -> None:
        """Hold the caller's stream, to delay side streams that only an extension knows of.

        Such streams are known only to the extension, and cannot be held themselves.
        """
        helpers.run_held(lambda: marked(call), limit_us)

    for provoke in (with_side_streams_held, with_own_stream_held):
        arguments = checker.static.load(checker.first.arguments)
        call = arguments.inputs.bound_to(checker.runner.spec.candidate)
        torch.cuda.synchronize()
        yield trace.trace(functools.partial(provoke, call))
