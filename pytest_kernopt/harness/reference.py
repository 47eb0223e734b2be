"""The problem's side of a case: its inputs, and the reference's results for them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pytest_kernopt.backends.device import seed_torch, synchronize
from pytest_kernopt.backends.torch import flags, memory
from pytest_kernopt.backends.torch.hooks import write_count
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.backends.triton.kernels import without_launch_handle
from pytest_kernopt.core.errors import SetupError, problem_at_fault
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.arguments import Arguments, parameter_names
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.harness.spec import CaseSpec
from pytest_kernopt.harness.tensors import poison, tolerances
from pytest_kernopt.harness.tensors.bits import as_integers, is_inexact, varies, writable
from pytest_kernopt.harness.tensors.cloning import clone
from pytest_kernopt.harness.tensors.compare import count_non_finite
from pytest_kernopt.harness.tensors.pairing import OUTPUT, OutputMap, Pair, leaves, pair_up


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

    def seed_call(self) -> None:
        """Seed torch before a call of either side, if the format asks for that."""
        if self.spec.call_seed is not None:
            seed_torch(self.spec.call_seed)

    def run(self, arguments: Arguments) -> ReferenceResult:
        """Run the reference on a copy of these arguments."""
        with self.running("the reference"):
            theirs = arguments.copy()
            versions = _versions(theirs)
            returned = self._call(theirs)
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

    def run_in_float64(self, arguments: Arguments) -> ReferenceResult | None:
        """Run the reference in float64. Return None if it cannot run so, or has no room."""
        mode = tolerances.Float64()
        try:
            with self.running("the reference in float64"):
                wider = {}
                for name, tensor in arguments.tensors.items():
                    if (widened := mode.widened(tensor)) is not tensor:
                        wider[name] = widened.detach()
                theirs = arguments.copy(wider)
                for name, tensor in theirs.tensors.items():
                    tensor.requires_grad_(arguments.tensors[name].requires_grad)
                with mode.active():
                    returned = self._call(theirs)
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

    def _call(self, arguments: Arguments) -> Any:
        assert self.spec.reference is not None
        self.seed_call()
        return without_launch_handle(arguments.inputs.bound_to(self.spec.reference)())

    def _make(self, number: int) -> Arguments:
        with self.running("making the inputs"):
            with self._size_limit:
                inputs = self.spec.make_inputs(number)
            self._size_limit.admit_copies(Arguments(inputs, ()).tensors.values())
            if self.spec.may_share_inputs:
                inputs = clone(inputs)
        return Arguments(inputs, self.parameters)


def _versions(arguments: Arguments) -> dict[str, int | None]:
    return {name: write_count(tensor) for name, tensor in arguments.tensors.items()}


@dataclass(frozen=True)
class CheckOptions:
    """What a test or a problem declares about the comparison, as `Case.check` takes it."""

    tolerance: Tolerance
    # The arguments of these names or positions are both read and written.
    in_place: Any = ()
    # This is an index or a mask, a dict of them by output, or a function that gives either.
    dont_care: Any = None

    def in_place_names(self, arguments: Arguments) -> list[str]:
        """Return the names of all that `in_place` stands for among these arguments."""
        given, names = self.in_place, []
        for entry in given if isinstance(given, (tuple, list, set)) else [given]:
            if type(entry) is int and -len(arguments.by_name) <= entry < len(arguments.by_name):
                entry = list(arguments.by_name)[entry]
            whole, parts = str(entry), (f"{entry}[", f"{entry}.")
            found = [name for name in arguments.mutable if name == whole or name.startswith(parts)]
            if not found:
                raise SetupError(
                    f"in_place names {entry!r:.60}, and the inputs are: "
                    f"{', '.join(arguments.mutable) or 'none'}. Give such a name, or an argument's "
                    "position, or a list of them."
                )
            names += found
        return names

    def mask_dont_care(
        self, arguments: Arguments, pairs: Sequence[Pair], is_whole: bool = True
    ) -> None:
        """Give the actual tensors the expected values in the regions that do not matter.

        With `is_whole`, the pairs are all the outputs, so a region for any other is an error.
        """
        if self.dont_care is None:
            return
        regions, by_name = self.dont_care, {pair.name: pair for pair in pairs}
        if callable(regions):
            with problem_at_fault("dont_care"):
                regions = arguments.inputs.bound_to(regions)()
        if not isinstance(regions, Mapping):
            outputs = arguments.inputs.outputs
            regions = {outputs[0] if outputs else OUTPUT: regions}
        for name, region in regions.items():
            if name in by_name:
                _mask_region(by_name[name], region)
            elif is_whole:
                raise SetupError(
                    f"dont_care is for {name!r:.60}, and the outputs are: {', '.join(by_name)}. "
                    "Make it a dict by those names."
                )


def _mask_region(pair: Pair, region: Any) -> None:
    if region is None:  # As an index, it would select every element.
        return
    actual, expected = pair.actual, pair.expected
    if expected.dtype != actual.dtype:
        expected = expected.to(actual.dtype)
    elif expected.itemsize == 1:  # torch cannot index fp8.
        actual, expected = as_integers(actual), as_integers(expected)
    try:
        region = region.to(actual.device) if isinstance(region, torch.Tensor) else region
        actual[region] = expected[region]
    except (IndexError, TypeError, RuntimeError) as error:
        raise SetupError(
            f"dont_care does not index {pair.name}, of shape {list(actual.shape)}: {error}. "
            "Give a mask, or an index such as numpy.s_[:, 10:]."
        ) from None


class ReferenceResults:
    """The reference's result for each set of inputs, and what further runs tell about it."""

    def __init__(self, reference: ReferenceRunner, options: CheckOptions) -> None:
        self.reference = reference
        self.options = options
        self._results = weakref.WeakKeyDictionary[InputSet, ReferenceResult]()
        self._is_read: dict[str, bool] = {}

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
        """Return an output as computed in float64. It is large and seldom needed, so not kept."""
        if (result := self.reference.run_in_float64(inputs.arguments)) is None:
            return None
        exact = leaves(result.whole).get(pair.name)
        if exact is None or exact.expected.shape != pair.expected.shape:
            return None
        is_wider = exact.expected.itemsize > pair.expected.itemsize
        if not is_wider and pair.precision == pair.expected.dtype:
            return None
        values = exact.expected.to(pair.expected.device)
        pair = pair._replace(actual=values)
        self.options.mask_dont_care(inputs.arguments, [pair], is_whole=False)
        return values

    def reads(self, name: str) -> bool:
        """Return whether the reference's result depends on what an argument holds."""
        if name not in self._is_read:
            self._is_read[name] = self._changes_with(name, self.reference.first)
        return self._is_read[name]

    def is_repeatable(self, inputs: InputSet) -> bool:
        """Return False for a reference that keeps a state or draws random numbers."""
        return self._is_like_the_result(inputs, self.reference.run(inputs.arguments))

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
