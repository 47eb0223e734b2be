"""Whether a variation lies in the reference's domain, and the verdict on a result for it."""

import contextlib
import functools

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.core.errors import NOT_JUDGED, SetupError, TooLarge
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.checks.values.outputs import (
    FloatOutput,
    Usual,
    fault_in_integers,
    jitter_size,
)
from pytest_kernopt.harness.checks.values.variation import OutOfDomain
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import chunks, filled_like, is_inexact, subset
from pytest_kernopt.harness.tensors.cloning import clone, snapshot
from pytest_kernopt.harness.tensors.compare import (
    agree,
    count_non_finite,
)
from pytest_kernopt.harness.tensors.jitter import Jitter
from pytest_kernopt.harness.tensors.pairing import OutputMap, Pair, leaves, pair_up
from pytest_kernopt.harness.whole_errors import ANOTHER_ANSWER


class Verdicts:
    """The judge of one case's results for other values."""

    def __init__(self, checker: Checker) -> None:
        self._checker, self._comparer = checker, checker.comparer
        self._results = checker.reference_results

    def require_domain(self, inputs: InputSet, words: str) -> None:
        """Raise OutOfDomain unless the reference gives a result, as finite as it usually is."""
        try:
            pairs = leaves(self._results.expected(inputs)).values()
            non_finite = {pair.name: self._non_finite(inputs, pair) for pair in pairs}
        except TooLarge:
            raise
        except SetupError as error:
            if still_works(self._checker.runtime.device):
                raise OutOfDomain from None
            said = str(error).replace(NOT_JUDGED, "")
            raise SetupError(
                f"with {words}, {said}\nHave the reference test its inputs and raise, or go "
                "without the values check."
            ) from None
        for name, (has_nan, has_infinity) in non_finite.items():
            usual = self._usual.get(name)
            if usual is None or has_nan > usual.has_nan or has_infinity > usual.has_infinity:
                raise OutOfDomain

    def judge(self, inputs: InputSet, result: OutputMap) -> None:
        """Raise a Violation if the result is wrong, or OutOfDomain if that cannot be told."""
        comparer, result = self._comparer, snapshot(result)
        expected = self._results.expected(inputs, tuple(result))
        pairing = comparer.pair(inputs, result, expected, convert=True)
        self._checker.options.mask_dont_care(inputs.arguments, pairing.pairs, is_whole=False)
        pairs = [pair for pair in pairing.pairs if pair.expected.numel()]
        if faults := pairing.misfits + pairing.unequal:
            self._require_stable_form(inputs, expected)
            raise Violation(None, "\n".join(faults))
        if comparer.uses_own_check and comparer.own_check_accepts(inputs, result):
            is_own = comparer.is_for_own_check
            pairs = [pair for pair in pairs if not is_own(pair.name) or count_non_finite(pair)]
        for pair in pairs:
            if fault := self._fault_in(inputs, pair):
                if comparer.is_for_own_check(pair.name):
                    self._require_own_check_to_pass_float64(inputs, expected)
                raise Violation(None, fault)

    @functools.cached_property
    def _usual(self) -> dict[str, Usual]:
        first, comparer = self._checker.first, self._comparer
        accepted = self._checker.accepted(first)
        expected = self._results.expected(first, tuple(accepted))
        usual = {}
        for pair in comparer.pair(first, accepted, expected, convert=True).pairs:
            rms, error = tolerances.scale_of(pair.expected), 0.0
            is_derived = comparer.tolerances.is_derived(pair.name)
            if rms and (comparer.is_for_own_check(pair.name) or not is_derived):
                apart = subset(pair.actual) - subset(pair.expected)
                error = tolerances.rms(apart[apart.isfinite()]) / rms
            error = error if error < ANOTHER_ANSWER else 0.0
            usual[pair.name] = Usual(rms, error, *self._non_finite(first, pair))
        return usual

    def _non_finite(self, inputs: InputSet, pair: Pair) -> tuple[bool, bool]:
        """Return whether the reference's output has NaN, and whether infinity, where it counts."""
        values = pair.expected
        if not is_inexact(values):
            return False, False
        if self._checker.options.dont_care is not None:
            values = values.clone(memory_format=torch.contiguous_format)
            cleared = pair._replace(actual=values, expected=filled_like(values, 0))
            self._checker.options.mask_dont_care(inputs.arguments, [cleared], is_whole=False)
        has_nan = has_infinity = False
        for (part,) in chunks(values):
            part = part.float() if part.itemsize == 1 else part
            if not part.isfinite().all():
                has_nan |= bool(part.isnan().any())
                has_infinity |= bool(part.isinf().any())
        return has_nan, has_infinity

    def _fault_in(self, inputs: InputSet, pair: Pair) -> str | None:
        if not is_inexact(pair.expected):
            tolerance = self._comparer.tolerances.of(inputs, pair)
            return fault_in_integers(self._results, inputs, pair, tolerance)
        if self._meets_declaration(inputs, pair):
            return None
        return FloatOutput(self._results, inputs, pair, self._usual[pair.name]).fault()

    def _meets_declaration(self, inputs: InputSet, pair: Pair) -> bool:
        """Return whether a declared tolerance holds, with its atol in step with the output."""
        declared = self._comparer.tolerances.declared.of(pair.name)
        if not declared.given or self._comparer.is_for_own_check(pair.name):
            return False
        given, usual = self._comparer.tolerances.of(inputs, pair), self._usual[pair.name]
        scale = tolerances.scale_of(pair.expected) / usual.rms if usual.rms else 1.0
        return agree(pair.actual, pair.expected, Tolerance((given.atol or 0) * scale, given.rtol))

    def _require_stable_form(self, inputs: InputSet, expected: OutputMap) -> None:
        """Raise OutOfDomain if a rounding can change the size of an output, as at a threshold."""
        moved = self._results.jittered(inputs, Jitter(jitter_size(inputs)))
        with contextlib.suppress(KeyError):
            if moved and not pair_up(moved.whole, expected, convert=True).misfits:
                return
        raise OutOfDomain

    def _require_own_check_to_pass_float64(self, inputs: InputSet, expected: OutputMap) -> None:
        """Raise OutOfDomain if the problem's own check rejects even the exact answer."""
        rounded = {}
        for pair in leaves(expected).values():
            if (
                is_inexact(pair.expected)
                and (exact := self._results.exact(inputs, pair)) is not None
            ):
                rounded[id(pair.expected)] = exact.to(pair.expected.dtype)
        if not self._comparer.own_check_accepts(inputs, clone(expected, rounded)):
            raise OutOfDomain
