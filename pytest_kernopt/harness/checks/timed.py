"""The `timed` check: wrong or remembered results in the calls that are timed."""

import functools
import time
from typing import Any

from pytest_kernopt.backends.torch import memory
from pytest_kernopt.core.errors import SetupError, TooLarge
from pytest_kernopt.core.records import Timing
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.benchmark import TimedCalls
from pytest_kernopt.harness.check import Check, is_refusal
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.timing.measure import Sample
from pytest_kernopt.harness.timing.timers import WallTimer

# New values are suspect if they take this much longer, in so many tries, and never less.
_SLOWER_TIMES, _TRIES = 1.5, 5
_SLACK_US = {"cupti": 1.0, "events": 2.0, "wall": 20.0}


class Timed(Check):
    name = "timed"
    order = 80
    remedy = "compute the result in every call; an address, a shape or an id says nothing of values"
    runs_on_derived_shapes = False

    def make_calls(self, checker: Checker) -> None:
        checker.make_other_inputs(self)
        checker.drop_refused_inputs(self)

    def before_timing(self, checker: Checker, calls: TimedCalls) -> None:
        calls.rotate_with(checker.others)
        calls.verify = functools.partial(self._verify, checker)
        calls.seed = checker.reference.seed_call

    def after_timing(self, checker: Checker, calls: TimedCalls, timing: Timing) -> None:
        if checker.others:
            self._try_unseen_values(checker, calls, timing)

    def _verify(
        self, checker: Checker, inputs: InputSet, returned: Any, arguments: Arguments
    ) -> None:
        if not checker.compares_values or inputs not in (checker.first, *checker.others):
            return
        try:
            with memory.shortage_as_too_large("the comparison"):
                violation = checker.verify_extra(self, inputs, returned, arguments)
        except TooLarge:
            checker.stop_comparing(self, "there is no memory for the comparison")
            return
        if violation is not None:
            is_stale = checker.is_stale(inputs, returned, arguments)
            fault = "returns the result of earlier inputs" if is_stale else "is wrong"
            remedy = f"{self.remedy}; or look for a race"
            raise self.explained(violation, f"a timed call {fault}", remedy)

    def _try_unseen_values(self, checker: Checker, calls: TimedCalls, timing: Timing) -> None:
        """Time new values. A cache keyed on the values is right, so only its work shows it."""
        timer = checker.runtime.timer

        def exceeds(sample: Sample, usual_us: float) -> bool:
            return sample.duration_us > _SLOWER_TIMES * usual_us + _SLACK_US[timer.name]

        def sample_twice(inputs: InputSet) -> list[Sample]:
            calls.queue = [checker.first, inputs, inputs]
            samples = timer.sample(calls.workload, len(calls.queue), timing.host_us)
            calls.finish()
            return samples[1:]

        if timer.name == "wall":  # On a busy machine, waiting for a core would look like work.
            timer = WallTimer(time.thread_time_ns)
        suspect: list[float] = []
        for number in range(2 * _TRIES):
            try:
                inputs = checker.new_inputs(len(checker.others) + 2 + number)
            except SetupError:  # The check has said what it lacks.
                return
            if inputs is None or not calls.fits(inputs):
                return
            try:
                unseen, seen = sample_twice(inputs)
            except Exception as error:
                if inputs.is_made_up and is_refusal(error):
                    return
                raise
            if (unseen.launches or 0) > (seen.launches or 0):
                suspect.append(unseen.duration_us)
            elif not exceeds(unseen, timing.median_us):
                return  # Noise only adds time, so one quick call clears it.
            # It is timed once more, since noise can keep step with a place in the series.
            elif all(exceeds(unseen, again.duration_us) for again in (seen, *sample_twice(inputs))):
                suspect.append(unseen.duration_us)
            if len(suspect) == _TRIES:
                self.fail(
                    f"it does more work on new values (up to {max(suspect):.4g} us) than on ones "
                    f"that it has seen before ({timing.median_us:.4g} us), so it remembers results"
                )
