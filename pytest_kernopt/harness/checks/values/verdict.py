"""Whether a variation lies in the reference's domain, and the verdict on a result for it."""

import contextlib
import functools
import itertools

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
    is_saturated,
    jitter_size,
    median_size,
)
from pytest_kernopt.harness.checks.values.variation import OutOfDomain
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import chunks, filled_like, is_inexact
from pytest_kernopt.harness.tensors.cloning import clone, snapshot
from pytest_kernopt.harness.tensors.compare import (
    agree,
    count_non_finite,
)
from pytest_kernopt.harness.tensors.pairing import OutputMap, Pair, Pairing, leaves, pair_up
from pytest_kernopt.harness.whole_errors import ANOTHER_ANSWER

_OTHER_SEEDS = (1, 2, 3)


class Verdicts:
    """The judge of one case's results for other values. If lenient, it finds only gross faults."""

    def __init__(self, checker: Checker, is_lenient: bool) -> None:
        self._is_lenient = is_lenient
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

    def judge(self, inputs: InputSet, result: OutputMap, is_enlarged: bool) -> None:
        """Raise a Violation if the result is wrong, or OutOfDomain if that cannot be told."""
        comparer, result = self._comparer, snapshot(result)
        expected = self._results.expected(inputs, tuple(result))
        pairing = comparer.pair(inputs, result, expected, convert=True)
        self._checker.options.mask_dont_care(inputs.arguments, pairing.pairs, is_whole=False)
        pairs = [pair for pair in pairing.pairs if pair.expected.numel()]
        if faults := pairing.misfits + pairing.unequal:
            self._require_stable_form(inputs, expected)
            raise Violation(None, "\n".join(faults))
        if pairing.odd_forms and not self._usual_pairing.odd_forms:
            raise Violation(None, "\n".join(pairing.odd_forms))
        # Attention recomputes its weights from huge scores, which then spoils all its gradients.
        is_enlarged_backward = is_enlarged and self._checker.is_backward
        if is_enlarged_backward and any(
            is_saturated(pair, self._usual[pair.name]) for pair in pairs
        ):
            pairs = list(filter(count_non_finite, pairs))
            if not pairs:
                raise OutOfDomain
        complaint = (
            comparer.complaint_of_own_check(inputs, result) if comparer.uses_own_check else None
        )
        if comparer.uses_own_check and complaint is None:
            is_own = comparer.is_for_own_check
            pairs = [pair for pair in pairs if not is_own(pair.name) or count_non_finite(pair)]
        for pair in pairs:
            if fault := self._fault_in(inputs, pair, is_enlarged):
                if complaint is not None and comparer.is_for_own_check(pair.name):
                    self._require_own_check_to_fit(inputs, expected)
                    fault = f"{comparer.own_check_name}: {complaint}"
                raise Violation(None, fault)

    @functools.cached_property
    def _usual_pairing(self) -> Pairing:
        return self._checker.first_pairing()

    @functools.cached_property
    def _usual(self) -> dict[str, Usual]:
        first, comparer, usual = self._checker.first, self._comparer, {}
        for pair in self._usual_pairing.pairs:
            rms, error = tolerances.scale_of(pair.expected), 0.0
            is_derived = comparer.tolerances.is_derived(pair.name)
            if comparer.is_for_own_check(pair.name) or not is_derived:
                error = tolerances.distance(pair.actual, pair.expected)
            error = error if error < ANOTHER_ANSWER else 0.0
            usual[pair.name] = Usual(
                rms, median_size(pair.expected), error, *self._non_finite(first, pair)
            )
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

    def _fault_in(self, inputs: InputSet, pair: Pair, is_enlarged: bool) -> str | None:
        if not is_inexact(pair.expected):
            tolerance = self._comparer.tolerances.of(inputs, pair)
            return fault_in_integers(self._results, inputs, pair, tolerance)
        if self._meets_declaration(inputs, pair):
            return None
        output = FloatOutput(self._results, inputs, pair, self._usual[pair.name])
        return output.fault(is_enlarged, self._is_lenient)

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
        moved = self._results.jittered(inputs, self._results.jitter(jitter_size(inputs)))
        with contextlib.suppress(KeyError):
            if moved and not pair_up(moved.whole, expected, convert=True).misfits:
                return
        raise OutOfDomain

    def _require_own_check_to_fit(self, inputs: InputSet, expected: OutputMap) -> None:
        """Raise OutOfDomain if the own check rejects the exact answer, or another random one."""
        rounded = {}
        for pair in leaves(expected).values():
            if (
                is_inexact(pair.expected)
                and (exact := self._results.exact(inputs, pair)) is not None
            ):
                rounded[id(pair.expected)] = exact.to(pair.expected.dtype)
        runs = (self._checker.reference.run(inputs.arguments, seed) for seed in _OTHER_SEEDS)
        redrawn = ({name: run.whole[name] for name in expected} for run in runs)
        for answer in itertools.chain([clone(expected, rounded)], redrawn):
            if self._comparer.complaint_of_own_check(inputs, answer) is not None:
                raise OutOfDomain
