"""A candidate on one shape: calling it, checking it and timing it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from pytest_kernopt.base.errors import NoLaunch, SetupError, WrongResult
from pytest_kernopt.base.records import CaseRecord, Timing
from pytest_kernopt.base.settings import Sampling, Tolerance
from pytest_kernopt.checks.cloning import clone_inputs
from pytest_kernopt.checks.compare import differences
from pytest_kernopt.device.gpu import synchronize
from pytest_kernopt.problems.blame import problem_at_fault
from pytest_kernopt.problems.subject import Inputs, Subject
from pytest_kernopt.result import Result
from pytest_kernopt.runtime import Runtime
from pytest_kernopt.timing.measure import measure

__tracebackhide__ = True

_INTERPRETED = "Triton's interpreter shows correctness only"


@dataclass(frozen=True)
class Conditions:
    """How the cases of one test are to be run."""

    runtime: Runtime
    tolerance: Tolerance
    sampling: Sampling
    why_not_timed: str | None
    skip: Callable[[str], NoReturn]
    # Benchmark shapes would take the interpreter hours.
    on_benchmark_shape: bool
    will_be_profiled: bool


class Case:
    """The `kernel` fixture, and what `kernopt.case` returns."""

    def __init__(
        self, title: str, record: CaseRecord, load: Callable[[], Subject], conditions: Conditions
    ) -> None:
        self._title = title
        self._record = record
        self._load = load
        self._conditions = conditions
        self._runtime = conditions.runtime
        self._failure: WrongResult | None = None

    def __repr__(self) -> str:
        return f"<Case {self._title}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the candidate on these very arguments, and wait for the device."""
        candidate, triton = self._subject.candidate, self._runtime.triton
        triton.install()
        launches_before = triton.interpreted_launches
        try:
            output = candidate(*args, **kwargs)
        finally:
            if triton.interpreted_launches > launches_before:
                self._note(interpreted=True)
        synchronize(self._runtime.device)
        if self._conditions.will_be_profiled:
            self._note(autotune_choices=triton.autotune_choices())
        self._note(called=True)
        return output

    def check(self, *, atol: float | None = None, rtol: float | None = None) -> None:
        """Fail the test unless the candidate agrees with the reference, each on its own inputs."""
        inputs = clone_inputs(self._inputs)
        # The candidate goes first, or its torch.empty could inherit the reference's answer.
        output = self(*inputs)
        if self._subject.reference is None:
            return
        asked = Tolerance(atol, rtol).over(self._conditions.tolerance)
        if faults := self._faults(inputs, output, asked):
            self._failure = WrongResult(f"{self._title} is wrong: " + "\n".join(faults))
            self._note(checked=False)
            raise self._failure
        self._failure = None
        self._note(checked=True)

    def benchmark(self) -> Result:
        """Time the candidate and the reference, after checking the case if nothing has yet."""
        if self._failure is not None:
            raise self._failure
        if not self._record.checked:
            self.check()
        why_not_timed = _INTERPRETED if self._record.interpreted else self._conditions.why_not_timed
        if why_not_timed:
            self._note(why_not_timed=why_not_timed)
        else:
            timing = self._time(self._subject.candidate, self._conditions.sampling)
            self._note(timing=timing, reference_timing=self._time_reference())
        return Result(self._record, self._conditions.skip)

    @functools.cached_property
    def _subject(self) -> Subject:
        # Loaded on first use, so that a candidate that does not import fails its test's call.
        subject = self._load()
        self._note(source_hash=subject.source_hash, has_reference=subject.reference is not None)
        interpreted = subject.defines_triton_kernels and self._runtime.device.interpreter
        if interpreted and self._conditions.on_benchmark_shape:
            self._note(interpreted=True, why_not_timed=_INTERPRETED)
            self._conditions.skip("a benchmark shape: Triton's interpreter runs only test shapes")
        return subject

    @functools.cached_property
    def _inputs(self) -> Inputs:
        make_inputs = self._subject.make_inputs
        with problem_at_fault("making the inputs"):
            inputs = make_inputs()
            synchronize(self._runtime.device)
        return inputs

    def _faults(self, inputs: Inputs, output: Any, asked: Tolerance) -> list[str]:
        verify = self._subject.verify
        if verify is None or asked.given:
            return self._differences(inputs, output, asked)
        fresh_inputs = clone_inputs(self._inputs)
        try:
            complaint = verify(fresh_inputs, output)
        except SetupError:
            raise
        except Exception as error:
            # Such checks often trip over a malformed output; only a sound one clears the candidate.
            if faults := self._differences(inputs, output, asked):
                return [f"check_implementation raised {error!r}", *faults]
            with problem_at_fault("check_implementation"):
                raise
        if complaint is None:
            return []
        return [f"check_implementation: {complaint}", *self._differences(inputs, output, asked)]

    def _differences(self, inputs: Inputs, output: Any, asked: Tolerance) -> list[str]:
        assert self._subject.reference is not None
        reference_inputs = clone_inputs(self._inputs)
        with problem_at_fault("the reference"):
            expected = self._subject.reference(*reference_inputs)
            synchronize(self._runtime.device)
        tolerance = asked.over(self._subject.tolerance)
        if expected is None:  # It works in place, and None against None could never fail.
            return differences(inputs, reference_inputs, tolerance, "inputs")
        return differences(output, expected, tolerance)

    def _time(self, function: Callable[..., Any], sampling: Sampling) -> Timing:
        call = functools.partial(function, *clone_inputs(self._inputs))
        return measure(self._runtime.timer, call, sampling)

    def _time_reference(self) -> Timing | None:
        if self._subject.reference is None:
            return None
        # A slow reference must not use up the candidate's deadline.
        sampling = dataclasses.replace(self._conditions.sampling, min_samples=1)
        try:
            with problem_at_fault("timing the reference"):
                return self._time(self._subject.reference, sampling)
        except NoLaunch:
            self._note(notes=("no speedup, as the reference launches nothing on the GPU",))
            return None

    def _note(self, **facts: Any) -> None:
        self._record = dataclasses.replace(self._record, **facts)


def record_of(case: Case) -> CaseRecord:
    """For the plugin; a function, to stay out of the fixture's public names."""
    return case._record
