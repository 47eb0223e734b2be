"""Other incoming gradients and weights than the first, and the verdict on the gradients for them.

Their terms may cancel where the first's do not, so only a gross error counts.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.core.errors import SetupError, TooLarge
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.backward import Tensors, can_have_gradient
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import varies
from pytest_kernopt.harness.tensors.cloning import snapshot
from pytest_kernopt.harness.tensors.compare import agree, count_non_finite, describe
from pytest_kernopt.harness.tensors.pairing import OUTPUT, Gradients, Pair, pair_up

# No element of an incoming gradient is larger than those of a random one.
_MOST_DEVIATIONS = 3.0
_SHARE, _SHARE_IN_HALF = 0.01, 0.05
_TIMES_USUAL = 4
# Fewer values, such as one scale, hide no axis.
_FEWEST_FOR_A_CONSTANT = 2


def following(output: torch.Tensor, random: torch.Tensor) -> torch.Tensor:
    """Return an incoming gradient that is half the output and half random."""
    if output.is_complex() or output.shape != random.shape:
        return random
    scaled = output.detach().float().nan_to_num(0, 0, 0).div_(tolerances.scale_of(output) or 1)
    scaled.clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS).add_(random.float()).mul_(0.5**0.5)
    return scaled.to(random.dtype).contiguous()


def for_constants(tensors: Tensors) -> Tensors:
    """Return unequal values of the same sign for those of these tensors that hold only one."""
    changed = {}
    for name, tensor in tensors.items():
        is_dense = can_have_gradient(tensor) and tensor.is_contiguous()
        if is_dense and tensor.numel() >= _FEWEST_FOR_A_CONSTANT and not varies(tensor):
            values, generator = tensor.detach(), torch.Generator(tensor.device).manual_seed(0)
            random = torch.empty_like(values).uniform_(generator=generator)
            changed[name] = values * (random + 0.5) if values.any() else random / 4
    return changed


@contextlib.contextmanager
def assigned_to(sides: Sequence[Tensors], values: Tensors) -> Iterator[None]:
    """Give each side's parameters these values in a block."""
    parameters = {side[name]: name for side in sides for name in values}
    originals = {parameter: parameter.detach().clone() for parameter in parameters}
    try:
        for parameter, name in parameters.items():
            parameter.detach().copy_(values[name])
        yield
    finally:
        with contextlib.suppress(RuntimeError):  # A fault on the GPU has an error of its own.
            for parameter, original in originals.items():
                parameter.detach().copy_(original)


def judge(checker: Checker, arguments: Arguments, gradients: Gradients) -> None:
    """Raise a Violation if the gradients for these arguments are far from the reference's."""
    inputs, results = InputSet(arguments, 0), checker.reference_results
    result = {OUTPUT: snapshot(gradients)}
    try:
        with checker.reference.on_other_values():
            expected = results.expected(inputs)
    except SetupError as error:
        if isinstance(error, TooLarge) or not still_works(checker.runtime.device):
            raise
        return  # They lie outside the reference's domain.
    pairs = pair_up(result, expected, convert=True).pairs
    checker.options.mask_dont_care(arguments, pairs, is_whole=False)
    first = checker.first
    usual = pair_up(checker.accepted(first), results.expected(first), convert=True).pairs
    try:
        for pair, usual_pair in zip(pairs, usual, strict=True):
            tolerance = checker.comparer.tolerances.of(first, usual_pair)
            if count_non_finite(pair) or _is_far_off(checker, inputs, pair, usual_pair, tolerance):
                raise Violation(None, describe(pair, tolerance))
    finally:
        results.forget_float64()


def _is_far_off(
    checker: Checker, inputs: InputSet, pair: Pair, usual: Pair, tolerance: Tolerance
) -> bool:
    if checker.comparer.is_for_own_check(pair.name) or agree(pair.actual, pair.expected, tolerance):
        return False
    # A gradient that has cancelled to nothing is held to its usual size.
    size = max(tolerances.scale_of(pair.expected), tolerances.scale_of(usual.expected))
    share = _SHARE_IN_HALF if pair.precision.itemsize <= 2 else _SHARE
    allowed = size * max(share, _TIMES_USUAL * tolerances.distance(usual.actual, usual.expected))
    if tolerances.error(pair.actual, pair.expected) <= allowed:
        return False
    if (exact := checker.reference_results.exact(inputs, pair)) is None:
        return True
    own = tolerances.error(pair.expected, exact)
    if tolerances.is_zero_but_for_rounding(pair.expected, exact):
        allowed = max(allowed, tolerances.TIMES_REFERENCE_ERROR * own)
    return tolerances.error(pair.actual, exact) > allowed + min(own, size)
