"""The reference's results for each set of inputs, and what further runs of it tell."""

from __future__ import annotations

import weakref

import numpy as np
import torch

from pytest_kernopt.backends.device import synchronize
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.harness.options import CheckOptions
from pytest_kernopt.harness.reference import InputSet, ReferenceResult, ReferenceRunner
from pytest_kernopt.harness.tensors import poison, tolerances
from pytest_kernopt.harness.tensors.bits import is_inexact, tensor_of, writable
from pytest_kernopt.harness.tensors.compare import count_non_finite
from pytest_kernopt.harness.tensors.jitter import Jitter
from pytest_kernopt.harness.tensors.pairing import (
    OUTPUT,
    Gradients,
    OutputMap,
    Pair,
    leaves,
    pair_up,
)


class ReferenceResults:
    """The reference's result for each set of inputs, and what further runs tell about it."""

    def __init__(self, reference: ReferenceRunner, options: CheckOptions) -> None:
        self.reference = reference
        self.options = options
        self._results = weakref.WeakKeyDictionary[InputSet, ReferenceResult]()
        self._is_read: dict[str, bool] = {}
        self._in_float64: dict[InputSet, ReferenceResult | None] = {}

    def of(self, inputs: InputSet) -> ReferenceResult:
        """Return the reference's result for these inputs, which is computed once."""
        if inputs not in self._results:
            self._results[inputs] = self.reference.run(inputs.arguments)
        return self._results[inputs]

    def expected(self, inputs: InputSet, also: tuple[str, ...] = ()) -> OutputMap:
        """Return what is compared: the returned value, and the arguments that are results.

        `also` names further arguments, which count if the reference writes to them.
        """
        result, outputs = self.of(inputs), inputs.outputs
        if outputs and outputs == result.untouched_outputs:
            raise SetupError(
                f"the reference wrote to no output ({', '.join(outputs)}), so there is "
                f"nothing to compare with. It must write in place, as in "
                f"{outputs[0]}.copy_(...); what it returns is ignored."
            )
        if result.returned is None and not outputs:
            return result.written
        names = (*outputs, *self.options.in_place_names(inputs.arguments), *also)
        written = {name: result.written[name] for name in names if name in result.written}
        return written if outputs else {OUTPUT: result.returned, **written}

    def exact(self, inputs: InputSet, pair: Pair) -> torch.Tensor | None:
        """Return an output as computed in float64, or None if it is no more exact there."""
        values = self.part_of(self.in_float64(inputs), inputs, pair)
        if values is None:
            return None
        is_wider = values.itemsize > pair.expected.itemsize
        return values if is_wider or pair.precision != pair.expected.dtype else None

    def in_float64(self, inputs: InputSet) -> ReferenceResult | None:
        """Return the result in float64, if there is one. It is kept until `forget_float64`."""
        if inputs not in self._in_float64:
            self.forget_float64()
            self._in_float64[inputs] = self._run_in_float64(inputs, None)
        return self._in_float64[inputs]

    def forget_float64(self) -> None:
        """Free the result in float64, which is large."""
        self._in_float64.clear()

    def jitter(self, size: float) -> Jitter:
        """Return a source of relative changes of this size, for `jittered`."""
        tips_zeros = self.reference.spec.forward is not None
        return Jitter(size, self.reference.first.arguments.tensors, tips_zeros)

    def jittered(self, inputs: InputSet, jitter: Jitter) -> ReferenceResult | None:
        """Return the result for inputs that are moved a little, in float64 if the reference can.

        It shows how far a rounding anywhere inside can move the result.
        """
        arguments = inputs.arguments
        if self.in_float64(inputs) is not None:
            return self._run_in_float64(inputs, jitter)
        suited = {name: one for name, one in arguments.tensors.items() if jitter.moves(name)}
        try:
            with self.reference.on_other_values(), memory.shortage_as_too_large("the reference"):
                moved = {name: jitter.rounded(name, tensor) for name, tensor in suited.items()}
                return self.reference.run(arguments.copy(moved))
        except SetupError:
            synchronize(self.reference.runtime.device)
            return None

    def part_of(
        self, result: ReferenceResult | None, inputs: InputSet, pair: Pair
    ) -> torch.Tensor | None:
        """Return what another run has in the place of this pair, if it has the same shape."""
        part = leaves(result.whole).get(pair.name) if result else None
        if part is None or part.expected.shape != pair.expected.shape:
            return None
        values = part.expected.to(pair.expected.device)
        if self.options.dont_care is not None:
            values = values.clone(memory_format=torch.contiguous_format)
            masked = pair._replace(actual=values)
            self.options.mask_dont_care(inputs.arguments, [masked], is_whole=False)
        return values

    def reads(self, name: str) -> bool:
        """Return whether the reference's result depends on what an argument holds."""
        if name not in self._is_read:
            self._is_read[name] = self._changes_with(name, self.reference.first)
        return self._is_read[name]

    def is_repeatable(self, inputs: InputSet) -> bool:
        """Return False for a reference that keeps a state, or draws numbers but not torch's."""
        return self._is_like_the_result(inputs, self.reference.run(inputs.arguments))

    def is_random(self, inputs: InputSet) -> bool:
        """Return whether the reference's result is another after another seed."""
        other = self.reference.run(inputs.arguments, seed_offset=1)
        return not self._is_like_the_result(inputs, other)

    def _run_in_float64(self, inputs: InputSet, jitter: Jitter | None) -> ReferenceResult | None:
        if (result := self.reference.run_in_float64(inputs.arguments, jitter)) is None:
            return None
        usual = self.of(inputs).returned
        if isinstance(usual, Gradients) and result.returned.missing != usual.missing:
            return None  # The widening has cut the graph, so its zeros are no exact values.
        names = self.of(inputs).written  # The other arguments would only take up memory.
        return ReferenceResult(result.returned, {name: result.written[name] for name in names})

    def _changes_with(self, name: str, inputs: InputSet) -> bool:
        value = inputs.arguments.mutable.get(name)
        is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
        if not is_array and not is_plain(inputs.arguments.tensors.get(name)):
            return True
        try:
            # Ordinary values go first, as on NaN a reference can assert, or never converge.
            for change in (_shift, _fill_with_nan):
                changed = inputs.arguments.copy()
                if is_array:
                    change(values := tensor_of(changed.mutable[name]))
                    changed.mutable[name][...] = values.numpy()
                else:
                    change(changed.tensors[name].detach())
                result = self.reference.run(changed)
                if not self._is_like_the_result(inputs, result):
                    # A reference that differs from itself tells only by the NaN that it passes on.
                    pairs = pair_up(result.whole, self.expected(inputs), convert=False).pairs
                    if any(map(count_non_finite, pairs)) or self.is_repeatable(inputs):
                        return True
        except (SetupError, KeyError):
            return True
        return False

    def _is_like_the_result(self, inputs: InputSet, other: ReferenceResult) -> bool:
        expected = self.expected(inputs, tuple(self.of(inputs).written))
        if not expected.keys() <= other.whole.keys():
            return False
        pairing = pair_up(other.whole, expected, convert=False)
        self.options.mask_dont_care(inputs.arguments, pairing.pairs, is_whole=False)
        return pairing.has_same_form and all(map(tolerances.is_close, pairing.pairs))


def _shift(tensor: torch.Tensor) -> None:
    """Change a tensor to other values that are still valid indices, or still probabilities."""
    if is_inexact(tensor) and tensor.itemsize > 1 and 0 not in tensor.stride():
        tensor.nan_to_num_().mul_(0.5).add_(0.25)
    else:
        writable(tensor).fill_(0 if writable(tensor).any() else 1)


def _fill_with_nan(tensor: torch.Tensor) -> None:
    if is_inexact(tensor):
        poison.fill(tensor, poison.NAN)
