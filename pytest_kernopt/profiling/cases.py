"""The cases that the worker runs under ncu and under compute-sanitizer."""

import json
from collections.abc import Callable
from typing import Any

import torch

from pytest_kernopt.backends.device import synchronize
from pytest_kernopt.core.records import Mode
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.rerun import ToolCase
from pytest_kernopt.harness.spec import Inputs
from pytest_kernopt.harness.tensors.arena import Allocations

_WARM_CALLS = 2


class ProfiledCase(ToolCase):
    """A case under ncu, whose profiled range holds one warmed call and nothing else.

    A label is the name of an NVTX range.
    """

    def _run(
        self, candidate: Callable[..., Any], fresh_inputs: Callable[[], Inputs], label: str
    ) -> None:
        for _ in range(_WARM_CALLS):
            fresh_inputs().bound_to(candidate)()
        call = fresh_inputs().bound_to(candidate)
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


class SanitizedCase(ToolCase):
    """A case under compute-sanitizer, which makes one call and notes where its tensors lie.

    A label is the file to list the tensors in.
    """

    def _show(self, mode: Mode, fresh_inputs: Callable[[], Inputs] | None = None) -> None:
        """Show the forward call, and then the backward pass if the case has one."""
        if (label := self._labels.get("forward")) is None:
            return
        has_backward = self._earlier.backward is not None or bool(self._other_modes)
        self._labels = {"forward": label, "both": label}
        super()._show("forward", fresh_inputs)
        if has_backward:
            super()._show("both")

    def _run(
        self, candidate: Callable[..., Any], fresh_inputs: Callable[[], Inputs], label: str
    ) -> None:
        arguments = Arguments(fresh_inputs(), self._reference.parameters)

        def note(name: str, storage: Any) -> None:
            with open(label, "a", encoding="utf-8") as listing:
                print(json.dumps([name, storage.data_ptr(), storage.nbytes()]), file=listing)

        for name, storage in arguments.storages().items():
            note(name, storage)
        # Margins and poison are off, since they would hide from the tool what it looks for.
        with Allocations(None, None, None, 0, on_made=note):
            arguments.inputs.bound_to(candidate)()
        synchronize(self._runtime.device)
