"""The variation with NaN in the elements that the reference does not read, such as padding."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch

from pytest_kernopt.backends.device import synchronize
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.checks.values.variation import Input, OutOfDomain, Variation
from pytest_kernopt.harness.tensors.cloning import tensors_in
from pytest_kernopt.harness.tensors.pairing import pair_up
from pytest_kernopt.harness.tensors.tolerances import is_close

_KIND = "NaN where the reference does not read"
_CAUSE = "padding that is loaded and multiplied by zero. Mask the load"
# An element that still changes nothing when it is this far off is not merely clamped.
_FAR = 1000.0


def with_nan(inputs: Sequence[Input], checker: Checker) -> Iterator[Variation]:
    """Yield a variation for each tensor of floats. It is dropped if all of that is read."""
    floats = [given for given in inputs if given.tensor.is_floating_point()]
    floats = [given for given in floats if given.tensor.itemsize > 1 and not given.two_values]
    unread = functools.cache(lambda: _without_gradient(floats, checker))

    def change(tensor: torch.Tensor, given: Input) -> None:
        mask = unread().get(given.name)
        if mask is None or mask.shape != tensor.shape or not _is_ignored(given, mask, checker):
            raise OutOfDomain
        tensor.masked_fill_(mask, torch.nan)

    for given in floats:
        yield Variation(_KIND, _CAUSE, change, [given], is_single=True)


def _without_gradient(inputs: Sequence[Input], checker: Checker) -> dict[str, torch.Tensor]:
    """Return masks of the elements with no gradient, for the tensors that have some of both."""
    reference, original = checker.reference, checker.first.arguments
    written = checker.reference_results.of(checker.first).written
    try:
        with reference.running("the reference's gradient"), torch.enable_grad():
            roots = [original.tensors[given.name].detach().requires_grad_() for given in inputs]
            # The reference may write to its arguments, which autograd forbids for a leaf.
            copies = {given.name: root.clone() for given, root in zip(inputs, roots, strict=True)}
            arguments = original.copy(copies)
            results = [reference.call(arguments), [arguments.mutable[name] for name in written]]
            outputs = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
            weights = [torch.rand_like(output) + 1 for output in outputs]
            gradients = torch.autograd.grad(outputs, roots, weights, allow_unused=True)
    except SetupError:
        synchronize(checker.runtime.device)
        return {}
    masks = {
        given.name: gradient == 0
        for given, gradient in zip(inputs, gradients, strict=True)
        if gradient is not None
    }
    return {name: mask for name, mask in masks.items() if mask.any() and not mask.all()}


def _is_ignored(given: Input, mask: torch.Tensor, checker: Checker) -> bool:
    """Return whether no value in these elements changes the result.

    An element also has no gradient if it is below a threshold, or is not the largest.
    """
    expected = checker.reference_results.expected(checker.first)
    with contextlib.suppress(SetupError, KeyError):
        for value in (_FAR, -_FAR):
            tensor = given.tensor.masked_fill(mask, value)
            result = checker.reference.run(checker.first.arguments.copy({given.name: tensor}))
            pairing = pair_up(result.whole, expected, convert=False)
            if not pairing.has_same_form or not all(map(is_close, pairing.pairs)):
                return False
        return True
    return False
