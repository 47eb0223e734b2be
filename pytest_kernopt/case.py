"""A candidate on one shape: calling it, checking it and timing it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NoReturn

from pytest_kernopt.base.errors import NeedsGpu, NoLaunch, WrongResult
from pytest_kernopt.base.records import CaseRecord
from pytest_kernopt.base.settings import Sampling, Tolerance
from pytest_kernopt.device.gpu import synchronize
from pytest_kernopt.problems.subject import Subject
from pytest_kernopt.referee import Referee
from pytest_kernopt.result import Result
from pytest_kernopt.runtime import Runtime
from pytest_kernopt.timing.measure import measure

__tracebackhide__ = True

_INTERPRETED = "Triton's interpreter shows correctness only"
_REFERENCE_INTERPRETED = "the reference runs in Triton's interpreter"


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

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the candidate on these very arguments, and wait for the device."""
        candidate = self._enter_candidate()
        with self._watch_interpreter(lambda: self._note(interpreted=True)):
            output = candidate(*args, **kwargs)
        synchronize(self._runtime.device)
        if self._conditions.will_be_profiled:
            self._note(autotune_choices=self._runtime.triton.autotune_choices())
        self._note(called=True)
        return output

    def check(self, *, atol: float | None = None, rtol: float | None = None) -> None:
        """Fail the test unless the candidate agrees with the reference, each on its own inputs."""
        asked = Tolerance(atol, rtol).over(self._conditions.tolerance)
        faults = self._runtime.interpreter.each_configuration(lambda: self._faults(asked))
        notes = (*self._subject.notes, *self._referee.notes)
        self._note(checked=self._subject.reference is not None and not faults, notes=notes)
        self._failure = None
        if faults:
            lines = [*faults, *(f"note: {note}" for note in notes)]
            self._failure = WrongResult(f"{self._title} is wrong: " + "\n".join(lines))
            raise self._failure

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
            call = self._referee.fresh_inputs().bound_to(self._enter_candidate())
            self._note(timing=measure(self._runtime.timer, call, self._conditions.sampling))
            self._time_reference()
        return Result(self._record, self._conditions.skip)

    @functools.cached_property
    def _subject(self) -> Subject:
        # Loaded on first use, so that a candidate that does not import fails its test's call.
        subject = self._load()
        self._note(source_hash=subject.source_hash, has_reference=subject.reference is not None)
        self._note(build=subject.build)
        if subject.defines_triton_kernels and self._runtime.device.interpreter:
            self._skip_benchmark_shape()  # Before its inputs are made.
        return subject

    @functools.cached_property
    def _referee(self) -> Referee:
        return Referee(self._subject, self._runtime, self._conditions.on_benchmark_shape)

    def _faults(self, asked: Tolerance) -> list[str]:
        inputs = self._referee.fresh_inputs()
        self._referee.seed_call()
        # The candidate goes first, or its torch.empty could inherit the reference's answer.
        output = inputs.bound_to(self)()
        if self._subject.reference is None:
            return []
        with self._watch_interpreter(lambda: self._note(why_no_speedup=_REFERENCE_INTERPRETED)):
            return self._referee.faults(inputs, output, asked)

    def _enter_candidate(self) -> Callable[..., Any]:
        self._runtime.loader.enter(self._subject.candidate_places)
        self._runtime.triton.install()
        return self._subject.candidate

    def _watch_interpreter(self, note: Callable[[], None]) -> AbstractContextManager[None]:
        def on_launch() -> None:
            self._skip_benchmark_shape()
            note()

        return self._runtime.interpreter.watch(on_launch)

    def _skip_benchmark_shape(self) -> None:
        if self._conditions.on_benchmark_shape:
            self._note(interpreted=True, why_not_timed=_INTERPRETED)
            raise NeedsGpu("a benchmark shape: Triton's interpreter runs only test shapes")

    def _time_reference(self) -> None:
        if self._subject.reference is None or self._record.why_no_speedup:
            return
        # No verdict rests on the reference's time, so a slow or noisy one gets less of the session.
        sampling = self._conditions.sampling
        sampling = dataclasses.replace(sampling, min_samples=1, max_time_s=sampling.max_time_s / 4)
        call = self._referee.fresh_inputs().bound_to(self._subject.reference)
        try:
            with self._referee.running("timing the reference"):
                self._note(reference_timing=measure(self._runtime.timer, call, sampling))
        except NoLaunch:
            self._note(why_no_speedup="the reference launches nothing on the GPU")

    def _note(self, **facts: Any) -> None:
        self._record = dataclasses.replace(self._record, **facts)


def record_of(case: Case) -> CaseRecord:
    """For the plugin; a function, to stay out of the fixture's public names."""
    return case._record
