"""The problem's side of a case: its inputs, and what the reference says of an output."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.settings import Tolerance
from pytest_kernopt.checks import in_place
from pytest_kernopt.checks.cloning import clone, tensors_in
from pytest_kernopt.checks.compare import differences
from pytest_kernopt.device import memory
from pytest_kernopt.device.gpu import synchronize
from pytest_kernopt.problems.blame import problem_at_fault
from pytest_kernopt.problems.subject import Inputs, Subject
from pytest_kernopt.runtime import Runtime

__tracebackhide__ = True


class Referee:
    def __init__(self, subject: Subject, runtime: Runtime, on_benchmark_shape: bool) -> None:
        self.notes: dict[str, None] = {}
        self._subject = subject
        self._runtime = runtime
        self._guard = memory.Guard(runtime.device, on_benchmark_shape or subject.is_for_gpu)

    @contextlib.contextmanager
    def running(self, doing: str) -> Iterator[None]:
        """Around the problem's code, whose errors and hangs are not the candidate's."""
        synchronize(self._runtime.device)  # An earlier launch's fault is not the problem's.
        self._runtime.loader.enter(self._subject.problem_places)
        with (
            self._runtime.stage("problem"),
            problem_at_fault(doing),
            memory.shortage_as_too_large(doing),
        ):
            yield
            synchronize(self._runtime.device)

    def fresh_inputs(self) -> Inputs:
        with self.running("making the inputs"):
            return clone(self._inputs)

    def seed_call(self) -> None:
        if self._subject.call_seed is not None:
            torch.manual_seed(self._subject.call_seed)

    def faults(self, inputs: Inputs, output: Any, asked: Tolerance) -> list[str]:
        """What is wrong with the `output` that the candidate made of `inputs`."""
        with memory.shortage_as_too_large("the comparison"):
            if inputs.outputs:
                return self._in_place_differences(inputs, asked)
            return self._verified_differences(inputs, output, asked)

    def _verified_differences(self, inputs: Inputs, output: Any, asked: Tolerance) -> list[str]:
        verify = self._subject.verify
        if verify is None or asked.given:
            return self._differences(inputs, output, asked)
        fresh_inputs = self.fresh_inputs()
        try:
            with self.running("check_implementation"):
                complaint = verify(fresh_inputs, output)
        except SetupError as error:
            # Such checks often trip over a malformed output; only a sound one clears the candidate.
            if error.__cause__ is None or not (faults := self._differences(inputs, output, asked)):
                raise
            return [f"check_implementation raised {error.__cause__!r}", *faults]
        if complaint is None:
            return []
        return [f"check_implementation: {complaint}", *self._differences(inputs, output, asked)]

    @functools.cached_property
    def _inputs(self) -> Inputs:
        with self._guard:
            inputs = self._subject.make_inputs()
        self._guard.admit_copies(tensors_in(inputs))
        return inputs

    def _call_reference(self, inputs: Inputs) -> Any:
        assert self._subject.reference is not None
        with self.running("the reference"):
            self.seed_call()
            return inputs.bound_to(self._subject.reference)()

    def _in_place_differences(self, inputs: Inputs, asked: Tolerance) -> list[str]:
        before, theirs = self._inputs.kwargs, self.fresh_inputs()
        versions = in_place.versions(theirs.kwargs)
        self._call_reference(theirs)
        written = in_place.written(before, versions, theirs.kwargs)
        if not set(written) & set(inputs.outputs):
            raise SetupError(
                f"the reference wrote to no output ({', '.join(inputs.outputs)}), so there is "
                f"nothing to compare with. It must write in place, as in "
                f"{inputs.outputs[0]}.copy_(...); what it returns is ignored."
            )
        for name in written:
            if name not in inputs.outputs:
                self.notes[
                    f"the reference changes {name}, which is no output and was not compared"
                ] = None
        tolerance = asked.over(self._subject.tolerance)
        return [
            fault
            for name in inputs.outputs
            for fault in in_place.output_differences(
                name, before[name], inputs.kwargs[name], theirs.kwargs[name], tolerance
            )
        ]

    def _differences(self, inputs: Inputs, output: Any, asked: Tolerance) -> list[str]:
        # The two sides may write to one buffer that is no input, and would then always agree.
        output = clone(output)
        reference_inputs = self.fresh_inputs()
        expected = self._call_reference(reference_inputs)
        tolerance = asked.over(self._subject.tolerance)
        if expected is not None:
            return differences(output, expected, tolerance)
        if output is not None and not differences(reference_inputs, self._inputs, Tolerance(0, 0)):
            raise SetupError(
                "the reference returned None and changed no input, so there is nothing to compare "
                "with. Does it return its output?"
            )
        return differences(inputs.args, reference_inputs.args, tolerance, "inputs")
