"""The calls that the `values` check makes unasked, which the controller can take back.

If a test ends in one, the controller starts it again in a new worker, and says which it was.
"""

import contextlib
from collections.abc import Iterator

from pytest_kernopt.backends.torch import memory
from pytest_kernopt.core import errors
from pytest_kernopt.core.settings import Trial
from pytest_kernopt.harness.checker import Checker

TO_SEE_IT = "--kernopt-checks-on=values makes that a failure, with the details"
_HANGS_AFTER_S, _HANGS_AFTER_CALLS = 15.0, 100


class Trials:
    """One case's trials. Making this remarks on any that an earlier attempt ended in."""

    def __init__(self, checker: Checker) -> None:
        self._checker, plan = checker, checker.options.variations
        own = (trial for trial in plan.lost if trial.case == checker.options.case)
        own = (trial for trial in own if trial.is_backward == checker.is_backward)
        self._lost = {trial.variation: plan.lost[trial] for trial in own}
        self._has_stopped = not plan.may_begin_trials or None in self._lost
        for variation, fault in self._lost.items():
            if variation is None:
                checker.remarks.note("it keeps a trace of other values, so none were tried")
            elif fault == "setup":
                checker.remarks.note(f"the reference crashes or hangs with {variation}")
            else:
                how = "hangs" if fault == "hung" else "crashes or leaves its tensors"
                checker.remarks.warn(f"FRAGILE: it {how} with {variation}. {TO_SEE_IT}")
        if not plan.may_begin_trials:
            checker.remarks.note(
                "other values cost the test several workers, so no more were tried"
            )

    def may_try(self, variation: str) -> bool:
        """Return False for a variation that was lost, and for all that come after it."""
        self._has_stopped |= variation in self._lost
        return not self._has_stopped

    @contextlib.contextmanager
    def trying(self, variation: str | None) -> Iterator[None]:
        """Announce a trial, and its end unless an error leaves the worker in doubt."""
        checker = self._checker
        tell = checker.runtime.on_trial or (lambda trial: None)
        calls_s = checker.quickest_s + checker.reference.quickest_s
        limit_s = _HANGS_AFTER_S + _HANGS_AFTER_CALLS * calls_s
        tell(Trial(checker.options.case, variation, limit_s, checker.is_backward))
        try:
            with memory.shortage_as_too_large("other values"):
                yield
        except (errors.TooLarge, errors.NeedsGpu):
            tell(None)
            raise
        tell(None)
