"""The `values` check: further inputs that are derived from the generator's."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator

import numpy as np

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.torch.modules import keeping_statistics
from pytest_kernopt.core import errors
from pytest_kernopt.core.records import Device, VariationOutcome
from pytest_kernopt.harness.check import Check, Violation, is_refusal
from pytest_kernopt.harness.checker import NOT_REPEATABLE, Checker
from pytest_kernopt.harness.checks.values import masks, numbers, unread
from pytest_kernopt.harness.checks.values.trials import TO_SEE_IT, Trials
from pytest_kernopt.harness.checks.values.variation import OutOfDomain, Variation, inputs_to_vary
from pytest_kernopt.harness.checks.values.verdict import Verdicts
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.tensors import poison

# Unasked, it begins no variation after this long.
_BUDGET_S = {"cuda": 0.04, "cpu": 0.25}
# Where calls fit the budget, these few are tried even if first uses of torch's ops have spent it.
_LEAST_TRIED = 3
# A test's cases may spend these shares of its deadline on variations, between them.
_SHARE_IF_ASKED, _SHARE_IF_THOROUGH, _SHARE_UNASKED = 1 / 2, 1 / 8, 1 / 20
# A variation takes its inputs, the reference's copy, two results, and all that in float64.
_ROOM_FOR_A_VARIATION = 6
_MOST_NAMED = 3
_BASELINE_LACKS_THEM = (
    "the run's baseline has not tried them all. Run it again with --kernopt-hold-values"
)
_KEEPS_STATE = "look for a running maximum, or a workspace that keeps NaN from one call to the next"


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
        self._baseline = (self._plan.baseline or {}).get(checker.options.case, {})
        self._held = {key for key, outcome in self._baseline.items() if outcome == "passed"}
        self._trials = Trials(checker)
        checker.last, checker.remarks.facts["variations"] = None, self._outcomes
        if checker.compares_values and checker.accepted(checker.first):
            spec, began = (
                checker.runner.spec.forward or checker.runner.spec,
                checker.runtime.access.clock(),
            )
            # The interpreter and the reference may warn of overflows that the user never caused.
            with warnings.catch_warnings(), np.errstate(all="ignore"), self._as_far_as_possible():
                warnings.simplefilter("ignore")
                with keeping_statistics(spec.candidate, spec.reference):
                    self._try_all()
                self._repeat_first_call()
            self._plan.spent_s += checker.runtime.access.clock() - began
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
        checker, kind = self._checker, self._checker.runtime.device.kind
        tries_all, budget_s = self._is_asked or self._plan.is_thorough, self._budget_s()
        calls_s = checker.quickest_s + checker.reference.quickest_s
        if not tries_all and calls_s > budget_s:
            return
        needed = _ROOM_FOR_A_VARIATION * checker.first.arguments.nbytes
        if not memory.has_room(needed // 2 if tries_all else needed, kind):
            raise errors.TooLarge("other values")
        verdicts = Verdicts(checker, is_lenient=not tries_all)
        last_start = checker.runtime.access.clock() + budget_s - calls_s
        for variation in self._variations(tries_all):
            variation = dataclasses.replace(variation, is_backward=checker.is_backward)
            is_owed = not tries_all and len(self._outcomes) < _LEAST_TRIED
            is_late = not is_owed and checker.runtime.access.clock() > last_start
            if is_late and self._is_asked:
                why = "it has taken half of the test's deadline; raise --kernopt-timeout"
                checker.remarks.not_checked(self.name, why)
                return
            if self._is_asked or variation.key in self._held:
                self._try(variation, verdicts, is_binding=True)
            elif not tries_all and (is_late or self._fragile):
                return
            elif self._trials.may_try(variation.words) and not is_late:
                with self._trials.trying(variation.words):
                    self._try(variation, verdicts, is_binding=False)

    def _budget_s(self) -> float:
        plan = self._plan
        if self._is_asked:
            return plan.deadline_s * _SHARE_IF_ASKED - plan.spent_s
        if plan.is_thorough:
            return plan.deadline_s * _SHARE_IF_THOROUGH - plan.spent_s
        left_s = plan.deadline_s * _SHARE_UNASKED - plan.spent_s
        return min(left_s, _BUDGET_S[self._checker.runtime.device.kind])

    def _repeat_first_call(self) -> None:
        """See that the variations have left nothing behind, such as a running maximum."""
        checker = self._checker
        if not self._outcomes:
            return
        is_binding = self._is_asked or bool(self._held)
        with contextlib.nullcontext() if is_binding else self._trials.trying(None):
            try:
                checker.call(checker.static, checker.first, poison.NAN)
            except Violation as violation:
                if not checker.comparer.can_compare_again(checker.first):
                    checker.stop_comparing(self, NOT_REPEATABLE)
                elif is_binding or checker.runtime.on_trial is not None:
                    why = "after other values, it is wrong on the generator's"
                    raise self.explained(violation, why, _KEEPS_STATE) from None
                else:
                    checker.stop_comparing(self, "the candidate keeps a trace of other values")
        checker.last = None

    def _variations(self, tries_all: bool) -> Iterator[Variation]:
        checker = self._checker
        tensors = inputs_to_vary(checker)
        yield from numbers.cheap(tensors)
        yield from masks.at_their_edges(tensors)
        if tries_all:
            yield from numbers.further(tensors, checker.reference_results.reads)
        # Autograd multiplies what is not read by zero, so the reference's gradients would be NaN.
        if tries_all and not checker.is_backward:
            yield from unread.with_nan(tensors, checker)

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
            is_refused = is_refusal(error) or type(error).__name__.endswith("LinAlgError")
            if not is_refused or variation.key in self._held:
                raise Violation(None, errors.describe_error(error)) from None
            if self._is_asked:
                checker.remarks.not_checked(self.name, "the candidate refuses some of them")
            return "refused"
        may_change = {
            *checker.changed,
            *checker.buffers,
            *checker.reference_results.of(inputs).written,
        }
        for name in arguments.changed_from(inputs.arguments):
            if name not in may_change and checker.reference_results.reads(name):
                raise Violation(None, f"it changes its input {name}, which the reference does not")
        verdicts.judge(inputs, checker.result(inputs, call.returned, arguments), variation.enlarges)
        return "passed"

    def _has_done_harm(self, violation: Violation) -> bool:
        """Return whether the process can no longer be trusted with the rest of the test."""
        runtime = self._checker.runtime
        # A write that hit a margin may also have hit what lies beyond it.
        has_strayed = violation.check == "bounds" and runtime.device.kind == "cuda"
        return not still_works(runtime.device) or (has_strayed and runtime.on_trial is not None)

    def _tell_of_fragility(self) -> None:
        if not self._fragile:
            return
        named = ", with ".join(variation.words for variation in self._fragile[:_MOST_NAMED])
        more = ", and with more" if len(self._fragile) > _MOST_NAMED else ""
        cause = f"Look for {self._fragile[0].cause}"
        self._checker.remarks.warn(f"FRAGILE: it is wrong with {named}{more}. {cause}. {TO_SEE_IT}")
        is_unknown = any(variation.key not in self._baseline for variation in self._fragile)
        if is_unknown and self._plan.baseline is not None:
            self._checker.remarks.not_checked(self.name, _BASELINE_LACKS_THEM)
