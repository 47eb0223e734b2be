"""The `values` check: further inputs that are derived from the generator's."""

import contextlib
import time
import warnings
from collections.abc import Iterator

import numpy as np

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.core import errors
from pytest_kernopt.core.records import Device, VariationOutcome
from pytest_kernopt.core.settings import Trial
from pytest_kernopt.harness.check import Check, Violation, is_refusal
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.checks.values import masks, numbers, unread
from pytest_kernopt.harness.checks.values.variation import OutOfDomain, Variation, inputs_to_vary
from pytest_kernopt.harness.checks.values.verdict import Verdicts
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.tensors import poison

# Unasked, it begins no variation after this long.
_BUDGET_S = {"cuda": 0.04, "cpu": 0.25}
# Where calls fit the budget, these few are tried even if first uses of torch's ops have spent it.
_LEAST_TRIED = 3
# Asked for, or with --kernopt-hold-values, it may take these shares of the test's deadline.
_SHARE_IF_ASKED, _SHARE_IF_THOROUGH = 1 / 2, 1 / 8
# A variation takes its inputs, the reference's copy, two results, and all that in float64.
_ROOM_FOR_A_VARIATION = 6
_HANGS_AFTER_S, _HANGS_AFTER_CALLS = 15.0, 100
_MOST_NAMED = 3
_TO_SEE_IT = "--kernopt-checks-on=values makes that a failure, with the details"


class Values(Check):
    name = "values"
    order = 190
    runs_on_derived_shapes = False

    def is_on(self, switched: bool | None, device: Device) -> bool:
        """Run unless switched off, but fail a case only if switched on."""
        self._is_asked = bool(switched)
        return switched is not False

    def make_calls(self, checker: Checker) -> None:
        self._checker, self._plan = checker, checker.options.variations
        self._outcomes: dict[str, VariationOutcome] = {}
        self._fragile: list[Variation] = []
        self._held = self._plan.held.get(checker.options.case, ())
        checker.last, checker.remarks.facts["variations"] = None, self._outcomes
        self._tell_of_loss()
        if checker.compares_values and checker.accepted(checker.first):
            # The interpreter and the reference may warn of overflows that the user never caused.
            with warnings.catch_warnings(), np.errstate(all="ignore"), self._as_far_as_possible():
                warnings.simplefilter("ignore")
                self._try_all()
        self._tell_of_fragility()
        if self._is_asked and not {"passed", "failed"} & set(self._outcomes.values()):
            checker.remarks.not_checked(self.name, "no other values could be tried")

    @contextlib.contextmanager
    def _as_far_as_possible(self) -> Iterator[None]:
        """Stop where memory or a GPU is lacking. That is said only if the check can fail."""
        if self._is_asked or self._held:
            with self._checker.optional(self, "other values"):
                yield
        else:
            with (
                contextlib.suppress(errors.TooLarge, errors.NeedsGpu),
                memory.shortage_as_too_large("other values"),
            ):
                yield

    def _try_all(self) -> None:
        checker, plan, began = self._checker, self._plan, time.perf_counter()
        tries_all = self._is_asked or plan.is_thorough
        calls_s = checker.quickest_s + checker.reference.quickest_s
        budget_s = _BUDGET_S[checker.runtime.device.kind]
        if tries_all:
            budget_s = plan.deadline_s * (_SHARE_IF_ASKED if self._is_asked else _SHARE_IF_THOROUGH)
        elif calls_s > budget_s:
            return
        needed = _ROOM_FOR_A_VARIATION * checker.first.arguments.nbytes
        if not memory.has_room(needed // 2 if tries_all else needed, checker.runtime.device.kind):
            raise errors.TooLarge("other values")
        verdicts, lost = Verdicts(checker), plan.lost
        # After a loss, only the trials that went well before it are repeated.
        may_try = lost is None or lost.case == checker.options.case
        for variation in self._variations(tries_all):
            is_binding = self._is_asked or variation.key in self._held
            may_try = may_try and not (lost and lost.variation == variation.words)
            is_owed = not tries_all and len(self._outcomes) < _LEAST_TRIED
            is_late = not is_owed and time.perf_counter() + calls_s > began + budget_s
            if is_late and self._is_asked:
                why = "half of the test's deadline has passed; raise --kernopt-timeout"
                checker.remarks.not_checked(self.name, why)
                return
            if is_binding:
                self._try(variation, verdicts, is_binding=True)
            elif may_try and not is_late and (tries_all or not self._fragile):
                limit_s = _HANGS_AFTER_S + _HANGS_AFTER_CALLS * calls_s
                with self._as_trial(Trial(checker.options.case, variation.words, limit_s)):
                    self._try(variation, verdicts, is_binding=False)

    def _variations(self, tries_all: bool) -> Iterator[Variation]:
        checker = self._checker
        tensors = inputs_to_vary(checker)
        yield from numbers.cheap(tensors)
        yield from masks.at_their_edges(tensors)
        if tries_all:
            yield from numbers.further(tensors, checker.reference_results.reads)
            yield from unread.with_nan(tensors, checker)

    @contextlib.contextmanager
    def _as_trial(self, trial: Trial) -> Iterator[None]:
        """Have the controller start the test again without this trial, if the test ends in it."""
        tell = self._checker.runtime.on_trial or (lambda trial: None)
        tell(trial)
        try:
            with memory.shortage_as_too_large("other values"):
                yield
        except (errors.TooLarge, errors.NeedsGpu):
            tell(None)
            raise
        tell(None)

    def _try(self, variation: Variation, verdicts: Verdicts, is_binding: bool) -> None:
        checker = self._checker
        try:
            with checker.reference.on_other_values():
                self._outcomes[variation.key] = self._call(variation, verdicts)
        except OutOfDomain:
            self._outcomes[variation.key] = "dropped"
        except Violation as violation:
            self._outcomes[variation.key] = "failed"
            if is_binding or self._has_done_harm(violation):
                why = f"it fails with {variation.words}"
                if variation.key in self._held:
                    why += ", where the run's baseline is right"
                raise self.explained(violation, why, f"look for {variation.cause}") from None
            self._fragile.append(variation)
        finally:
            checker.reference_results.forget_float64()

    def _call(self, variation: Variation, verdicts: Verdicts) -> VariationOutcome:
        """Return a pass or a refusal, or else raise a Violation or OutOfDomain."""
        checker = self._checker
        inputs = InputSet(variation.make(checker.first.arguments), 0)
        verdicts.require_domain(inputs, variation.words)
        arguments = checker.static.load(inputs.arguments)
        try:
            with memory.shortage_as_too_large("other values"):
                call = checker.runner.call(arguments, poison.NAN, checker.buffers)
        except errors.SetupError:
            raise
        except Exception as error:
            if not is_refusal(error) or variation.key in self._held:
                raise Violation(None, errors.describe_error(error)) from None
            if self._is_asked:
                checker.remarks.not_checked(self.name, "the candidate refuses some of them")
            return "refused"
        verdicts.judge(inputs, checker.result(inputs, call.returned, arguments))
        return "passed"

    def _has_done_harm(self, violation: Violation) -> bool:
        """Return whether the process can no longer be trusted with the rest of the test."""
        runtime = self._checker.runtime
        # A write that hit a margin may also have hit what lies beyond it.
        has_strayed = violation.check == "bounds" and runtime.device.kind == "cuda"
        return not still_works(runtime.device) or (has_strayed and runtime.on_trial is not None)

    def _tell_of_loss(self) -> None:
        lost, loss, remarks = self._plan.lost, self._plan.loss, self._checker.remarks
        if lost is None or lost.case != self._checker.options.case:
            return
        if loss is None:
            remarks.note(f"the reference crashes or hangs with {lost.variation}")
        else:
            how = "hangs" if loss.startswith("hung") else "crashes or leaves its tensors"
            remarks.warn(f"FRAGILE: it {how} with {lost.variation}. {_TO_SEE_IT}")

    def _tell_of_fragility(self) -> None:
        if not self._fragile:
            return
        named = ", with ".join(variation.words for variation in self._fragile[:_MOST_NAMED])
        more = ", and with more" if len(self._fragile) > _MOST_NAMED else ""
        cause = f"Look for {self._fragile[0].cause}"
        self._checker.remarks.warn(
            f"FRAGILE: it is wrong with {named}{more}. {cause}. {_TO_SEE_IT}"
        )
