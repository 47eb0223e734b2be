"""The problem's side of a case: making its inputs, and running its reference."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pytest_kernopt.backends import arrays
from pytest_kernopt.backends.device import seed_torch, synchronize
from pytest_kernopt.backends.patching import assigned
from pytest_kernopt.backends.torch import flags, memory
from pytest_kernopt.backends.torch.device_asserts import AssertsOnHost
from pytest_kernopt.backends.torch.hooks import without_compiling, write_count
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.backends.torch.modules import parameters_as
from pytest_kernopt.backends.triton.kernels import launched_functions
from pytest_kernopt.core.errors import SetupError, TooLarge, problem_at_fault
from pytest_kernopt.harness.arguments import Arguments, parameter_names
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.harness.spec import CaseSpec, as_result
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import is_inexact, varies
from pytest_kernopt.harness.tensors.cloning import clone
from pytest_kernopt.harness.tensors.jitter import Jitter
from pytest_kernopt.harness.tensors.pairing import OUTPUT

# It is no seed that people give to inputs, or a dropout mask would follow their values.
_CALL_SEED = 0x5EED_CA11


@dataclass(frozen=True, eq=False)
class InputSet:
    """The inputs of one seed. Only copies of them are ever handed out."""

    arguments: Arguments
    number: int
    # If set, the generator did not make them, so a result for them need only not be stale.
    is_made_up: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        """The keyword arguments that hold the result, where it is not returned."""
        return self.arguments.outputs


@dataclass(frozen=True)
class ReferenceResult:
    """What one call of the reference returned and wrote."""

    returned: Any
    # These are the arguments that it wrote to, and the declared outputs, as it left them.
    written: dict[str, Any]
    untouched_outputs: tuple[str, ...] = ()

    @property
    def whole(self) -> dict[str, Any]:
        return {**self.written, OUTPUT: self.returned}


class ReferenceRunner:
    """The runner of the problem's code: its input generator, reference and own check."""

    def __init__(self, spec: CaseSpec, runtime: Runtime, on_benchmark_shape: bool) -> None:
        self.spec = spec
        self.runtime = runtime
        self._size_limit = memory.SizeLimit(
            runtime.device, runtime.access.before_allocating, on_benchmark_shape or spec.is_for_gpu
        )
        self.parameters = parameter_names(spec.candidate_model, spec.candidate, spec.reference)
        self.flags_as_found = flags.read()
        # Both sides start from these precision flags.
        self.base_flags: flags.Flags = self.flags_as_found
        self.quickest_s = math.inf
        self.launches_triton = False
        self._has_other_values = False

    def for_spec(self, spec: CaseSpec) -> ReferenceRunner:
        """Return a runner for other calls of the same case, which keeps its arguments' names."""
        other = copy.copy(self)
        vars(other).pop("first", None)
        other.spec, other.quickest_s = spec, math.inf
        return other

    @property
    def flags(self) -> flags.Flags:
        """The precision flags that the problem's code runs with."""
        return {**self.base_flags, **self.spec.problem_flags}

    @contextlib.contextmanager
    def running(self, doing: str) -> Iterator[None]:
        """Enter this around the problem's code. Its errors and hangs are not the candidate's."""
        synchronize(self.runtime.device)  # An earlier launch's fault is not the problem's.
        with (
            self.runtime.loader.entered(self.spec.problem_places),
            self.runtime.stage("problem"),
            self.runtime.bounds.reporting_to(None),
            flags.set_to(self.flags),
            problem_at_fault(doing),
            memory.shortage_as_too_large(doing),
        ):
            self.runtime.access.before_call()
            yield
            synchronize(self.runtime.device)

    @functools.cached_property
    def first(self) -> InputSet:
        """The inputs of the shape's own seed."""
        return InputSet(self.make(0), 0)

    def share_inputs_of(self, other: ReferenceRunner) -> None:
        """Take the first inputs of another version of the case, if they suit this one too.

        A generator that ignores every seed would otherwise give the two different work.
        """
        if self.spec.has_problems_inputs and other.spec.has_problems_inputs:
            self.first = InputSet(Arguments(other.first.arguments.inputs, self.parameters), 0)

    def other_inputs(self, number: int, is_read: Callable[[str], bool]) -> InputSet | None:
        """Return the inputs of the seed plus `number`.

        If the generator ignores the seed, return the first inputs scaled, or None if none can be
        scaled. `is_read` tells whether the reference reads an argument.
        """
        first, arguments = self.first.arguments, self.make(number)
        if arguments.layout() != first.layout() or arguments.mutable.keys() != first.mutable.keys():
            return InputSet(arguments, number)
        # An output buffer from torch.empty differs by chance, which matters if nothing else does.
        changed = arguments.changed_from(first)
        kept = (tensor for name, tensor in first.tensors.items() if name not in changed)
        may_ignore_seed = any(is_plain(tensor) and varies(tensor) for tensor in kept)
        if changed and (not may_ignore_seed or any(map(is_read, changed))):
            return InputSet(arguments, number)
        arguments = first.copy()
        dtypes = {
            tensor.untyped_storage(): tensor.dtype
            for tensor in arguments.tensors.values()
            if is_plain(tensor) and tensor.itemsize > 1 and is_inexact(tensor) and tensor.any()
        }
        if not dtypes:
            return None
        for storage, dtype in dtypes.items():
            torch.empty(0, dtype=dtype, device=storage.device).set_(storage).mul_(0.5**number)
        return InputSet(arguments, number, is_made_up=True)

    def seed_call(self, offset: int = 0) -> None:
        """Seed torch before a call of either side, so that their dropout agrees."""
        seed_torch((_CALL_SEED if self.spec.call_seed is None else self.spec.call_seed) + offset)

    def run(self, arguments: Arguments, seed_offset: int = 0) -> ReferenceResult:
        """Run the reference on a copy of these arguments."""
        try:
            return self._run(arguments, seed_offset)
        except TooLarge:
            if not self.runtime.access.is_beside_others():
                raise
        # The error has let go of its tensors by now. The other tests may have had the memory.
        self.runtime.access.make_room()
        return self._run(arguments, seed_offset)

    def _run(self, arguments: Arguments, seed_offset: int) -> ReferenceResult:
        with self.running("the reference"):
            theirs = arguments.copy()
            versions = _versions(theirs)
            returned = self.call(theirs, seed_offset)
            # torch's count of writes also sees those that change nothing.
            touched = [name for name, count in _versions(theirs).items() if count != versions[name]]
            names = dict.fromkeys([*touched, *theirs.changed_from(arguments)])
            outputs = arguments.outputs
            if not outputs and not any(returned is tensor for tensor in theirs.tensors.values()):
                returned = clone(returned)  # It may be a buffer that the candidate writes too.
        written = {name: theirs.mutable[name] for name in names}
        written.update({name: theirs.by_name[name] for name in outputs})
        changed = {id(theirs.mutable[name]) for name in names}
        untouched = tuple(name for name in outputs if id(written[name]) not in changed)
        return ReferenceResult(None if outputs else returned, written, untouched)

    def run_in_float64(
        self, arguments: Arguments, jitter: Jitter | None = None
    ) -> ReferenceResult | None:
        """Run the reference in float64. Return None if it cannot run so, or has no room."""
        mode = tolerances.Float64()
        try:
            with self.running("the reference in float64"):
                wider = {}
                for name, tensor in arguments.tensors.items():
                    if jitter is not None and jitter.moves(name):
                        wider[name] = jitter.moved(name, tensor)
                    elif (widened := mode.widened(tensor)) is not tensor:
                        wider[name] = widened.detach()
                theirs = arguments.copy(wider)
                for name, tensor in theirs.tensors.items():
                    tensor.requires_grad_(arguments.tensors[name].requires_grad)
                with (
                    # The mode does not reach the arguments of an autograd.Function.
                    parameters_as(mode.widened, self._trained_module()),
                    mode.active(),
                    arrays.allowing_float64(theirs.inputs.libraries),
                    without_compiling(),
                    self.on_other_values(jitter is not None),
                ):
                    returned = self.call(theirs)
        except SetupError:
            synchronize(self.runtime.device)
            return None
        return ReferenceResult(returned, {**theirs.by_name, **theirs.mutable})

    def _trained_module(self) -> torch.nn.Module | None:
        """Return the module whose parameters get gradients, if this is a backward pass."""
        models = reversed(self.spec.forward.modules) if self.spec.forward else ()
        return next((model for model in models if model is not None), None)

    def complaint(self, arguments: Arguments, output: Any, expected: Any) -> str | None:
        """Return what the problem's own check has against an output, or None."""
        assert self.spec.verify is not None
        with self.running(self.spec.verify_name):
            self.seed_call()
            return self.spec.verify(arguments.copy().inputs, output, expected)

    def call(self, arguments: Arguments, seed_offset: int = 0) -> Any:
        """Call the reference on these very arguments. The caller has entered `running`."""
        assert self.spec.reference is not None
        self.seed_call(seed_offset)
        call = arguments.inputs.bound_to(self.spec.reference)
        began = time.perf_counter()
        guard = AssertsOnHost() if self._has_other_values else contextlib.nullcontext()
        with guard, launched_functions() as compiled:
            interpreted = self.runtime.interpreter.launches
            returned = call()
        self.launches_triton |= bool(compiled) or self.runtime.interpreter.launches > interpreted
        synchronize(self.runtime.device)
        self.quickest_s = min(self.quickest_s, time.perf_counter() - began)
        return as_result(returned)

    def on_other_values(self, are_other: bool = True) -> contextlib.AbstractContextManager[None]:
        """Enter this while the reference gets values that may lie outside its domain.

        A device-side assert would ruin the CUDA context, so the host tests its condition first.
        """
        needs_guard = are_other and self.runtime.device.kind == "cuda"
        return assigned(self, "_has_other_values", self._has_other_values or needs_guard)

    def make(self, number: int) -> Arguments:
        """Return the generator's arguments for the seed plus `number`."""
        with self.running("making the inputs"):
            with self._size_limit:
                inputs = self.spec.make_inputs(number).as_tensors()
            self._size_limit.admit_copies(Arguments(inputs, ()).tensors.values())
            if self.spec.may_share_inputs or inputs.libraries:
                inputs = clone(inputs)
        return Arguments(inputs, self.parameters)


def _versions(arguments: Arguments) -> dict[str, int | None]:
    return {name: write_count(tensor) for name, tensor in arguments.tensors.items()}
