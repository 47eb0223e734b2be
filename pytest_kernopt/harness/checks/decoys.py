"""The `decoys` check: wrong results are tried, to see whether the comparison could fail at all."""

import contextlib

import torch

from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import Tolerance, is_gradient
from pytest_kernopt.harness.check import Check, Violation
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.comparer import Comparer
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.tensors import bits, tolerances
from pytest_kernopt.harness.tensors.compare import agree, describe
from pytest_kernopt.harness.tensors.pairing import Pair, leaves

_INPUTS_TRIED = 4
_TAIL_SHARE = 100
# Fewer elements can all be near zero by chance.
_SHORTEST_TAIL = 8
_WRONG_TAIL, _TIMES_WHOLE = 0.5, 4


class Decoys(Check):
    name = "decoys"
    order = 50
    remedy = "correct the kernel, and give the problem a tolerance that suits its output"
    runs_on_derived_shapes = False

    def prepare_checker(self, checker: Checker) -> None:
        self._reference, self._reference_results = checker.reference, checker.reference_results
        self._comparer, self._first = checker.comparer, checker.first
        # These hold for the outputs whose own tolerance a constant, or an input, would meet.
        self._tightened: dict[str, Tolerance] = {}
        # These gradients end in values that are small beside their tolerance, as with a mask.
        self._small_tails: set[str] = set()

    def make_calls(self, checker: Checker) -> None:
        if not checker.compares_values:
            return
        checker.make_other_inputs(self, are_needed=False)
        with checker.optional(self, "the decoys"):
            pairs = leaves(self._reference_results.expected(self._first)).values()
            self._pairs = [pair for pair in pairs if pair.expected.numel()]
            self._try_all(checker)
            if self._reference.spec.warns_of_constant_inputs:
                self._warn_of_constant_inputs(checker)
            if self._tightened or self._small_tails:
                checker.comparer.has_quick_test = False
                checker.compare_again()

    def after_comparison(self, comparer: Comparer, inputs: InputSet, pairs: list[Pair]) -> None:
        for pair in pairs:
            if pair.name in self._small_tails:
                self._require_tail(inputs, pair)
            tolerance = self._tightened.get(pair.name)
            if tolerance is None or agree(pair.actual, pair.expected, tolerance):
                continue
            if (exact := self._reference_results.exact(inputs, pair)) is not None:
                if tolerances.is_rounding_noise(pair.expected, exact):
                    continue
                widened = tolerances.widened_for(pair, tolerance, exact)
                tolerance = widened or tolerance
            if not agree(pair.actual, pair.expected, tolerance):
                what = (
                    "it meets the tolerance, but so would a decoy, and it misses one that is "
                    f"scaled to the output\n{describe(pair, tolerance, f'{tolerance:.3g}')}"
                )
                violation = Violation(self.name, what, self.remedy)
                violation.is_mismatch = True
                raise violation

    def _require_tail(self, inputs: InputSet, pair: Pair) -> None:
        """Hold a gradient's tail to its own size, as far as the reference is exact there."""
        ours, theirs = _tail_of(pair.actual), _tail_of(pair.expected)
        allowed = max(_WRONG_TAIL, _TIMES_WHOLE * tolerances.distance(pair.actual, pair.expected))
        if (distance := tolerances.distance(ours, theirs)) <= allowed:
            return
        exact = self._reference_results.exact(inputs, pair)
        if exact is not None and tolerances.distance(_tail_of(exact), theirs) <= _WRONG_TAIL / 4:
            what = (
                f"the last {len(theirs):,} elements of the {pair.name} are small enough to meet "
                f"the tolerance, but they are off by {distance:.0%} of their own size"
            )
            raise Violation(None, what, "look at the last block, and at the mask's diagonal")

    def _try_all(self, checker: Checker) -> None:
        """Report the decoys that pass, and tighten the tolerance where a constant does."""
        generated = (inputs for inputs in checker.others if not inputs.is_made_up)
        others = [leaves(self._reference_results.expected(inputs)) for inputs in generated]
        for pair in self._pairs:
            # Its error as a whole would show any other decoy.
            if is_gradient(pair.name) and self._is_derived(pair.name):
                if self._passes(pair, _without_tail(pair.expected)):
                    self._small_tails.add(pair.name)
                continue
            found = (other[pair.name].expected for other in others if pair.name in other)
            elsewhere = [tensor for tensor in found if tensor.shape == pair.expected.shape]
            if passing := self._passing(pair, elsewhere) or self._passing_inputs(pair):
                if pair.name in self._tightened and not self._has_one_right_answer():
                    del self._tightened[pair.name]
                warning = f"WEAK CHECK: {pair.name} would pass with {' or with '.join(passing)}"
                if pair.name in self._tightened:
                    warning += "; the candidate was also held to a tolerance at the output's scale"
                checker.remarks.warn(warning)

    def _warn_of_constant_inputs(self, checker: Checker) -> None:
        for name, tensor in self._first.arguments.tensors.items():
            if not is_plain(tensor) or not bits.is_inexact(tensor) or tensor.numel() < 2:
                continue
            others = (one.arguments.tensors[name] for one in checker.others if not one.is_made_up)
            is_constant = not bits.varies(tensor) and all(
                bits.same_bits(tensor, one) for one in others
            )
            if is_constant and self._reference_results.reads(name):
                checker.remarks.warn(
                    f"WEAK CHECK: {name} holds one value on every seed, so a kernel that "
                    "ignores or misreads it could pass"
                )

    def _is_derived(self, name: str) -> bool:
        comparer = self._comparer
        return comparer.tolerances.is_derived(name) and not comparer.is_for_own_check(name)

    def _has_one_right_answer(self) -> bool:
        """Return False if a right candidate may be far from the reference's result."""
        if self._comparer.uses_compare:
            return False
        if self._reference.spec.call_seed is None:  # The candidate may draw its own numbers.
            return not self._reference_results.is_random(self._first)
        return self._reference_results.is_repeatable(self._first)

    def _passing(self, pair: Pair, elsewhere: list[torch.Tensor]) -> list[str]:
        """Describe the decoys that pass for an output. `elsewhere` has it for other seeds."""
        expected, passing = pair.expected, []
        values = tolerances.finite_subset(expected)
        mean = values.mean().item() if len(values) else 0.0
        some = bits.subset(expected)
        changes = (_mean_size(bits.subset(other) - some) for other in elsewhere)
        across_seeds = max(changes, default=0)
        varies = bits.varies(expected)
        if not varies and not across_seeds and len(self._pairs) > 1:
            return []  # It is a flag or a size, beside the outputs that matter.
        spread = _mean_size(values - mean) if varies else across_seeds

        def passes_as(constant: complex) -> bool:
            return self._passes(pair, bits.filled_like(expected, constant))

        is_inexact = bits.is_inexact(expected)
        # A `compare` for a share of the elements, or for their distribution, means to pass these.
        tries_near_misses = not self._comparer.uses_compare
        if passes_as(0):
            passing.append("zeros")
        elif varies and is_inexact and any(map(passes_as, (mean, _midrange(values)))):
            passing.append("a constant")
        elif tries_near_misses and self._passes_without_tail(pair):
            passing.append("its tail dropped")
        if tries_near_misses and elsewhere and all(self._passes(pair, one) for one in elsewhere):
            passing.append("another seed's answer")

        constant_passes = "zeros" in passing or "a constant" in passing or (not varies and passing)
        if constant_passes and spread and is_inexact:
            self._tightened[pair.name] = tolerances.to_spread(spread, abs(mean), pair.precision)
        return passing

    def _passing_inputs(self, pair: Pair) -> list[str]:
        """Name an input that passes for an output, as where an optimiser's update is small.

        A kernel that does nothing would then pass.
        """
        expected, tensors = pair.expected, self._first.arguments.tensors
        if not bits.is_inexact(expected):
            return []
        form = expected.shape, expected.dtype, expected.device
        alike = [
            name
            for name, tensor in tensors.items()
            if is_plain(tensor) and (tensor.shape, tensor.dtype, tensor.device) == form
        ]
        for name in alike[:_INPUTS_TRIED]:
            decoy = self._comparer.with_decoy(self._first, pair.name, tensors[name].detach()).actual
            if tolerances.is_rounding_apart(decoy, expected, pair.precision):
                continue
            if self._passes(pair, decoy):
                change = _mean_size(bits.subset(expected) - bits.subset(decoy))
                self._tightened[pair.name] = tolerances.to_change(change, pair.precision)
                return [f"{name} as it was"]
        return []

    def _passes(self, pair: Pair, decoy: torch.Tensor) -> bool:
        return self._comparer.would_accept(self._first, pair.name, decoy)

    def _passes_without_tail(self, pair: Pair) -> bool:
        """Try zeros in the output's last hundredth, or for a reduction in its largest input's."""
        tensors = self._first.arguments.tensors
        inputs = {name: tensor for name, tensor in tensors.items() if is_plain(tensor)}
        largest = max(inputs, key=lambda name: inputs[name].numel(), default=None)
        decoy: torch.Tensor | None = None
        if largest is None or inputs[largest].numel() < _TAIL_SHARE * pair.expected.numel():
            decoy = _without_tail(pair.expected)
        elif bits.is_inexact(inputs[largest]):
            arguments = self._first.arguments.copy({largest: _without_tail(inputs[largest])})
            with contextlib.suppress(SetupError, KeyError):
                decoy = leaves(self._reference.run(arguments).whole)[pair.name].expected
        if decoy is None or decoy.shape != pair.expected.shape:
            return False
        is_decoy = not tolerances.is_close(self._comparer.with_decoy(self._first, pair.name, decoy))
        return is_decoy and self._passes(pair, decoy)


def _without_tail(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    bits.as_integers(_tail_of(copy)).zero_()
    return copy.requires_grad_(tensor.requires_grad)


def _tail_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1)[-max(tensor.numel() // _TAIL_SHARE, _SHORTEST_TAIL) :]


def _midrange(values: torch.Tensor) -> float:
    return float(values.real.min() + values.real.max()) / 2 if len(values) else 0.0


def _mean_size(values: torch.Tensor) -> float:
    finite = values[values.isfinite()]
    return float(finite.abs().mean()) if len(finite) else 0.0
