"""Whether a result is the reference's: its form first, then its values.

How far each output may be off, and the words for one that is further.
"""

import re
import weakref
from collections.abc import Sequence

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.check import Check, Violation
from pytest_kernopt.harness.reference import (
    OUTPUT,
    CheckOptions,
    InputSet,
    ReferenceResults,
    ReferenceRunner,
    Result,
)
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import is_inexact, same_bits
from pytest_kernopt.harness.tensors.cloning import clone, tensors_in
from pytest_kernopt.harness.tensors.compare import EXACT, Interval, agree, describe
from pytest_kernopt.harness.tensors.pairing import Pair, Pairing, leaves, pair_up

# What files with outputs in place were written for, where they declare only atol or rtol.
_FLOAT32_IN_PLACE = Tolerance(1e-4, 1e-3)


class OutputTolerances:
    """How far each output may be off: as declared, or else by the default of its dtype."""

    def __init__(self, answers: ReferenceResults, declared: Tolerance) -> None:
        self.declared = declared
        self._answers = answers
        self._chosen = weakref.WeakKeyDictionary[InputSet, dict[str, tuple[Tolerance, str]]]()

    def of(self, draw: InputSet, pair: Pair) -> Tolerance:
        chosen = self._chosen.setdefault(draw, {})
        if pair.name not in chosen:
            chosen[pair.name] = self._choose(draw, pair)
        return chosen[pair.name][0]

    def in_words(self, draw: InputSet) -> dict[str, str]:
        return {name: words for name, (_, words) in self._chosen.get(draw, {}).items()}

    def differences(self, draw: InputSet, pair: Pair) -> list[str]:
        """Return the lines that describe a mismatch, or none if the pair agrees."""
        if agree(pair.actual, pair.expected, self.of(draw, pair)):
            return []
        return self._describe_mismatch(draw, pair)

    def _describe_mismatch(self, draw: InputSet, pair: Pair) -> list[str]:
        return [describe(pair, *self._chosen[draw][pair.name]), *_untouched(draw, pair)]

    def details(self, draw: InputSet, pair: Pair) -> list[str]:
        """For a verdict of check_implementation's, whose tolerance is unknown."""
        tolerance, _ = self._choose(draw, pair)
        is_off = not agree(pair.actual, pair.expected, tolerance)
        return [describe(pair, tolerance)] if is_off else []

    def _choose(self, draw: InputSet, pair: Pair) -> tuple[Tolerance, str]:
        default = tolerances.default(pair.precision)
        if default == EXACT:
            return self._for_integers(draw, pair)
        if not self.declared.given:
            return default, f"{default}, the dtype's default, as the tolerance check is off"
        is_in_place = draw.arguments.inputs.outputs
        if is_in_place and pair.precision == torch.float32:
            default = _FLOAT32_IN_PLACE
        return self.declared.over(default), str(self.declared.over(default))

    def _for_integers(self, draw: InputSet, pair: Pair) -> tuple[Tolerance, str]:
        """Beside floats, a tolerance is not meant for indices; it may be for quantised values."""
        others = (each.expected for each in leaves(self._answers.expected(draw)).values())
        is_meant = pair.expected.itemsize == 1 or not any(map(is_inexact, others))
        steps = int(min(self.declared.atol or 0, 2**53))
        if steps and is_meant and pair.precision != torch.bool:
            return Tolerance(steps, 0.0), f"a difference of {steps}"
        return EXACT, "no difference"


def _untouched(draw: InputSet, pair: Pair) -> list[str]:
    if (before := draw.arguments.tensors.get(pair.name)) is None:
        return []
    if same_bits(pair.actual, before):
        return [f"  the candidate left {pair.name} as it was: did its kernel run?"]
    if same_bits(pair.expected, before):
        return [f"  the reference leaves {pair.name} as it was. If it is scratch: dont_care"]
    return []


class Comparer:
    """Compares a result with the reference's, by tolerance or by the problem's own check."""

    def __init__(
        self,
        reference: ReferenceRunner,
        answers: ReferenceResults,
        terms: CheckOptions,
        checks: Sequence[Check],
    ) -> None:
        self.tolerances = OutputTolerances(answers, terms.tolerance.over(reference.spec.tolerance))
        self.uses_own_check = reference.spec.verify is not None and not terms.tolerance.given
        # A check clears this once a result within tolerance may still fail.
        self.has_quick_test = True
        self._reference = reference
        self._answers = answers
        self._terms = terms
        self._checks = checks
        self._intervals = weakref.WeakKeyDictionary[InputSet, dict[str, Interval]]()

    def can_compare_again(self, draw: InputSet) -> bool:
        return self.uses_own_check or self._answers.is_repeatable(draw)

    def is_plainly_right(self, draw: InputSet, result: Result) -> bool:
        """A quick answer that runs none of the problem's code. False means: ask `compare`."""
        if not self.has_quick_test:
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

    def compare(self, draw: InputSet, result: Result) -> None:
        """Raise a Violation unless the result is right. It may be written to."""
        expected = self._answers.expected(draw, tuple(result))
        if not expected and result.get(OUTPUT) is not None:
            raise SetupError(
                "the reference returned None and changed no input, so there is nothing to compare "
                "with. Does it return its output?"
            )
        for check in self._checks:
            check.before_comparison(self, draw, result, expected)
        pairing = self.pair(draw, result, expected, convert=True)
        if not self.uses_own_check and (faults := pairing.misfits + pairing.unequal):
            raise Violation(None, "\n".join(faults))
        pairs = pairing.pairs
        self._terms.mask_dont_care(draw.arguments, pairs)
        if self.uses_own_check:
            self._ask_own_check(draw, result, pairs)
        held = [p for p in pairs if not self._is_for_own_check(p.name)]
        if faults := [fault for pair in held for fault in self.tolerances.differences(draw, pair)]:
            raise Violation(None, "\n".join(faults))
        for check in self._checks:
            check.after_comparison(self, draw, pairs)

    def pair(self, draw: InputSet, result: Result, expected: Result, convert: bool) -> Pairing:
        # Some tasks compute their reference in float64, and leave the dtype to their own check.
        inputs = draw.arguments.tensors.values() if self.uses_own_check else ()
        return pair_up(result, expected, convert, {tensor.dtype for tensor in inputs})

    def with_decoy(self, draw: InputSet, name: str, decoy: torch.Tensor) -> Pair:
        pair = leaves(self._answers.expected(draw))[name]._replace(actual=decoy)
        if self._terms.dont_care is not None or self._is_for_own_check(name):
            pair = pair._replace(actual=decoy.clone(memory_format=torch.contiguous_format))
            self._terms.mask_dont_care(draw.arguments, [pair], is_whole=False)
        return pair

    def would_accept(self, draw: InputSet, name: str, decoy: torch.Tensor) -> bool:
        """Whether the right result, with this in the place of one of its tensors, would pass."""
        expected, pair = self._answers.expected(draw), self.with_decoy(draw, name, decoy)
        if not self._is_for_own_check(name):
            return agree(pair.actual, pair.expected, self.tolerances.of(draw, pair))
        if not any(pair.expected is each for each in tensors_in(expected[OUTPUT])):
            return False  # A number or an array, which cannot be swapped.
        output = clone(expected[OUTPUT], {id(pair.expected): pair.actual})
        try:
            return self._reference.complaint(draw.arguments, output) is None
        except SetupError:
            return False

    def tolerances_used(self, draw: InputSet) -> dict[str, str]:
        used = self.tolerances.in_words(draw)
        return {OUTPUT: "check_implementation", **used} if self.uses_own_check else used

    def _plain_tolerance(self, draw: InputSet, pair: Pair) -> Tolerance:
        if self._is_for_own_check(pair.name):
            return tolerances.at_scale(pair.expected, pair.precision)
        return self.tolerances.of(draw, pair)

    def _is_for_own_check(self, name: str) -> bool:
        return self.uses_own_check and re.split(r"[\[.]", name)[0] == OUTPUT

    def _ask_own_check(self, draw: InputSet, result: Result, pairs: list[Pair]) -> None:
        def details() -> list[str]:
            return [fault for pair in pairs for fault in self.tolerances.details(draw, pair)]

        try:
            complaint = self._reference.complaint(draw.arguments, result.get(OUTPUT))
        except SetupError as error:
            if not still_works(self._reference.runtime.device):
                what = "check_implementation faults on the GPU with this output"
                raise Violation(None, what, "look for a wrong or unwritten index") from None
            # Such checks often trip over a bad output; only a sound one clears the candidate.
            if error.__cause__ is None or not (faults := details()):
                raise
            said = f"check_implementation raised {error.__cause__!r}"
            raise Violation(None, "\n".join([said, *faults])) from None
        if complaint is not None:
            raise Violation(None, "\n".join([f"check_implementation: {complaint}", *details()]))
