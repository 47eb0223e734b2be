"""The `graph` check: the call on a side stream, and replayed from a CUDA graph on new values."""

import contextlib
import time
import warnings
from typing import Any

import torch

from pytest_kernopt.backends.device import keeping_the_stream, still_works
from pytest_kernopt.core.errors import describe_error
from pytest_kernopt.core.records import Device
from pytest_kernopt.harness.arguments import Arguments, StaticInputs
from pytest_kernopt.harness.check import Check
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.spec import as_result
from pytest_kernopt.harness.tensors.compare import identical

_USE_THE_STREAM = (
    "launch everything, memsets and copies too, on the caller's stream: solve's cudaStream_t "
    "parameter, or at::cuda::getCurrentCUDAStream() in an extension"
)
_NO_HOST = (
    "keep values on the GPU: .item(), a test of a tensor, a synchronise and cudaMalloc cannot be "
    "captured"
)
# A launch on another stream gets this long to run ahead of its inputs.
_HEAD_START_S = 0.002


class Graph(Check):
    name = "graph"
    order = 200
    default = False
    remedy = f"{_USE_THE_STREAM}; and read no value on the host, as a replay runs no Python"
    runs_on_derived_shapes = False

    def why_unavailable(self, device: Device) -> str | None:
        return device.why_not_on_gpu and "it needs a GPU"

    def make_calls(self, checker: Checker) -> None:
        if not checker.compares_values:
            checker.remarks.not_checked(self.name, "no values are compared")
            return
        checker.last = None
        checker.make_other_inputs(self, are_needed=False)
        checker.drop_refused_inputs(self)
        others = [inputs for inputs in checker.others if _can_replay(checker, inputs)]
        if not others:
            why = "no other inputs differ only in the values on the GPU, to replay it on"
            checker.remarks.not_checked(self.name, why)
        with checker.optional(self, "a side stream"), keeping_the_stream(checker.runtime.device):
            static, stream = StaticInputs(checker.first.arguments), torch.cuda.Stream()
            torch.cuda.synchronize()
            torch.cuda.set_stream(stream)
            self._call_on_side_stream(checker, static, (others or [checker.first])[0])
            graph, returned = self._capture(checker, static)
            for inputs in (*others, checker.first):
                arguments = static.load(inputs.arguments)
                checker.reference.seed_call()
                graph.replay()
                torch.cuda.synchronize()
                why = "it is wrong when its CUDA graph is replayed on new values"
                self._verify(checker, inputs, returned, arguments, why, self.remedy)

    def _call_on_side_stream(self, checker: Checker, static: StaticInputs, old: InputSet) -> None:
        """Queue new inputs behind a wait, so that work on another stream reads the old ones."""
        helpers, candidate = checker.runtime.helpers, checker.runner.spec.candidate
        head_start_s = _HEAD_START_S + checker.quickest_s
        with checker.runner.running():
            # A library sets itself up for each new stream, and that may wait for the device.
            static.load(old.arguments).inputs.bound_to(candidate)()
            torch.cuda.synchronize()
            static.load(old.arguments)
            checker.reference.seed_call()
            with helpers.holding():
                helpers.hold(torch.cuda.current_stream().cuda_stream, 4e6 * head_start_s)
                arguments = static.load(checker.first.arguments)
                returned = arguments.inputs.bound_to(candidate)()
                time.sleep(head_start_s)
        why = "it is wrong on a side stream, where some of its work did not wait for its inputs"
        self._verify(checker, checker.first, as_result(returned), arguments, why, _USE_THE_STREAM)

    def _capture(self, checker: Checker, static: StaticInputs) -> tuple[torch.cuda.CUDAGraph, Any]:
        call = static.load(checker.first.arguments).inputs.bound_to(checker.runner.spec.candidate)
        graph, failure = torch.cuda.CUDAGraph(), None
        checker.reference.seed_call()
        with checker.runner.running(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # The replay shows that.
            try:
                with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                    try:
                        returned = call()
                    except Exception as error:  # Ending the capture raises too, and says less.
                        failure = error
            except RuntimeError as error:
                failure = failure or error
                _recover(checker)
        if isinstance(failure, torch.OutOfMemoryError):
            raise failure
        if failure is not None:
            self.fail(f"it cannot be captured in a CUDA graph: {describe_error(failure)}", _NO_HOST)
        return graph, as_result(returned)

    def _verify(
        self,
        checker: Checker,
        inputs: InputSet,
        returned: Any,
        arguments: Arguments,
        why: str,
        remedy: str,
    ) -> None:
        if violation := checker.verify_extra(self, inputs, returned, arguments):
            raise self.explained(violation, why, remedy)


def _can_replay(checker: Checker, inputs: InputSet) -> bool:
    """Return whether the inputs differ from the first in nothing that a capture fixes."""
    first, other = checker.first.arguments, inputs.arguments
    if other.layout() != first.layout():
        return False
    on_gpu = {name: tensor for name, tensor in first.tensors.items() if tensor.is_cuda}
    return identical(other.copy(on_gpu).by_name, first.by_name)


def _recover(checker: Checker) -> None:
    """Take torch's generator out of a capture that failed. Its allocator may stay in it."""
    checker.runtime.is_spoiled = True
    if still_works(checker.runtime.device):
        with contextlib.suppress(RuntimeError):
            torch.cuda.set_stream(torch.cuda.Stream())
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            graph.capture_end()
