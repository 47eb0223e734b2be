"""The problem's side of a case: its inputs, and the reference's results for them."""

import contextlib
import functools
import math
import time
import weakref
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
from pytest_kernopt.backends.triton.kernels import launched_functions
from pytest_kernopt.core.errors import SetupError, problem_at_fault
from pytest_kernopt.harness.arguments import Arguments, parameter_names
from pytest_kernopt.harness.options import CheckOptions
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.harness.spec import CaseSpec, as_result
from pytest_kernopt.harness.tensors import poison, tolerances
from pytest_kernopt.harness.tensors.bits import is_inexact, varies, writable
from pytest_kernopt.harness.tensors.cloning import clone
from pytest_kernopt.harness.tensors.compare import count_non_finite
from pytest_kernopt.harness.tensors.jitter import Jitter
from pytest_kernopt.harness.tensors.pairing import OUTPUT, OutputMap, Pair, leaves, pair_up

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
        return self.arguments.inputs.outputs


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
        self._size_limit = memory.SizeLimit(runtime.device, on_benchmark_shape or spec.is_for_gpu)
        self.parameters = parameter_names(spec.candidate_model, spec.candidate, spec.reference)
        self.flags_as_found = flags.read()
        # Both sides start from these precision flags.
        self.base_flags: flags.Flags = self.flags_as_found
        self.quickest_s = math.inf
        self.launches_triton = False
        self._has_other_values = False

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
            yield
            synchronize(self.runtime.device)

    @functools.cached_property
    def first(self) -> InputSet:
        """The inputs of the shape's own seed."""
        return InputSet(self._make(0), 0)

    def other_inputs(self, number: int, is_read: Callable[[str], bool]) -> InputSet | None:
        """Return the inputs of the seed plus `number`.

        If the generator ignores the seed, return the first inputs scaled, or None if none can be
        scaled. `is_read` tells whether the reference reads an argument.
        """
        first, arguments = self.first.arguments, self._make(number)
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
        with self.running("the reference"):
            theirs = arguments.copy()
            versions = _versions(theirs)
            returned = self.call(theirs, seed_offset)
            # torch's count of writes also sees those that change nothing.
            touched = [name for name, count in _versions(theirs).items() if count != versions[name]]
            names = dict.fromkeys([*touched, *theirs.changed_from(arguments)])
            outputs = arguments.inputs.outputs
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

    def complaint(self, arguments: Arguments, output: Any) -> str | None:
        """Return what the problem's own check has against an output, or None."""
        assert self.spec.verify is not None
        with self.running("check_implementation"):
            self.seed_call()
            return self.spec.verify(arguments.copy().inputs, output)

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

    def _make(self, number: int) -> Arguments:
        with self.running("making the inputs"):
            with self._size_limit:
                inputs = self.spec.make_inputs(number).as_tensors()
            self._size_limit.admit_copies(Arguments(inputs, ()).tensors.values())
            if self.spec.may_share_inputs or inputs.libraries:
                inputs = clone(inputs)
        return Arguments(inputs, self.parameters)


def _versions(arguments: Arguments) -> dict[str, int | None]:
    return {name: write_count(tensor) for name, tensor in arguments.tensors.items()}


class ReferenceResults:
    """The reference's result for each set of inputs, and what further runs tell about it."""

    def __init__(self, reference: ReferenceRunner, options: CheckOptions) -> None:
        self.reference = reference
        self.options = options
        self._results = weakref.WeakKeyDictionary[InputSet, ReferenceResult]()
        self._is_read: dict[str, bool] = {}
        self._in_float64: dict[InputSet, ReferenceResult | None] = {}

    def of(self, inputs: InputSet) -> ReferenceResult:
        """Return the reference's result for these inputs, which is computed once."""
        if inputs not in self._results:
            self._results[inputs] = self.reference.run(inputs.arguments)
        return self._results[inputs]

    def expected(self, inputs: InputSet, also: tuple[str, ...] = ()) -> OutputMap:
        """Return what is compared: the returned value, and the arguments that are results.

        `also` names further arguments, which count if the reference writes to them.
        """
        result, outputs = self.of(inputs), inputs.outputs
        if outputs and outputs == result.untouched_outputs:
            raise SetupError(
                f"the reference wrote to no output ({', '.join(outputs)}), so there is "
                f"nothing to compare with. It must write in place, as in "
                f"{outputs[0]}.copy_(...); what it returns is ignored."
            )
        if result.returned is None and not outputs:
            return result.written
        names = (*outputs, *self.options.in_place_names(inputs.arguments), *also)
        written = {name: result.written[name] for name in names if name in result.written}
        return written if outputs else {OUTPUT: result.returned, **written}

    def exact(self, inputs: InputSet, pair: Pair) -> torch.Tensor | None:
        """Return an output as computed in float64, or None if it is no more exact there."""
        values = self.part_of(self.in_float64(inputs), inputs, pair)
        if values is None:
            return None
        is_wider = values.itemsize > pair.expected.itemsize
        return values if is_wider or pair.precision != pair.expected.dtype else None

    def in_float64(self, inputs: InputSet) -> ReferenceResult | None:
        """Return the result in float64, if there is one. It is kept until `forget_float64`."""
        if inputs not in self._in_float64:
            self.forget_float64()
            self._in_float64[inputs] = self._run_in_float64(inputs, None)
        return self._in_float64[inputs]

    def forget_float64(self) -> None:
        """Free the result in float64, which is large."""
        self._in_float64.clear()

    def jitter(self, size: float) -> Jitter:
        """Return a source of relative changes of this size, for `jittered`."""
        return Jitter(size, self.reference.first.arguments.tensors)

    def jittered(self, inputs: InputSet, jitter: Jitter) -> ReferenceResult | None:
        """Return the result for inputs that are moved a little, in float64 if the reference can.

        It shows how far a rounding anywhere inside can move the result.
        """
        arguments = inputs.arguments
        if self.in_float64(inputs) is not None:
            return self._run_in_float64(inputs, jitter)
        suited = {name: one for name, one in arguments.tensors.items() if jitter.moves(name)}
        try:
            with self.reference.on_other_values(), memory.shortage_as_too_large("the reference"):
                moved = {name: jitter.rounded(name, tensor) for name, tensor in suited.items()}
                return self.reference.run(arguments.copy(moved))
        except SetupError:
            synchronize(self.reference.runtime.device)
            return None

    def part_of(
        self, result: ReferenceResult | None, inputs: InputSet, pair: Pair
    ) -> torch.Tensor | None:
        """Return what another run has in the place of this pair, if it has the same shape."""
        part = leaves(result.whole).get(pair.name) if result else None
        if part is None or part.expected.shape != pair.expected.shape:
            return None
        values = part.expected.to(pair.expected.device)
        if self.options.dont_care is not None:
            values = values.clone(memory_format=torch.contiguous_format)
            masked = pair._replace(actual=values)
            self.options.mask_dont_care(inputs.arguments, [masked], is_whole=False)
        return values

    def reads(self, name: str) -> bool:
        """Return whether the reference's result depends on what an argument holds."""
        if name not in self._is_read:
            self._is_read[name] = self._changes_with(name, self.reference.first)
        return self._is_read[name]

    def is_repeatable(self, inputs: InputSet) -> bool:
        """Return False for a reference that keeps a state, or draws numbers but not torch's."""
        return self._is_like_the_result(inputs, self.reference.run(inputs.arguments))

    def is_random(self, inputs: InputSet) -> bool:
        """Return whether the reference's result is another after another seed."""
        other = self.reference.run(inputs.arguments, seed_offset=1)
        return not self._is_like_the_result(inputs, other)

    def _run_in_float64(self, inputs: InputSet, jitter: Jitter | None) -> ReferenceResult | None:
        if (result := self.reference.run_in_float64(inputs.arguments, jitter)) is None:
            return None
        names = self.of(inputs).written  # The other arguments would only take up memory.
        return ReferenceResult(result.returned, {name: result.written[name] for name in names})

    def _changes_with(self, name: str, inputs: InputSet) -> bool:
        if not is_plain(inputs.arguments.tensors.get(name)):
            return True
        try:
            # Ordinary values go first, as on NaN a reference can assert, or never converge.
            for change in (_shift, _fill_with_nan):
                changed = inputs.arguments.copy()
                change(changed.tensors[name].detach())
                result = self.reference.run(changed)
                if not self._is_like_the_result(inputs, result):
                    # A reference that differs from itself tells only by the NaN that it passes on.
                    pairs = pair_up(result.whole, self.expected(inputs), convert=False).pairs
                    if any(map(count_non_finite, pairs)) or self.is_repeatable(inputs):
                        return True
        except (SetupError, KeyError):
            return True
        return False

    def _is_like_the_result(self, inputs: InputSet, other: ReferenceResult) -> bool:
        expected = self.expected(inputs, tuple(self.of(inputs).written))
        if not expected.keys() <= other.whole.keys():
            return False
        pairing = pair_up(other.whole, expected, convert=False)
        self.options.mask_dont_care(inputs.arguments, pairing.pairs, is_whole=False)
        return pairing.has_same_form and all(map(tolerances.is_close, pairing.pairs))


def _shift(tensor: torch.Tensor) -> None:
    """Change a tensor to other values that are still valid indices, or still probabilities."""
    if is_inexact(tensor) and tensor.itemsize > 1 and 0 not in tensor.stride():
        tensor.nan_to_num_().mul_(0.5).add_(0.25)
    else:
        writable(tensor).fill_(0 if writable(tensor).any() else 1)


def _fill_with_nan(tensor: torch.Tensor) -> None:
    if is_inexact(tensor):
        poison.fill(tensor, poison.NAN)
