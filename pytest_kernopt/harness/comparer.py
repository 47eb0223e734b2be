"""Whether a result is the reference's: its form first, then its values.

How far each output may be off, and the words for one that is further.
"""

from __future__ import annotations

import re
import weakref

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.checks.tolerance import hints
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
from pytest_kernopt.harness.tensors.compare import (
    EXACT,
    Interval,
    agree,
    count_non_finite,
    describe,
)
from pytest_kernopt.harness.tensors.pairing import Pair, leaves, pair_up

__tracebackhide__ = True

# What files with outputs in place were written for, where they declare only atol or rtol.
_FLOAT32_IN_PLACE = Tolerance(1e-4, 1e-3)
_AT_SCALE = "the dtype's default at this output's scale"

_SAME_FORM = "return plain tensors, with the reference's structure, shapes, dtypes and devices"


class OutputTolerances:
    def __init__(self, answers: ReferenceResults, declared: Tolerance, derives: bool) -> None:
        # For the outputs whose tolerance a constant, or an input, would meet.
        self.tightened: dict[str, Tolerance] = {}
        self._answers = answers
        self._declared = declared
        self._derives = derives
        self._chosen = weakref.WeakKeyDictionary[InputSet, dict[str, tuple[Tolerance, str]]]()

    def of(self, draw: InputSet, pair: Pair) -> Tolerance:
        chosen = self._chosen.setdefault(draw, {})
        if pair.name not in chosen:
            chosen[pair.name] = self._choose(draw, pair)
        return chosen[pair.name][0]

    def in_words(self, draw: InputSet) -> dict[str, str]:
        return {name: words for name, (_, words) in self._chosen.get(draw, {}).items()}

    def differences(self, draw: InputSet, pair: Pair) -> list[str]:
        tolerance = self.of(draw, pair)
        if agree(pair.actual, pair.expected, tolerance):
            return []
        exact = self._exact(draw, pair)
        if self._derives and is_inexact(pair.expected) and not self._declared.given:
            tolerance, _ = self._chosen[draw][pair.name] = _derived(pair, exact, tolerance)
            answers = (pair.expected,) if exact is None else (pair.expected, exact)
            if any(agree(pair.actual, each, tolerance) for each in answers):
                return []
        paragraph = describe(pair, tolerance, self.in_words(draw)[pair.name])
        return [paragraph, *_untouched(draw, pair), *self._hints(pair, exact)]

    def details(self, draw: InputSet, pair: Pair) -> list[str]:
        """For a verdict of check_implementation's, whose tolerance is unknown."""
        tolerance, _ = self._choose(draw, pair)
        is_off = not agree(pair.actual, pair.expected, tolerance)
        paragraph = [describe(pair, tolerance)] if is_off else []
        return paragraph + self._hints(pair, self._exact(draw, pair))

    def hold_to_tightened(self, draw: InputSet, pair: Pair) -> None:
        tolerance = self.tightened.get(pair.name)
        if tolerance is None or agree(pair.actual, pair.expected, tolerance):
            return
        if (exact := self._answers.exact(draw, pair)) is not None:
            if tolerances.is_rounding_noise(pair.expected, exact):
                return
            widened = tolerances.widened(tolerance, pair.expected, exact, pair.precision)
            tolerance = widened or tolerance
        if not agree(pair.actual, pair.expected, tolerance):
            raise Violation(
                "decoys",
                "it meets the tolerance, but so would a decoy, and it misses one that is "
                f"scaled to the output\n{describe(pair, tolerance, f'{tolerance:.3g}')}",
                "correct the kernel, and give the problem a tolerance that suits its output",
            )

    def _choose(self, draw: InputSet, pair: Pair) -> tuple[Tolerance, str]:
        default = tolerances.default(pair.precision)
        if default == EXACT:
            return self._for_integers(draw, pair)
        if self._derives and not self._declared.given:
            scaled = tolerances.at_scale(pair.expected, pair.precision)
            return scaled, f"{scaled:.3g}, {_AT_SCALE}"
        if not self._declared.given:
            return default, f"{default}, the dtype's default, as the tolerance check is off"
        is_in_place = draw.arguments.inputs.outputs
        if is_in_place and pair.precision == torch.float32:
            default = _FLOAT32_IN_PLACE
        return self._declared.over(default), str(self._declared.over(default))

    def _for_integers(self, draw: InputSet, pair: Pair) -> tuple[Tolerance, str]:
        """Beside floats, a tolerance is not meant for indices; it may be for quantised values."""
        others = (each.expected for each in leaves(self._answers.expected(draw)).values())
        is_meant = pair.expected.itemsize == 1 or not any(map(is_inexact, others))
        steps = int(min(self._declared.atol or 0, 2**53))
        if steps and is_meant and pair.precision != torch.bool:
            return Tolerance(steps, 0.0), f"a difference of {steps}"
        return EXACT, "no difference"

    def _exact(self, draw: InputSet, pair: Pair) -> torch.Tensor | None:
        is_of_use = self._derives and is_inexact(pair.expected)
        return self._answers.exact(draw, pair) if is_of_use else None

    def _hints(self, pair: Pair, exact: torch.Tensor | None) -> list[str]:
        return hints(pair, exact) if self._derives and is_inexact(pair.expected) else []


def _derived(pair: Pair, exact: torch.Tensor | None, scaled: Tolerance) -> tuple[Tolerance, str]:
    if exact is not None:
        if tolerance := tolerances.widened(scaled, pair.expected, exact, pair.precision):
            return tolerance, f"{tolerance:.3g}, from the reference's own error against float64"
        if not tolerances.is_rounding_noise(pair.expected, exact):
            return scaled, f"{scaled:.3g}, {_AT_SCALE}"
    default = tolerances.default(pair.precision)
    tolerance = Tolerance(max(default.atol or 0, scaled.atol or 0), default.rtol)
    return tolerance, f"{tolerance:.3g}, the dtype's default, as float64 told nothing"


def _untouched(draw: InputSet, pair: Pair) -> list[str]:
    if (before := draw.arguments.tensors.get(pair.name)) is None:
        return []
    if same_bits(pair.actual, before):
        return [f"  the candidate left {pair.name} as it was: did its kernel run?"]
    if same_bits(pair.expected, before):
        return [f"  the reference leaves {pair.name} as it was. If it is scratch: dont_care"]
    return []


class Comparer:
    def __init__(
        self, reference: ReferenceRunner, answers: ReferenceResults, terms: CheckOptions
    ) -> None:
        declared = terms.tolerance.over(reference.spec.tolerance)
        self.allowance = OutputTolerances(answers, declared, derives="tolerance" in terms.checks)
        self.uses_own_check = reference.spec.verify is not None and not terms.tolerance.given
        self.own_check_passes_nan = False
        self._reference = reference
        self._answers = answers
        self._terms = terms
        self._intervals = weakref.WeakKeyDictionary[InputSet, dict[str, Interval]]()

    def can_judge_again(self, draw: InputSet) -> bool:
        return self.uses_own_check or self._answers.is_repeatable(draw)

    def is_plainly_right(self, draw: InputSet, result: Result) -> bool:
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

    def judge(self, draw: InputSet, result: Result) -> None:
        """Raise a Violation unless the result is right. It may be written to."""
        expected = self._answers.expected(draw, tuple(result))
        if not expected and result.get(OUTPUT) is not None:
            raise SetupError(
                "the reference returned None and changed no input, so there is nothing to compare "
                "with. Does it return its output?"
            )
        pairs = self._paired(draw, result, expected)
        self._terms.mask_dont_care(draw.arguments, pairs)
        if self.uses_own_check:
            self._ask_own_check(draw, result, pairs)
        held = [p for p in pairs if not self._is_for_own_check(p.name)]
        if faults := [fault for pair in held for fault in self.allowance.differences(draw, pair)]:
            raise Violation(None, "\n".join(faults))
        for pair in pairs:
            self.allowance.hold_to_tightened(draw, pair)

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
            return agree(pair.actual, pair.expected, self.allowance.of(draw, pair))
        if not any(pair.expected is each for each in tensors_in(expected[OUTPUT])):
            return False  # A number or an array, which cannot be swapped.
        output = clone(expected[OUTPUT], {id(pair.expected): pair.actual})
        try:
            return self._reference.complaint(draw.arguments, output) is None
        except SetupError:
            return False

    def tolerances_used(self, draw: InputSet) -> dict[str, str]:
        used = self.allowance.in_words(draw)
        return {OUTPUT: "check_implementation", **used} if self.uses_own_check else used

    def _plain_tolerance(self, draw: InputSet, pair: Pair) -> Tolerance:
        if self._is_for_own_check(pair.name):
            return tolerances.at_scale(pair.expected, pair.precision)
        return self.allowance.of(draw, pair)

    def _is_for_own_check(self, name: str) -> bool:
        return self.uses_own_check and re.split(r"[\[.]", name)[0] == OUTPUT

    def _paired(self, draw: InputSet, result: Result, expected: Result) -> list[Pair]:
        is_strict = "outputs" in self._terms.checks
        # Some tasks compute their reference in float64, and leave the dtype to their own check.
        inputs = draw.arguments.tensors.values() if self.uses_own_check else ()
        pairing = pair_up(result, expected, not is_strict, {each.dtype for each in inputs})
        if is_strict and (odd := pairing.misfits + pairing.odd_forms):
            raise Violation("outputs", "\n".join(odd), _SAME_FORM)
        if not self.uses_own_check and (faults := pairing.misfits + pairing.unequal):
            raise Violation(None, "\n".join(faults))
        return pairing.pairs

    def _ask_own_check(self, draw: InputSet, result: Result, pairs: list[Pair]) -> None:
        def details() -> list[str]:
            return [fault for pair in pairs for fault in self.allowance.details(draw, pair)]

        try:
            complaint = self._reference.complaint(draw.arguments, result.get(OUTPUT))
        except SetupError as error:
            if not still_works(self._reference.runtime.device):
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
