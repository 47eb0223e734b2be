"""The problem's side of a case: its inputs, and what the reference makes of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pytest_kernopt.backends.device import synchronize
from pytest_kernopt.backends.seeding import seed_torch
from pytest_kernopt.backends.torch import flags, memory
from pytest_kernopt.backends.triton.kernels import without_launch_handle
from pytest_kernopt.core.blame import problem_at_fault
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.harness.arguments import Arguments, parameter_names
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.harness.spec import Subject
from pytest_kernopt.harness.tensors.bits import is_inexact, is_plain, varies
from pytest_kernopt.harness.tensors.cloning import clone
from pytest_kernopt.harness.tensors.float64 import Float64

__tracebackhide__ = True

OUTPUT = "output"


@dataclass(frozen=True, eq=False)
class Draw:
    """One set of inputs. Only copies of them are ever handed out."""

    arguments: Arguments
    number: int
    # Not the generator's own, so a candidate owes them only a result that is not stale.
    is_made_up: bool = False


@dataclass(frozen=True)
class Answer:
    returned: Any
    # The arguments that the reference wrote to, and the declared outputs, as it left them.
    written: dict[str, Any]
    untouched_outputs: tuple[str, ...] = ()

    @property
    def whole(self) -> dict[str, Any]:
        return {**self.written, OUTPUT: self.returned}


class Referee:
    def __init__(self, subject: Subject, runtime: Runtime, on_benchmark_shape: bool) -> None:
        self.subject = subject
        self.runtime = runtime
        self.pins_flags = True
        self._guard = memory.SizeLimit(runtime.device, on_benchmark_shape or subject.is_for_gpu)
        self.parameters = parameter_names(
            subject.candidate_model, subject.candidate, subject.reference
        )
        self._flags_as_found, self._pinned_flags = flags.read(), flags.pinned()

    @property
    def flags(self) -> flags.Flags:
        base = self._pinned_flags if self.pins_flags else self._flags_as_found
        return {**base, **self.subject.problem_flags}

    @contextlib.contextmanager
    def running(self, doing: str) -> Iterator[None]:
        """Around the problem's code, whose errors and hangs are not the candidate's."""
        synchronize(self.runtime.device)  # An earlier launch's fault is not the problem's.
        with (
            self.runtime.loader.entered(self.subject.problem_places),
            self.runtime.stage("problem"),
            self.runtime.bounds.switched(False),
            flags.set_to(self.flags),
            problem_at_fault(doing),
            memory.shortage_as_too_large(doing),
        ):
            yield
            synchronize(self.runtime.device)

    @functools.cached_property
    def first(self) -> Draw:
        return Draw(self._make(0), 0)

    def draw(self, number: int, is_read: Callable[[str], bool]) -> Draw | None:
        """Another seed's inputs. If the generator has no others, the first ones, scaled."""
        first, arguments = self.first.arguments, self._make(number)
        is_alike = arguments.layout() == first.layout() and arguments.mutable.keys() == (
            first.mutable.keys()
        )
        if not is_alike:
            return Draw(arguments, number)
        # An output buffer from torch.empty differs by chance, which matters if nothing else does.
        changed = arguments.changed_from(first)
        kept = (each for name, each in first.tensors.items() if name not in changed)
        may_ignore_seed = any(is_plain(each) and varies(each) for each in kept)
        if changed and (not may_ignore_seed or any(map(is_read, changed))):
            return Draw(arguments, number)
        arguments = first.copy()
        scalable = [t for t in arguments.tensors.values() if is_plain(t) and t.itemsize > 1]
        if not (scalable := [each for each in scalable if is_inexact(each) and each.any()]):
            return None
        for storage, dtype in {each.untyped_storage(): each.dtype for each in scalable}.items():
            torch.empty(0, dtype=dtype, device=storage.device).set_(storage).mul_(0.5**number)
        return Draw(arguments, number, is_made_up=True)

    def seed_call(self) -> None:
        if self.subject.call_seed is not None:
            seed_torch(self.subject.call_seed)

    def answer(self, arguments: Arguments) -> Answer:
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
        return Answer(None if outputs else returned, written, untouched)

    def answer_in_float64(self, arguments: Arguments) -> Answer | None:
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
        return Answer(returned, {**theirs.by_name, **theirs.mutable})

    def complaint(self, arguments: Arguments, output: Any) -> str | None:
        """What the problem's own check has against an output."""
        assert self.subject.verify is not None
        with self.running("check_implementation"):
            self.seed_call()
            return self.subject.verify(arguments.copy().inputs, output)

    def _call(self, arguments: Arguments) -> Any:
        assert self.subject.reference is not None
        self.seed_call()
        return without_launch_handle(arguments.inputs.bound_to(self.subject.reference)())

    def _make(self, number: int) -> Arguments:
        with self.running("making the inputs"):
            with self._guard:
                inputs = self.subject.make_inputs(number)
            self._guard.admit_copies(Arguments(inputs, ()).tensors.values())
            if self.subject.may_share_inputs:
                inputs = clone(inputs)
        return Arguments(inputs, self.parameters)


def _versions(arguments: Arguments) -> dict[str, int]:
    tensors = arguments.tensors.items()
    return {name: each._version for name, each in tensors if not each.is_inference()}
