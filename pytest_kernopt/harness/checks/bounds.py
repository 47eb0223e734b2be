"""The `bounds` check: reads and writes outside a tensor."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from pytest_kernopt.backends import arrays
from pytest_kernopt.backends.device import is_capturing, still_works, synchronize
from pytest_kernopt.backends.nvidia import driver
from pytest_kernopt.backends.torch.hooks import OPERATORS
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.backends.triton.bounds import ADDRESSES
from pytest_kernopt.backends.triton.kernels import wrapping_launches
from pytest_kernopt.harness.arguments import Arguments, StaticInputs
from pytest_kernopt.harness.candidate import CandidateRunner, CheckedCall
from pytest_kernopt.harness.check import Check, Violation
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.spec import Inputs
from pytest_kernopt.harness.tensors import poison
from pytest_kernopt.harness.tensors.arena import Guard, Side
from pytest_kernopt.harness.tensors.cloning import tensors_in

_SIDES: tuple[Side, ...] = ("end", "start")
# A fault does not say where it was. While calls are cheap, each has only one tensor to blame.
_SINGLY_FOR_S = 0.15
_MAPPING_S = 0.005


class Bounds(Check):
    """Canaries show a stray write, and guard pages a read. The interpreter tests each address."""

    name = "bounds"
    order = 20
    remedy = (
        "mask every load and store, or test the index, against the tensor's size; "
        "then look at the grid, the strides, and offsets that overflow 32 bits"
    )
    relies_on = (ADDRESSES, OPERATORS)
    # This is the Triton kernel that is running, where launches are waited for one by one.
    _launching: str | None = None

    def prepare_runner(self, runner: CandidateRunner) -> None:
        runner.arena = runner.runtime.arena

    def around_calls(self, runner: CandidateRunner) -> contextlib.AbstractContextManager[None]:
        return runner.runtime.bounds.reporting_to(self.fail)

    @contextlib.contextmanager
    def around_call(self, runner: CandidateRunner, call: CheckedCall) -> Iterator[None]:
        arena, self._launching = runner.runtime.arena, None
        one_by_one = functools.partial(self._launch_and_wait, call)
        try:
            with wrapping_launches(one_by_one) if call.guard else contextlib.nullcontext():
                yield
            call.wait()
            if damage := arena.take_damage():
                self.fail("\n".join(damage))
        except Exception as error:
            if still_works(call.device):
                raise
            if driver.had_illegal_access():
                self._fail_for_fault(call.guard)
            if call.guard is None:
                raise
            names = ", ".join(call.guard.names)
            what = f"it faults when {names} lies against a guard page: {error}"
            self.fail(what, "count on no alignment above 16 bytes")
        finally:
            arena.release()
        driver.unmap_abandoned_pages()

    def inspect_inputs(
        self, checker: Checker, call: CheckedCall, inputs: InputSet, static: StaticInputs
    ) -> None:
        if name := static.written_between_elements(inputs.arguments):
            what = f"it writes outside {name}, to memory that this view of a tensor skips"
            self.fail(what, f"use the strides of {name}; {self.remedy}")
        if inputs is checker.first and (allocator := _other_allocator(checker, call)):
            why = f"its output lies in memory from {allocator}, which has no margins or poison"
            checker.remarks.not_checked(self.name, why)

    def probe_gpu(self, checker: Checker, allocations: list[str]) -> None:
        arena = checker.runtime.arena
        arena.why_no_guards = None
        with checker.optional(self, "inputs that lie against guard pages"):
            _call_against_guard_pages(checker, allocations)
        if arena.why_no_guards:
            why = f"reads need guard pages, and {arena.why_no_guards}"
            checker.remarks.not_checked(self.name, why)

    def _launch_and_wait(
        self, call: CheckedCall, run: Any, kernel: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run one Triton launch alone, so that a fault can be put down to its kernel."""
        if is_capturing():
            return run(kernel, *args, **kwargs)
        synchronize(call.device)
        code = kernel.fn.__code__
        self._launching = f"{code.co_name} ({Path(code.co_filename).name}:{code.co_firstlineno})"
        launched = run(kernel, *args, **kwargs)
        synchronize(call.device)
        self._launching = None
        return launched

    def _fail_for_fault(self, guard: Guard | None) -> NoReturn:
        kernel = self._launching or "a kernel"
        what = f"{kernel} made an illegal memory access, far outside any tensor"
        if guard is not None:
            side = "past the end" if guard.side == "end" else "before the start"
            names = ", ".join(guard.names)[:400]
            tensors = f"one of {names}" if len(guard.names) > 1 else names
            what = (
                f"{kernel} reads {side} of {tensors}: "
                "with an unmapped page there, it made an illegal memory access"
            )
        violation = Violation(self.name, what, self.remedy)
        violation.is_device_fault = True
        raise violation from None


def _other_allocator(checker: Checker, call: CheckedCall) -> str | None:
    """Name the allocator of an output that was not watched, if there is one."""
    if "JAX" in call.libraries:
        return "JAX"
    for tensor in filter(is_plain, tensors_in(call.returned)):
        has_margins = checker.runtime.arena.name_at(tensor.untyped_storage().data_ptr())
        may_be_foreign = tensor.is_cuda and tensor.numel() and not has_margins
        if may_be_foreign and not arrays.is_torchs_memory(tensor):
            return next(iter(call.libraries), "another allocator than torch's")
    return None


def _call_against_guard_pages(checker: Checker, allocations: list[str]) -> None:
    """Call the candidate with each end of each tensor against an unmapped page."""
    runner, original = checker.runner, checker.first.arguments
    weights = _weights_of(runner.spec.candidate_model)
    storages = {**original.storages(), **weights.storages()}
    on_gpu = [name for name, storage in storages.items() if storage.device.type == "cuda"]
    names = list(dict.fromkeys([*on_gpu, *allocations]))
    affordable = max(1, int(_SINGLY_FOR_S / len(_SIDES) / (checker.quickest_s + _MAPPING_S)))
    groups = [*([name] for name in names[: affordable - 1]), names[affordable - 1 :]]
    for side in _SIDES:
        for group in filter(None, groups):
            guard = Guard(group, side)
            with _moved(weights, runner.static_inputs(weights, guard)):
                # There is no poison for indices to be made of, as that fault is another check's.
                arguments = runner.static_inputs(original, guard).load(original)
                runner.call(arguments, poison.ZERO, guard=guard)
                del arguments


def _weights_of(model: torch.nn.Module | None) -> Arguments:
    if model is None or "torch._inductor.cudagraph_trees" in sys.modules:  # It keeps addresses.
        return Arguments(Inputs(), ())
    named = [*model.named_parameters(), *model.named_buffers()]
    weights = {f"self.{name}": tensor for name, tensor in named if is_plain(tensor)}
    return Arguments(Inputs(kwargs=weights), ())


@contextlib.contextmanager
def _moved(weights: Arguments, static: StaticInputs) -> Iterator[None]:
    """Move a model's weights into this memory for the block."""
    originals = {name: tensor.data for name, tensor in weights.tensors.items()}
    for name, copy in static.load(weights).tensors.items():
        weights.tensors[name].data = copy.data
    try:
        yield
    finally:
        for name, original in originals.items():
            weights.tensors[name].data = original
