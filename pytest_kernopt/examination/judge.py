"""Whether a result is the reference's: its form first, then its values."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.settings import Tolerance
from pytest_kernopt.checks import poison, precision, tolerances
from pytest_kernopt.checks.bits import chunks, is_inexact, is_plain, same_bits, widen, writable
from pytest_kernopt.checks.cloning import clone, tensors_in
from pytest_kernopt.checks.compare import EXACT, agree, describe
from pytest_kernopt.checks.finding import Finding
from pytest_kernopt.checks.interval import Interval
from pytest_kernopt.checks.pairing import Pair, leaves, pair_up
from pytest_kernopt.device.gpu import still_works
from pytest_kernopt.examination.referee import OUTPUT, Answer, Draw, Referee
from pytest_kernopt.examination.terms import Remarks, Terms

__tracebackhide__ = True

Result = Mapping[str, Any]

# What files with outputs in place were written for, where they declare only atol or rtol.
_FLOAT32_IN_PLACE = Tolerance(1e-4, 1e-3)
_AT_SCALE = "the dtype's default at this output's scale"
_SAME_FORM = "return plain tensors, with the reference's structure, shapes, dtypes and devices"


class Judge:
    def __init__(self, referee: Referee, terms: Terms, remarks: Remarks) -> None:
        self._referee = referee
        self._terms = terms
        self._remarks = remarks
        self._declared = terms.tolerance.over(referee.subject.tolerance)
        self.uses_own_check = referee.subject.verify is not None and not terms.tolerance.given
        # For the outputs whose tolerance a constant, or an input, would meet.
        self.tightened: dict[str, Tolerance] = {}
        self.own_check_passes_nan = False
        self._answers = weakref.WeakKeyDictionary[Draw, Answer]()
        self._tolerances = weakref.WeakKeyDictionary[Draw, dict[str, tuple[Tolerance, str]]]()
        self._intervals = weakref.WeakKeyDictionary[Draw, dict[str, Interval]]()
        self._is_read: dict[str, bool] = {}

    def answer(self, draw: Draw) -> Answer:
        if draw not in self._answers:
            self._answers[draw] = self._referee.answer(draw.arguments)
        return self._answers[draw]

    def expected(self, draw: Draw, also: tuple[str, ...] = ()) -> Result:
        """What is compared: the returned value, and the arguments that are results."""
        answer, outputs = self.answer(draw), draw.arguments.inputs.outputs
        if outputs and outputs == answer.untouched_outputs:
            raise SetupError(
                f"the reference wrote to no output ({', '.join(outputs)}), so there is "
                f"nothing to compare with. It must write in place, as in "
                f"{outputs[0]}.copy_(...); what it returns is ignored."
            )
        if answer.returned is None and not outputs:
            return answer.written
        names = (*outputs, *self._terms.in_place_names(draw.arguments), *also)
        written = {name: answer.written[name] for name in names if name in answer.written}
        return written if outputs else {OUTPUT: answer.returned, **written}

    def reads(self, name: str) -> bool:
        """Whether the reference's result depends on what an argument holds."""
        if name not in self._is_read:
            self._is_read[name] = self._changes_with(name, self._referee.first)
        return self._is_read[name]

    def is_repeatable(self, draw: Draw) -> bool:
        """False for a reference that keeps a state or draws random numbers."""
        return self._is_like_the_answer(draw, self._referee.answer(draw.arguments))

    def can_judge_again(self, draw: Draw) -> bool:
        return self.uses_own_check or self.is_repeatable(draw)

    def is_plainly_right(self, draw: Draw, result: Result) -> bool:
        """A quick answer that runs none of the problem's code. False means: ask `judge`."""
        if self.tightened:
            return False
        if draw not in self._intervals:
            expected = self.expected(draw, tuple(result))
            pairs = leaves(expected).values() if all(map(Interval.suits, expected.values())) else ()
            self._intervals[draw] = {
                pair.name: Interval(pair.expected, self._plain_tolerance(draw, pair))
                for pair in pairs
            }
        if intervals := self._intervals[draw]:
            return all(interval.holds(result[name]) for name, interval in intervals.items())
        pairing = pair_up(result, self.expected(draw, tuple(result)), convert=False)
        return pairing.has_same_form and all(
            agree(pair.actual, pair.expected, self._plain_tolerance(draw, pair))
            for pair in pairing.pairs
        )

    def judge(self, draw: Draw, result: Result) -> None:
        """Raise a Finding unless the result is right. It may be written to."""
        expected = self.expected(draw, tuple(result))
        if OUTPUT not in expected and not expected and result.get(OUTPUT) is not None:
            raise SetupError(
                "the reference returned None and changed no input, so there is nothing to compare "
                "with. Does it return its output?"
            )
        pairs = self._paired(draw, result, expected)
        self._terms.blot_out(draw.arguments, pairs)
        if self.uses_own_check:
            self._ask_own_check(draw, result, pairs)
        held = [p for p in pairs if not self._is_for_own_check(p.name)]
        if faults := [fault for pair in held for fault in self._differences(draw, pair)]:
            raise Finding(None, "\n".join(faults))
        for pair in pairs:
            self._hold_to_tightened(draw, pair)

    def with_decoy(self, draw: Draw, name: str, decoy: torch.Tensor) -> Pair:
        pair = leaves(self.expected(draw))[name]._replace(actual=decoy)
        if self._terms.dont_care is not None or self._is_for_own_check(name):
            pair = pair._replace(actual=decoy.clone(memory_format=torch.contiguous_format))
            self._terms.blot_out(draw.arguments, [pair], is_whole=False)
        return pair

    def would_accept(self, draw: Draw, name: str, decoy: torch.Tensor) -> bool:
        """Whether the right result, with this in the place of one of its tensors, would pass."""
        expected, pair = self.expected(draw), self.with_decoy(draw, name, decoy)
        if not self._is_for_own_check(name):
            return agree(pair.actual, pair.expected, self._tolerance(draw, pair)[0])
        if not any(pair.expected is each for each in tensors_in(expected[OUTPUT])):
            return False  # A number or an array, which cannot be swapped.
        output = clone(expected[OUTPUT], {id(pair.expected): pair.actual})
        try:
            return self._referee.complaint(draw.arguments, output) is None
        except SetupError:
            return False

    def tolerances_used(self, draw: Draw) -> dict[str, str]:
        used = {name: words for name, (_, words) in self._tolerances.get(draw, {}).items()}
        return {OUTPUT: "check_implementation", **used} if self.uses_own_check else used

    def _plain_tolerance(self, draw: Draw, pair: Pair) -> Tolerance:
        if self._is_for_own_check(pair.name):
            return tolerances.at_scale(pair.expected, pair.precision)
        return self._tolerance(draw, pair)[0]

    def _is_for_own_check(self, name: str) -> bool:
        return self.uses_own_check and name.startswith(OUTPUT) and not name[6:7].isidentifier()

    def _paired(self, draw: Draw, result: Result, expected: Result) -> list[Pair]:
        is_strict = "outputs" in self._terms.checks
        # Some tasks compute their reference in float64, and leave the dtype to their own check.
        inputs = draw.arguments.tensors.values() if self.uses_own_check else ()
        pairing = pair_up(result, expected, not is_strict, {each.dtype for each in inputs})
        if is_strict and (odd := pairing.misfits + pairing.odd_forms):
            raise Finding("outputs", "\n".join(odd), _SAME_FORM)
        if not self.uses_own_check and (faults := pairing.misfits + pairing.unequal):
            raise Finding(None, "\n".join(faults))
        return pairing.pairs

    def _ask_own_check(self, draw: Draw, result: Result, pairs: list[Pair]) -> None:
        def details() -> list[str]:
            return [fault for pair in pairs for fault in self._differences(draw, pair, quiet=True)]

        try:
            complaint = self._referee.complaint(draw.arguments, result.get(OUTPUT))
        except SetupError as error:
            if not still_works(self._referee.runtime.device):
                what = "check_implementation faults on the GPU with this output"
                raise Finding("outputs", what, "look for a wrong or unwritten index") from None
            # Such checks often trip over a bad output; only a sound one clears the candidate.
            if error.__cause__ is None or not (faults := details()):
                raise
            said = f"check_implementation raised {error.__cause__!r}"
            raise Finding(None, "\n".join([said, *faults])) from None
        if complaint is not None:
            raise Finding(None, "\n".join([f"check_implementation: {complaint}", *details()]))
        if self.own_check_passes_nan and "outputs" in self._terms.checks:
            for pair in pairs:
                if count := _stray_non_finite(pair):
                    raise Finding(
                        "outputs",
                        f"{count:,} elements of {pair.name} are NaN or infinite where the "
                        "reference's are not, which check_implementation lets through",
                        "look for an overflow, a division by zero, or unwritten elements",
                    )

    def _differences(self, draw: Draw, pair: Pair, quiet: bool = False) -> list[str]:
        """`quiet` is for detail on another check's verdict, so it names no tolerance."""
        tolerance, words = self._tolerance(draw, pair)
        is_within = agree(pair.actual, pair.expected, tolerance)
        if is_within and not quiet:
            return []
        explains = "tolerance" in self._terms.checks and is_inexact(pair.expected)
        exact = self._exact(draw, pair) if explains else None
        if explains and not self._declared.given and not quiet:
            tolerance, words = self._tolerances[draw][pair.name] = _derived(pair, exact, tolerance)
            answers = (pair.expected,) if exact is None else (pair.expected, exact)
            if any(agree(pair.actual, each, tolerance) for each in answers):
                return []
        hints = precision.hints(pair, exact) if explains else []
        if is_within:
            return hints
        paragraph = describe(pair, tolerance, None if quiet else words)
        return [paragraph, *self._untouched(draw, pair), *hints]

    def _tolerance(self, draw: Draw, pair: Pair) -> tuple[Tolerance, str]:
        known = self._tolerances.setdefault(draw, {})
        if pair.name in known:
            return known[pair.name]
        default = tolerances.default(pair.precision)
        if default == EXACT:
            # Beside floats, a tolerance is not meant for indices; it may be for quantised values.
            others = (each.expected for each in leaves(self.expected(draw)).values())
            is_meant = pair.expected.itemsize == 1 or not any(map(is_inexact, others))
            steps = int(min(self._declared.atol or 0, 2**53)) * (pair.precision != torch.bool)
            chosen = EXACT, "no difference"
            if steps and is_meant:
                chosen = Tolerance(steps, 0.0), f"a difference of {steps}"
        elif self._declared.given or "tolerance" not in self._terms.checks:
            if self._declared.given and draw.arguments.inputs.outputs:
                default = _FLOAT32_IN_PLACE if pair.precision == torch.float32 else default
            chosen = self._declared.over(default), str(self._declared.over(default))
        else:
            scaled = tolerances.at_scale(pair.expected, pair.precision)
            chosen = scaled, f"{scaled:.3g}, {_AT_SCALE}"
        if not self._is_for_own_check(pair.name):
            known[pair.name] = chosen
        return chosen

    def _hold_to_tightened(self, draw: Draw, pair: Pair) -> None:
        tolerance = self.tightened.get(pair.name)
        if tolerance is None or agree(pair.actual, pair.expected, tolerance):
            return
        if (exact := self._exact(draw, pair)) is not None:
            if _is_rounding_noise(pair.expected, exact):
                return
            tolerance = tolerances.widened(tolerance, pair.expected, exact, pair.precision) or (
                tolerance
            )
        if not agree(pair.actual, pair.expected, tolerance):
            raise Finding(
                "decoys",
                "it meets the tolerance, but so would a decoy, and it misses one that is "
                f"scaled to the output\n{describe(pair, tolerance, f'{tolerance:.3g}')}",
                "correct the kernel, and give the problem a tolerance that suits its output",
            )

    def _exact(self, draw: Draw, pair: Pair) -> torch.Tensor | None:
        """The reference's float64 result. Not kept, as it is large and seldom needed."""
        if (answer := self._referee.answer_in_float64(draw.arguments)) is None:
            return None
        exact = leaves({**answer.written, OUTPUT: answer.returned}).get(pair.name)
        if exact is None or exact.expected.shape != pair.expected.shape:
            return None
        is_wider = exact.expected.itemsize > pair.expected.itemsize or (
            pair.precision != pair.expected.dtype
        )
        if not is_wider:
            return None
        values = exact.expected.to(pair.expected.device)
        self._terms.blot_out(draw.arguments, [pair._replace(actual=values)], is_whole=False)
        return values

    def _untouched(self, draw: Draw, pair: Pair) -> list[str]:
        if (before := draw.arguments.tensors.get(pair.name)) is None:
            return []
        if same_bits(pair.actual, before):
            return [f"  the candidate left {pair.name} as it was: did its kernel run?"]
        if same_bits(pair.expected, before):
            return [f"  the reference leaves {pair.name} as it was. If it is scratch: dont_care"]
        return []

    def _changes_with(self, name: str, draw: Draw) -> bool:
        if not is_plain(draw.arguments.tensors.get(name)):
            return True
        try:
            # Ordinary values first: on NaN a reference can assert, or never converge.
            for change in (_shift, _spoil):
                changed = draw.arguments.copy()
                change(changed.tensors[name].detach())
                answer = self._referee.answer(changed)
                if not self._is_like_the_answer(draw, answer):
                    # A reference that differs from itself tells only by the NaN that it passes on.
                    result = {**answer.written, OUTPUT: answer.returned}
                    pairs = pair_up(result, self.expected(draw), convert=False).pairs
                    if any(map(_stray_non_finite, pairs)) or self.is_repeatable(draw):
                        return True
        except (SetupError, KeyError):
            return True
        return False

    def _is_like_the_answer(self, draw: Draw, other: Answer) -> bool:
        expected = self.expected(draw, tuple(self.answer(draw).written))
        result = {**other.written, OUTPUT: other.returned}
        if not expected.keys() <= result.keys():
            return False
        pairing = pair_up(result, expected, convert=False)
        self._terms.blot_out(draw.arguments, pairing.pairs, is_whole=False)
        return pairing.has_same_form and all(map(is_close, pairing.pairs))


def _shift(tensor: torch.Tensor) -> None:
    """To other values that are still valid indices, or still probabilities."""
    if is_inexact(tensor) and tensor.itemsize > 1 and 0 not in tensor.stride():
        tensor.nan_to_num_().mul_(0.5).add_(0.25)
    else:
        writable(tensor).fill_(0 if writable(tensor).any() else 1)


def _spoil(tensor: torch.Tensor) -> None:
    if is_inexact(tensor):
        poison.fill(tensor, poison.NAN)


def is_close(pair: Pair) -> bool:
    return same_bits(pair.actual, pair.expected) or agree(
        pair.actual, pair.expected, tolerances.at_scale(pair.expected, pair.precision)
    )


def _derived(pair: Pair, exact: torch.Tensor | None, scaled: Tolerance) -> tuple[Tolerance, str]:
    if exact is not None:
        if tolerance := tolerances.widened(scaled, pair.expected, exact, pair.precision):
            return tolerance, f"{tolerance:.3g}, from the reference's own error against float64"
        if not _is_rounding_noise(pair.expected, exact):
            return scaled, f"{scaled:.3g}, {_AT_SCALE}"
    default = tolerances.default(pair.precision)
    tolerance = Tolerance(max(default.atol or 0, scaled.atol or 0), default.rtol)
    return tolerance, f"{tolerance:.3g}, the dtype's default, as float64 told nothing"


def _is_rounding_noise(expected: torch.Tensor, exact: torch.Tensor) -> bool:
    """Whether all that varies in an output is gone in float64, as with a mean of centred values."""
    ours, theirs = map(tolerances.finite_sample, (expected, exact))
    if len(ours) > 1:
        ours, theirs = ours - ours.mean(), theirs - theirs.mean()
    return tolerances.rms(theirs) < tolerances.rms(ours) / 2


def _stray_non_finite(pair: Pair) -> int:
    parts = ((widen(got), widen(want)) for got, want in chunks(pair.actual, pair.expected))
    return sum(int((~got.isfinite() & want.isfinite()).count_nonzero()) for got, want in parts)
