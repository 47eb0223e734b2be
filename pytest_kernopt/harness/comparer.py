"""Whether a result is the reference's: its form first, then its values."""

from __future__ import annotations

import re
import weakref

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.allowance import Allowance
from pytest_kernopt.harness.answers import Answers, Result
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.reference import OUTPUT, Draw, Referee
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.cloning import clone, tensors_in
from pytest_kernopt.harness.tensors.compare import agree, count_non_finite
from pytest_kernopt.harness.tensors.interval import Interval
from pytest_kernopt.harness.tensors.pairing import Pair, leaves, pair_up
from pytest_kernopt.harness.terms import Terms

__tracebackhide__ = True

_SAME_FORM = "return plain tensors, with the reference's structure, shapes, dtypes and devices"


class Judge:
    def __init__(self, referee: Referee, answers: Answers, terms: Terms) -> None:
        declared = terms.tolerance.over(referee.subject.tolerance)
        self.allowance = Allowance(answers, declared, derives="tolerance" in terms.checks)
        self.uses_own_check = referee.subject.verify is not None and not terms.tolerance.given
        self.own_check_passes_nan = False
        self._referee = referee
        self._answers = answers
        self._terms = terms
        self._intervals = weakref.WeakKeyDictionary[Draw, dict[str, Interval]]()

    def can_judge_again(self, draw: Draw) -> bool:
        return self.uses_own_check or self._answers.is_repeatable(draw)

    def is_plainly_right(self, draw: Draw, result: Result) -> bool:
        """A quick answer that runs none of the problem's code. False means: ask `judge`."""
        if self.allowance.tightened:
            return False
        if draw not in self._intervals:
            expected = self._answers.expected(draw, tuple(result))
            pairs = leaves(expected).values() if all(map(Interval.suits, expected.values())) else ()
            self._intervals[draw] = {
                pair.name: Interval(pair.expected, self._plain_tolerance(draw, pair))
                for pair in pairs
            }
        if intervals := self._intervals[draw]:
            return all(interval.holds(result[name]) for name, interval in intervals.items())
        pairing = pair_up(result, self._answers.expected(draw, tuple(result)), convert=False)
        return pairing.has_same_form and all(
            agree(pair.actual, pair.expected, self._plain_tolerance(draw, pair))
            for pair in pairing.pairs
        )

    def judge(self, draw: Draw, result: Result) -> None:
        """Raise a Violation unless the result is right. It may be written to."""
        expected = self._answers.expected(draw, tuple(result))
        if not expected and result.get(OUTPUT) is not None:
            raise SetupError(
                "the reference returned None and changed no input, so there is nothing to compare "
                "with. Does it return its output?"
            )
        pairs = self._paired(draw, result, expected)
        self._terms.blot_out(draw.arguments, pairs)
        if self.uses_own_check:
            self._ask_own_check(draw, result, pairs)
        held = [p for p in pairs if not self._is_for_own_check(p.name)]
        if faults := [fault for pair in held for fault in self.allowance.differences(draw, pair)]:
            raise Violation(None, "\n".join(faults))
        for pair in pairs:
            self.allowance.hold_to_tightened(draw, pair)

    def with_decoy(self, draw: Draw, name: str, decoy: torch.Tensor) -> Pair:
        pair = leaves(self._answers.expected(draw))[name]._replace(actual=decoy)
        if self._terms.dont_care is not None or self._is_for_own_check(name):
            pair = pair._replace(actual=decoy.clone(memory_format=torch.contiguous_format))
            self._terms.blot_out(draw.arguments, [pair], is_whole=False)
        return pair

    def would_accept(self, draw: Draw, name: str, decoy: torch.Tensor) -> bool:
        """Whether the right result, with this in the place of one of its tensors, would pass."""
        expected, pair = self._answers.expected(draw), self.with_decoy(draw, name, decoy)
        if not self._is_for_own_check(name):
            return agree(pair.actual, pair.expected, self.allowance.of(draw, pair))
        if not any(pair.expected is each for each in tensors_in(expected[OUTPUT])):
            return False  # A number or an array, which cannot be swapped.
        output = clone(expected[OUTPUT], {id(pair.expected): pair.actual})
        try:
            return self._referee.complaint(draw.arguments, output) is None
        except SetupError:
            return False

    def tolerances_used(self, draw: Draw) -> dict[str, str]:
        used = self.allowance.in_words(draw)
        return {OUTPUT: "check_implementation", **used} if self.uses_own_check else used

    def _plain_tolerance(self, draw: Draw, pair: Pair) -> Tolerance:
        if self._is_for_own_check(pair.name):
            return tolerances.at_scale(pair.expected, pair.precision)
        return self.allowance.of(draw, pair)

    def _is_for_own_check(self, name: str) -> bool:
        return self.uses_own_check and re.split(r"[\[.]", name)[0] == OUTPUT

    def _paired(self, draw: Draw, result: Result, expected: Result) -> list[Pair]:
        is_strict = "outputs" in self._terms.checks
        # Some tasks compute their reference in float64, and leave the dtype to their own check.
        inputs = draw.arguments.tensors.values() if self.uses_own_check else ()
        pairing = pair_up(result, expected, not is_strict, {each.dtype for each in inputs})
        if is_strict and (odd := pairing.misfits + pairing.odd_forms):
            raise Violation("outputs", "\n".join(odd), _SAME_FORM)
        if not self.uses_own_check and (faults := pairing.misfits + pairing.unequal):
            raise Violation(None, "\n".join(faults))
        return pairing.pairs

    def _ask_own_check(self, draw: Draw, result: Result, pairs: list[Pair]) -> None:
        def details() -> list[str]:
            return [fault for pair in pairs for fault in self.allowance.details(draw, pair)]

        try:
            complaint = self._referee.complaint(draw.arguments, result.get(OUTPUT))
        except SetupError as error:
            if not still_works(self._referee.runtime.device):
                what = "check_implementation faults on the GPU with this output"
                raise Violation("outputs", what, "look for a wrong or unwritten index") from None
            # Such checks often trip over a bad output; only a sound one clears the candidate.
            if error.__cause__ is None or not (faults := details()):
                raise
            said = f"check_implementation raised {error.__cause__!r}"
            raise Violation(None, "\n".join([said, *faults])) from None
        if complaint is not None:
            raise Violation(None, "\n".join([f"check_implementation: {complaint}", *details()]))
        if self.own_check_passes_nan and "outputs" in self._terms.checks:
            for pair in pairs:
                if count := count_non_finite(pair):
                    raise Violation(
                        "outputs",
                        f"{count:,} elements of {pair.name} are NaN or infinite where the "
                        "reference's are not, which check_implementation lets through",
                        "look for an overflow, a division by zero, or unwritten elements",
                    )
