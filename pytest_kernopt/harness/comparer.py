"""The comparison of a result with the reference's: its form first, then its values."""

import re
import weakref
from collections.abc import Sequence

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import Tolerance, is_gradient
from pytest_kernopt.harness.check import Check, Violation
from pytest_kernopt.harness.comparisons.calling import complaint_of
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.reference_results import ReferenceResults
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import PACKED_FP4, is_inexact, same_bits
from pytest_kernopt.harness.tensors.cloning import clone, tensors_in
from pytest_kernopt.harness.tensors.compare import EXACT, Interval, agree, describe
from pytest_kernopt.harness.tensors.pairing import (
    OUTPUT,
    Gradients,
    OutputMap,
    Pair,
    Pairing,
    leaves,
    pair_up,
)

# Files with outputs in place were written for this, where they declare only atol or rtol.
_FLOAT32_IN_PLACE = Tolerance(1e-4, 1e-3)


class OutputTolerances:
    """The tolerance of each output: the declared one, or else the default of its dtype."""

    def __init__(self, reference_results: ReferenceResults, declared: Tolerance) -> None:
        self.declared = declared
        self._reference_results = reference_results
        self._chosen = weakref.WeakKeyDictionary[InputSet, dict[str, tuple[Tolerance, str]]]()

    def of(self, inputs: InputSet, pair: Pair) -> Tolerance:
        """Return the tolerance for this output on these inputs."""
        chosen = self._chosen.setdefault(inputs, {})
        if pair.name not in chosen:
            chosen[pair.name] = self._choose(inputs, pair)
        return chosen[pair.name][0]

    def is_derived(self, name: str) -> bool:
        """Return whether an output is held to what rounding explains, and to no given figure."""
        return False

    def in_words(self, inputs: InputSet) -> dict[str, str]:
        """Return a description of each tolerance that was chosen for these inputs, by output."""
        return {name: words for name, (_, words) in self._chosen.get(inputs, {}).items()}

    def differences(self, inputs: InputSet, pair: Pair) -> list[str]:
        """Return the lines that describe a mismatch, or none if the pair agrees."""
        if agree(pair.actual, pair.expected, self.of(inputs, pair)):
            return []
        return self._describe_mismatch(inputs, pair)

    def _describe_mismatch(self, inputs: InputSet, pair: Pair) -> list[str]:
        return [describe(pair, *self._chosen[inputs][pair.name]), *_untouched(inputs, pair)]

    def details(self, inputs: InputSet, pair: Pair) -> list[str]:
        """Return details for a complaint of an own check, whose tolerance is unknown."""
        tolerance, _ = self._choose(inputs, pair)
        return [] if agree(pair.actual, pair.expected, tolerance) else [describe(pair, tolerance)]

    def _choose(self, inputs: InputSet, pair: Pair) -> tuple[Tolerance, str]:
        default = tolerances.default(pair.precision)
        if default == EXACT:
            return self._for_integers(inputs, pair)
        if not (declared := self.declared.of(pair.name)).given:
            return default, f"{default}, the dtype's default, as the tolerance check is off"
        if inputs.outputs and pair.precision == torch.float32:
            default = _FLOAT32_IN_PLACE
        return declared.over(default), str(declared.over(default))

    def _for_integers(self, inputs: InputSet, pair: Pair) -> tuple[Tolerance, str]:
        """Apply a declared atol to quantised values, but not to indices that come with floats."""
        others = leaves(self._reference_results.expected(inputs)).values()
        has_floats = any(is_inexact(other.expected) for other in others)
        is_named = pair.name in dict(self.declared.by_output)
        is_meant = is_named or pair.expected.itemsize == 1 or not has_floats
        steps = int(min(self.declared.of(pair.name).atol or 0, 2**53))
        if steps and is_meant and pair.precision not in (torch.bool, PACKED_FP4):
            return Tolerance(steps, 0.0), f"a difference of {steps}"
        return EXACT, "no difference"


def _untouched(inputs: InputSet, pair: Pair) -> list[str]:
    """Return a hint if either side left the argument that holds this output as it was."""
    if (before := inputs.arguments.tensors.get(pair.name)) is None:
        return []
    if same_bits(pair.actual, before):
        return [f"  the candidate left {pair.name} as it was: did its kernel run?"]
    if same_bits(pair.expected, before):
        return [f"  the reference leaves {pair.name} as it was. If it is scratch: dont_care"]
    return []


class Comparer:
    """The comparison of one case's results, by tolerance or by an own check.

    An own check is a `compare` function, or else the problem's check_implementation.
    """

    def __init__(self, reference_results: ReferenceResults, checks: Sequence[Check]) -> None:
        self._reference_results = reference_results
        self._reference, self._options = reference_results.reference, reference_results.options
        self._checks = checks
        spec, options = self._reference.spec, self._options
        declared = options.tolerance.over(spec.tolerance)
        self.tolerances = OutputTolerances(
            reference_results, declared if spec.forward else declared.for_outputs()
        )
        self.uses_compare = options.compare is not None or bool(
            spec.forward and options.gradient_compares
        )
        replaces_verify = options.tolerance.for_outputs().given
        self.uses_own_check = self.uses_compare or (spec.verify is not None and not replaces_verify)
        self.own_check_name = "compare" if self.uses_compare else spec.verify_name
        # A check clears this once a result within tolerance may still fail.
        self.has_quick_test = True
        self._intervals = weakref.WeakKeyDictionary[InputSet, dict[str, Interval]]()

    def can_compare_again(self, inputs: InputSet) -> bool:
        """Return whether a later call on these inputs can be held to the same result."""
        return self.uses_own_check or self._reference_results.is_repeatable(inputs)

    def is_plainly_right(self, inputs: InputSet, result: OutputMap) -> bool:
        """Test a result quickly, with none of the problem's code. If it fails, ask `compare`."""
        if not self.has_quick_test:
            return False
        if inputs not in self._intervals:
            expected = self._reference_results.expected(inputs, tuple(result))
            pairs = leaves(expected).values() if all(map(Interval.suits, expected.values())) else ()
            self._intervals[inputs] = {
                pair.name: Interval(pair.expected, self._plain_tolerance(inputs, pair))
                for pair in pairs
            }
        if intervals := self._intervals[inputs]:
            return all(interval.holds(result[name]) for name, interval in intervals.items())
        expected = self._reference_results.expected(inputs, tuple(result))
        pairing = pair_up(result, expected, convert=False)
        return pairing.has_same_form and all(
            agree(pair.actual, pair.expected, self._plain_tolerance(inputs, pair))
            for pair in pairing.pairs
        )

    def compare(self, inputs: InputSet, result: OutputMap) -> None:
        """Raise a Violation unless the result is right. It may be written to."""
        try:
            self._compare(inputs, result)
        finally:
            self._reference_results.forget_float64()

    def _compare(self, inputs: InputSet, result: OutputMap) -> None:
        expected = self._reference_results.expected(inputs, tuple(result))
        if not expected and result.get(OUTPUT) is not None:
            raise SetupError(
                "the reference returned None and changed no input, so there is nothing to compare "
                "with. Does it return its output?"
            )
        for check in self._checks:
            check.before_comparison(self, inputs, result, expected)
        pairing = self.pair(inputs, result, expected, convert=True)
        if not self.uses_own_check and (faults := pairing.misfits + pairing.unequal):
            raise Violation(None, "\n".join(faults))
        pairs = pairing.pairs
        self._refuse_unknown_outputs(expected)
        self._options.mask_dont_care(inputs.arguments, pairs)
        if isinstance(gradients := result.get(OUTPUT), Gradients):
            self._refuse_none(inputs, [pair for pair in pairs if pair.name in gradients.missing])
        if self.uses_own_check:
            self._ask_own_check(inputs, result, pairs)
        held = [pair for pair in pairs if not self.is_for_own_check(pair.name)]
        if lines := [line for pair in held for line in self.tolerances.differences(inputs, pair)]:
            raise Violation(None, "\n".join(lines))
        for check in self._checks:
            check.after_comparison(self, inputs, pairs)

    def pair(
        self, inputs: InputSet, result: OutputMap, expected: OutputMap, convert: bool
    ) -> Pairing:
        """Pair the parts of a result with the reference's, as `pair_up` does."""
        # Some tasks compute their reference in float64, and leave the dtype to their own check.
        is_tasks_own = self.uses_own_check and not self.uses_compare
        tensors = inputs.arguments.tensors.values() if is_tasks_own else ()
        return pair_up(result, expected, convert, {tensor.dtype for tensor in tensors})

    def with_decoy(self, inputs: InputSet, name: str, decoy: torch.Tensor) -> Pair:
        """Return the named output's pair, with `decoy` in place of the candidate's tensor."""
        pair = leaves(self._reference_results.expected(inputs))[name]._replace(actual=decoy)
        if self._options.dont_care is not None or self.is_for_own_check(name):
            pair = pair._replace(actual=decoy.clone(memory_format=torch.contiguous_format))
            self._options.mask_dont_care(inputs.arguments, [pair], is_whole=False)
        return pair

    def would_accept(self, inputs: InputSet, name: str, decoy: torch.Tensor) -> bool:
        """Return whether the right result would pass with `decoy` in place of the named output."""
        expected = self._reference_results.expected(inputs)
        pair = self.with_decoy(inputs, name, decoy)
        if not self.is_for_own_check(name):
            return agree(pair.actual, pair.expected, self.tolerances.of(inputs, pair))
        if not any(pair.expected is tensor for tensor in tensors_in(expected)):
            return False  # It is a number or an array, which cannot be swapped.
        result = clone(expected, {id(pair.expected): pair.actual})
        return self.complaint_of_own_check(inputs, result) is None

    def complaint_of_own_check(self, inputs: InputSet, result: OutputMap) -> str | None:
        """Return what the own check has against this result, or None. Raising counts against it."""
        try:
            return self._complaint(inputs, result)
        except SetupError as error:
            return f"it raised {error.__cause__ or error!r}"

    def is_for_own_check(self, name: str) -> bool:
        """Return whether the own check judges the output of this name."""
        if is_gradient(name):
            return name in self._options.gradient_compares
        if self.uses_compare and OUTPUT not in self._first_expected():
            return True  # With nothing returned, the arguments are the result.
        return self.uses_own_check and re.split(r"[\[.]", name)[0] == OUTPUT

    def tolerances_used(self, inputs: InputSet) -> dict[str, str]:
        """Return what each output was held to on these inputs, in words."""
        used = self.tolerances.in_words(inputs)
        own = self._options.gradient_compares if self._reference.spec.forward else [OUTPUT]
        return {**dict.fromkeys(own, self.own_check_name), **used} if self.uses_own_check else used

    def _plain_tolerance(self, inputs: InputSet, pair: Pair) -> Tolerance:
        if self.is_for_own_check(pair.name):
            return tolerances.at_scale(pair.expected, pair.precision)
        return self.tolerances.of(inputs, pair)

    def _first_expected(self) -> OutputMap:
        return self._reference_results.expected(self._reference.first)

    def _refuse_unknown_outputs(self, expected: OutputMap) -> None:
        for name, _ in self.tolerances.declared.by_output:
            if name not in (outputs := leaves(expected)):
                raise SetupError(
                    f"atol or rtol is given for {name!r:.60}, and the outputs are: "
                    f"{', '.join(outputs)}. Make it a dict by those names."
                )

    def _refuse_none(self, inputs: InputSet, missing: list[Pair]) -> None:
        """Fail gradients that are None, whatever the tolerance, unless the reference's are zero."""
        for pair in missing:
            if (pair.actual == pair.expected).all():
                continue
            exact = self._reference_results.exact(inputs, pair)
            if exact is None or not tolerances.is_zero_but_for_rounding(pair.expected, exact):
                raise Violation(
                    None,
                    f"the {pair.name} is None, and the reference's is not zero",
                    "return it from backward, and look for a detach() or a kernel outside the "
                    f'autograd.Function. If none is meant: dont_care={{"{pair.name}": ...}}',
                )

    def _complaint(self, inputs: InputSet, result: OutputMap) -> str | None:
        expected = self._reference_results.expected(inputs, tuple(result))
        if not self.uses_compare:
            outputs = result.get(OUTPUT), expected.get(OUTPUT)
            return self._reference.complaint(inputs.arguments, *outputs)
        with self._reference.running("compare"):
            given = inputs.arguments.copy().inputs
            if self._options.compare is not None:
                return complaint_of(self._options.compare, result, clone(expected), given)
            for name, compare in self._options.gradient_compares.items():
                ours, theirs = ({OUTPUT: side[OUTPUT][name]} for side in (result, expected))
                if (complaint := complaint_of(compare, ours, clone(theirs), given)) is not None:
                    return f"{name}: {complaint}"
        return None

    def _ask_own_check(self, inputs: InputSet, result: OutputMap, pairs: list[Pair]) -> None:
        def details() -> list[str]:
            return [fault for pair in pairs for fault in self.tolerances.details(inputs, pair)]

        try:
            complaint = self._complaint(inputs, result)
        except SetupError as error:
            if not still_works(self._reference.runtime.device):
                what = f"{self.own_check_name} faults on the GPU with this output"
                raise Violation(None, what, "look for a wrong or unwritten index") from None
            # Such checks often trip over a bad output; only a sound one clears the candidate.
            if error.__cause__ is None or not (faults := details()):
                raise
            said = f"{self.own_check_name} raised {error.__cause__!r}"
            raise Violation(None, "\n".join([said, *faults])) from None
        if complaint is not None:
            # Where several answers are right, the elements that differ say nothing.
            more = [] if self.uses_compare else details()
            raise Violation(None, "\n".join([f"{self.own_check_name}: {complaint}", *more]))
