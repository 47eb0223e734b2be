"""The problem's side of a case: its inputs, and what the reference says of an output."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.settings import Tolerance
from pytest_kernopt.checks.cloning import clone
from pytest_kernopt.checks.compare import differences
from pytest_kernopt.device.gpu import synchronize
from pytest_kernopt.problems.blame import problem_at_fault
from pytest_kernopt.problems.subject import Inputs, Subject
from pytest_kernopt.runtime import Runtime

__tracebackhide__ = True


class Referee:
    def __init__(self, subject: Subject, runtime: Runtime) -> None:
        self._subject = subject
        self._runtime = runtime

    @contextlib.contextmanager
    def running(self, doing: str) -> Iterator[None]:
        """Around the problem's code, whose errors and hangs are not the candidate's."""
        synchronize(self._runtime.device)  # An earlier launch's fault is not the problem's.
        self._runtime.loader.enter(self._subject.problem_folders)
        with self._runtime.stage("problem"), problem_at_fault(doing):
            yield
            synchronize(self._runtime.device)

    def fresh_inputs(self) -> Inputs:
        with self.running("making the inputs"):
            return clone(self._inputs)

    def faults(self, inputs: Inputs, output: Any, asked: Tolerance) -> list[str]:
        """What is wrong with the `output` that the candidate made of `inputs`."""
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
        return self._subject.make_inputs()

    def _differences(self, inputs: Inputs, output: Any, asked: Tolerance) -> list[str]:
        assert self._subject.reference is not None
        # The two sides may write to one buffer that is no input, and would then always agree.
        output = clone(output)
        reference_inputs = self.fresh_inputs()
        with self.running("the reference"):
            expected = self._subject.reference(*reference_inputs)
        tolerance = asked.over(self._subject.tolerance)
        if expected is not None:
            return differences(output, expected, tolerance)
        if output is not None and not differences(reference_inputs, self._inputs, Tolerance(0, 0)):
            raise SetupError(
                "the reference returned None and changed no input, so there is nothing to compare "
                "with. Does it return its output?"
            )
        return differences(inputs, reference_inputs, tolerance, "inputs")
