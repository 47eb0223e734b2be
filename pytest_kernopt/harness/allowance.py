"""How far each output may be off, and the words for one that is further."""

from __future__ import annotations

import weakref

import torch

from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.answers import Answers
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.checks.tolerance import hints
from pytest_kernopt.harness.reference import Draw
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import is_inexact, same_bits
from pytest_kernopt.harness.tensors.compare import EXACT, agree, describe
from pytest_kernopt.harness.tensors.pairing import Pair, leaves

__tracebackhide__ = True

# What files with outputs in place were written for, where they declare only atol or rtol.
_FLOAT32_IN_PLACE = Tolerance(1e-4, 1e-3)
_AT_SCALE = "the dtype's default at this output's scale"


class Allowance:
    def __init__(self, answers: Answers, declared: Tolerance, derives: bool) -> None:
        # For the outputs whose tolerance a constant, or an input, would meet.
        self.tightened: dict[str, Tolerance] = {}
        self._answers = answers
        self._declared = declared
        self._derives = derives
        self._chosen = weakref.WeakKeyDictionary[Draw, dict[str, tuple[Tolerance, str]]]()

    def of(self, draw: Draw, pair: Pair) -> Tolerance:
        chosen = self._chosen.setdefault(draw, {})
        if pair.name not in chosen:
            chosen[pair.name] = self._choose(draw, pair)
        return chosen[pair.name][0]

    def in_words(self, draw: Draw) -> dict[str, str]:
        return {name: words for name, (_, words) in self._chosen.get(draw, {}).items()}

    def differences(self, draw: Draw, pair: Pair) -> list[str]:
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

    def details(self, draw: Draw, pair: Pair) -> list[str]:
        """For a verdict of check_implementation's, whose tolerance is unknown."""
        tolerance, _ = self._choose(draw, pair)
        is_off = not agree(pair.actual, pair.expected, tolerance)
        paragraph = [describe(pair, tolerance)] if is_off else []
        return paragraph + self._hints(pair, self._exact(draw, pair))

    def hold_to_tightened(self, draw: Draw, pair: Pair) -> None:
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

    def _choose(self, draw: Draw, pair: Pair) -> tuple[Tolerance, str]:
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

    def _for_integers(self, draw: Draw, pair: Pair) -> tuple[Tolerance, str]:
        """Beside floats, a tolerance is not meant for indices; it may be for quantised values."""
        others = (each.expected for each in leaves(self._answers.expected(draw)).values())
        is_meant = pair.expected.itemsize == 1 or not any(map(is_inexact, others))
        steps = int(min(self._declared.atol or 0, 2**53))
        if steps and is_meant and pair.precision != torch.bool:
            return Tolerance(steps, 0.0), f"a difference of {steps}"
        return EXACT, "no difference"

    def _exact(self, draw: Draw, pair: Pair) -> torch.Tensor | None:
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


def _untouched(draw: Draw, pair: Pair) -> list[str]:
    if (before := draw.arguments.tensors.get(pair.name)) is None:
        return []
    if same_bits(pair.actual, before):
        return [f"  the candidate left {pair.name} as it was: did its kernel run?"]
    if same_bits(pair.expected, before):
        return [f"  the reference leaves {pair.name} as it was. If it is scratch: dont_care"]
    return []
