"""The problem's side of a case: its inputs, and what the reference makes of them.

What a test or a problem declares about a check, and what the check has to say besides.

What the reference makes of each draw, and what can be learned of it by running it again.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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
from pytest_kernopt.harness.tensors.pairing import Pair, leaves, pair_up
from pytest_kernopt.harness.tensors.tolerances import Float64

OUTPUT = "output"

Result = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class InputSet:
    """One set of inputs. Only copies of them are ever handed out."""

    arguments: Arguments
    number: int
    # Not the generator's own, so a candidate owes them only a result that is not stale.
    is_made_up: bool = False


@dataclass(frozen=True)
class ReferenceResult:
    returned: Any
    # The arguments that the reference wrote to, and the declared outputs, as it left them.
    written: dict[str, Any]
    untouched_outputs: tuple[str, ...] = ()

    @property
    def whole(self) -> dict[str, Any]:
        return {**self.written, OUTPUT: self.returned}


class ReferenceRunner:
    def __init__(self, spec: CaseSpec, runtime: Runtime, on_benchmark_shape: bool) -> None:
        self.spec = spec
        self.runtime = runtime
        self._guard = memory.SizeLimit(runtime.device, on_benchmark_shape or spec.is_for_gpu)
        self.parameters = parameter_names(spec.candidate_model, spec.candidate, spec.reference)
        self.flags_as_found = flags.read()
        # The precision flags that both sides start from.
        self.base_flags: flags.Flags = self.flags_as_found

    @property
    def flags(self) -> flags.Flags:
        return {**self.base_flags, **self.spec.problem_flags}

    @contextlib.contextmanager
    def running(self, doing: str) -> Iterator[None]:
        """Around the problem's code, whose errors and hangs are not the candidate's."""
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
        return InputSet(self._make(0), 0)

    def draw(self, number: int, is_read: Callable[[str], bool]) -> InputSet | None:
        """Another seed's inputs. If the generator has no others, the first ones, scaled."""
        first, arguments = self.first.arguments, self._make(number)
        is_alike = arguments.layout() == first.layout() and arguments.mutable.keys() == (
            first.mutable.keys()
        )
        if not is_alike:
            return InputSet(arguments, number)
        # An output buffer from torch.empty differs by chance, which matters if nothing else does.
        changed = arguments.changed_from(first)
        kept = (each for name, each in first.tensors.items() if name not in changed)
        may_ignore_seed = any(is_plain(each) and varies(each) for each in kept)
        if changed and (not may_ignore_seed or any(map(is_read, changed))):
            return InputSet(arguments, number)
        arguments = first.copy()
        scalable = [t for t in arguments.tensors.values() if is_plain(t) and t.itemsize > 1]
        if not (scalable := [each for each in scalable if is_inexact(each) and each.any()]):
            return None
        for storage, dtype in {each.untyped_storage(): each.dtype for each in scalable}.items():
            torch.empty(0, dtype=dtype, device=storage.device).set_(storage).mul_(0.5**number)
        return InputSet(arguments, number, is_made_up=True)

    def seed_call(self) -> None:
        if self.spec.call_seed is not None:
            seed_torch(self.spec.call_seed)

    def answer(self, arguments: Arguments) -> ReferenceResult:
        with self.running("the reference"):
            theirs = arguments.copy()
            versions = _versions(theirs)
            returned = self._call(theirs)
            # torch's count of writes also sees those that change nothing.
            touched = [name for name, count in _versions(theirs).items() if count != versions[name]]
            names = dict.fromkeys([*touched, *theirs.changed_from(arguments)])
            outputs = arguments.inputs.outputs
            if not outputs and not any(returned is each for each in theirs.tensors.values()):
                returned = clone(returned)  # It may be a buffer that the candidate writes too.
        written = {name: theirs.mutable[name] for name in names}
        written.update({name: theirs.by_name[name] for name in outputs})
        changed = {id(theirs.mutable[name]) for name in names}
        untouched = tuple(name for name in outputs if id(written[name]) not in changed)
        return ReferenceResult(None if outputs else returned, written, untouched)

    def answer_in_float64(self, arguments: Arguments) -> ReferenceResult | None:
        """None if the reference cannot run so, or there is no room for it."""
        mode = Float64()
        try:
            with self.running("the reference in float64"):
                wider = {name: mode.widened(each) for name, each in arguments.tensors.items()}
                theirs = arguments.copy(
                    {n: t.detach() for n, t in wider.items() if t is not arguments.tensors[n]}
                )
                for name, tensor in theirs.tensors.items():
                    tensor.requires_grad_(arguments.tensors[name].requires_grad)
                with mode.active():
                    returned = self._call(theirs)
        except SetupError:
            synchronize(self.runtime.device)
            return None
        return ReferenceResult(returned, {**theirs.by_name, **theirs.mutable})

    def complaint(self, arguments: Arguments, output: Any) -> str | None:
        """What the problem's own check has against an output."""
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
            with self._guard:
                inputs = self.spec.make_inputs(number)
            self._guard.admit_copies(Arguments(inputs, ()).tensors.values())
            if self.spec.may_share_inputs:
                inputs = clone(inputs)
        return Arguments(inputs, self.parameters)


def _versions(arguments: Arguments) -> dict[str, int | None]:
    return {name: write_count(tensor) for name, tensor in arguments.tensors.items()}


@dataclass(frozen=True)
class CheckOptions:
    tolerance: Tolerance
    # Names or positions of the arguments that are both read and written.
    in_place: Any = ()
    # An index or a mask; a dict of them by output; or a function of the inputs that gives either.
    dont_care: Any = None

    def in_place_names(self, arguments: Arguments) -> list[str]:
        given, names = self.in_place, []
        for each in given if isinstance(given, (tuple, list, set)) else [given]:
            if type(each) is int and -len(arguments.by_name) <= each < len(arguments.by_name):
                each = list(arguments.by_name)[each]
            parts = (f"{each}[", f"{each}.")
            if not (
                found := [n for n in arguments.mutable if n == str(each) or n.startswith(parts)]
            ):
                raise SetupError(
                    f"in_place names {each!r:.60}, and the inputs are: "
                    f"{', '.join(arguments.mutable) or 'none'}. Give such a name, or an argument's "
                    "position, or a list of them."
                )
            names += found
        return names

    def mask_dont_care(
        self, arguments: Arguments, pairs: Sequence[Pair], is_whole: bool = True
    ) -> None:
        """Give the actual tensors the expected values in the regions that do not matter."""
        if self.dont_care is None:
            return
        regions, by_name = self.dont_care, {pair.name: pair for pair in pairs}
        if callable(regions):
            with problem_at_fault("dont_care"):
                regions = arguments.inputs.bound_to(regions)()
        if not isinstance(regions, Mapping):
            regions = {(*arguments.inputs.outputs, OUTPUT)[0]: regions}
        for name, region in regions.items():
            if name in by_name:
                _mask_region(by_name[name], region)
            elif is_whole:
                raise SetupError(
                    f"dont_care is for {name!r:.60}, and the outputs are: {', '.join(by_name)}. "
                    "Make it a dict by those names."
                )


@dataclass
class Remarks:
    """Ordered sets of lines."""

    notes: dict[str, None] = field(default_factory=dict)
    # What makes a pass or a time worth less, and so is shown prominently.
    warnings: dict[str, None] = field(default_factory=dict)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def warn(self, text: str) -> None:
        self.warnings[text] = None

    def not_checked(self, check: str, why: str) -> None:
        self.warn(f"NOT CHECKED: {check}, as {why}")


def _mask_region(pair: Pair, region: Any) -> None:
    expected = pair.expected
    if expected.dtype != pair.actual.dtype:
        actual, expected = pair.actual, expected.to(pair.actual.dtype)
    elif expected.itemsize == 1:  # torch cannot index fp8.
        actual, expected = as_integers(pair.actual), as_integers(expected)
    else:
        actual = pair.actual
    try:
        region = region.to(actual.device) if isinstance(region, torch.Tensor) else region
        actual[region] = expected[region]
    except (IndexError, TypeError, RuntimeError) as error:
        raise SetupError(
            f"dont_care does not index {pair.name}, of shape {list(actual.shape)}: {error}. "
            "Give a mask, or an index such as numpy.s_[:, 10:]."
        ) from None


class ReferenceResults:
    def __init__(self, reference: ReferenceRunner, terms: CheckOptions) -> None:
        self._reference = reference
        self._terms = terms
        self._answers = weakref.WeakKeyDictionary[InputSet, ReferenceResult]()
        self._is_read: dict[str, bool] = {}

    def of(self, draw: InputSet) -> ReferenceResult:
        if draw not in self._answers:
            self._answers[draw] = self._reference.answer(draw.arguments)
        return self._answers[draw]

    def expected(self, draw: InputSet, also: tuple[str, ...] = ()) -> Result:
        """What is compared: the returned value, and the arguments that are results."""
        answer, outputs = self.of(draw), draw.arguments.inputs.outputs
        if outputs and outputs == answer.untouched_outputs:
            raise SetupError(
                f"the reference wrote to no output ({', '.join(outputs)}), so there is "
                f"nothing to compare with. It must write in place, as in "
                f"{outputs[0]}.copy_(...); what it returns is ignored."
            )
        if answer.returned is None and not outputs:
            return answer.written
        names = (*outputs, *self._terms.in_place_names(draw.arguments), *also)
        written = {name: answer.written[name] for name in names if name in answer.written}
        return written if outputs else {OUTPUT: answer.returned, **written}

    def exact(self, draw: InputSet, pair: Pair) -> torch.Tensor | None:
        """The reference's float64 result. Not kept, as it is large and seldom needed."""
        if (answer := self._reference.answer_in_float64(draw.arguments)) is None:
            return None
        exact = leaves(answer.whole).get(pair.name)
        if exact is None or exact.expected.shape != pair.expected.shape:
            return None
        is_wider = exact.expected.itemsize > pair.expected.itemsize or (
            pair.precision != pair.expected.dtype
        )
        if not is_wider:
            return None
        values = exact.expected.to(pair.expected.device)
        self._terms.mask_dont_care(draw.arguments, [pair._replace(actual=values)], is_whole=False)
        return values

    def reads(self, name: str) -> bool:
        """Whether the reference's result depends on what an argument holds."""
        if name not in self._is_read:
            self._is_read[name] = self._changes_with(name, self._reference.first)
        return self._is_read[name]

    def is_repeatable(self, draw: InputSet) -> bool:
        """False for a reference that keeps a state or draws random numbers."""
        return self._is_like_the_answer(draw, self._reference.answer(draw.arguments))

    def _changes_with(self, name: str, draw: InputSet) -> bool:
        if not is_plain(draw.arguments.tensors.get(name)):
            return True
        try:
            # Ordinary values first: on NaN a reference can assert, or never converge.
            for change in (_shift, _spoil):
                changed = draw.arguments.copy()
                change(changed.tensors[name].detach())
                answer = self._reference.answer(changed)
                if not self._is_like_the_answer(draw, answer):
                    # A reference that differs from itself tells only by the NaN that it passes on.
                    pairs = pair_up(answer.whole, self.expected(draw), convert=False).pairs
                    if any(map(count_non_finite, pairs)) or self.is_repeatable(draw):
                        return True
        except (SetupError, KeyError):
            return True
        return False

    def _is_like_the_answer(self, draw: InputSet, other: ReferenceResult) -> bool:
        expected = self.expected(draw, tuple(self.of(draw).written))
        if not expected.keys() <= other.whole.keys():
            return False
        pairing = pair_up(other.whole, expected, convert=False)
        self._terms.mask_dont_care(draw.arguments, pairing.pairs, is_whole=False)
        return pairing.has_same_form and all(map(tolerances.is_close, pairing.pairs))


def _shift(tensor: torch.Tensor) -> None:
    """To other values that are still valid indices, or still probabilities."""
    if is_inexact(tensor) and tensor.itemsize > 1 and 0 not in tensor.stride():
        tensor.nan_to_num_().mul_(0.5).add_(0.25)
    else:
        writable(tensor).fill_(0 if writable(tensor).any() else 1)


def _spoil(tensor: torch.Tensor) -> None:
    if is_inexact(tensor):
        poison.fill(tensor, poison.NAN)
