"""The comparison for top-k, sort and argmax, where equal scores may come in any order."""

from collections.abc import Callable
from typing import Any

import torch

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import Allowance, Tolerance
from pytest_kernopt.harness.comparisons.calling import (
    Comparison,
    first_index,
    pairs_of,
    require_close,
)
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.cloning import tensors_in
from pytest_kernopt.harness.tensors.compare import EXACT
from pytest_kernopt.harness.tensors.pairing import Pair

_HOW_TO_NAME_SCORES = "Give the axis as dim=, or a function of the inputs as scores=."


def ties(
    dim: int | None = -1,
    *,
    scores: Callable[..., torch.Tensor] | None = None,
    ordered: bool = True,
    atol: Allowance = None,
    rtol: Allowance = None,
) -> Comparison:
    """Return a comparison that passes any indices whose scores are those of the reference's.

    The result holds the indices, alone or with values. No index may occur twice along `dim`.

    Args:
        dim: The axis of the scores that the indices point along, or None for all of them, flat.
        scores: A function of the inputs that gives the scores, which then tie if they are within a
            rounding. By default they are the first input, and tie only if they are equal.
        ordered: False if the results along `dim` may come in any order.
        atol: The absolute tolerance of the values that come with the indices.
        rtol: Their relative tolerance.
    """
    if dim is not None and type(dim) is not int:
        raise SetupError(f"dim is {dim!r:.60}. Call it with an axis, as in compare=compare.ties().")
    declared = Tolerance.checked(atol, rtol)

    def compare(actual: Any, expected: Any, /, *inputs: Any, **named: Any) -> None:
        given = tensors_in(scores(*inputs, **named) if scores else (inputs, named))
        if not given:
            raise SetupError(f"compare.ties finds no tensor of scores. {_HOW_TO_NAME_SCORES}")
        ranked = given[0].detach().flatten() if dim is None else given[0].detach()
        pairs = pairs_of(actual, expected)
        indices = _indices_among(pairs)
        chosen = _chosen_scores(indices, ranked, dim or 0)
        others = [pair for pair in pairs if pair is not indices]
        if not ordered:
            others = [_in_order(pair, chosen, dim or 0) for pair in others]
            chosen = _in_order(chosen, chosen, dim or 0)
        require_close(chosen, tolerances.two_steps(chosen) if scores else EXACT)
        for pair in others:
            require_close(pair, declared)

    return compare


def _indices_among(pairs: list[Pair]) -> Pair:
    """Return the last output of integers. Sorted integers come before their indices."""
    for pair in reversed(pairs):
        if pair.precision in (torch.int64, torch.int32, torch.int16, torch.uint32, torch.uint8):
            return pair
    raise SetupError("compare.ties needs an output of indices. Values alone have no ties.")


def _chosen_scores(indices: Pair, scores: torch.Tensor, dim: int) -> Pair:
    """Return the scores that each side's indices point to, or raise if those are not valid."""
    if not -scores.ndim <= dim < scores.ndim:
        raise SetupError(f"the scores have no axis {dim}. {_HOW_TO_NAME_SCORES}")
    got, want = (side.to(scores.device, torch.int64) for side in (indices.actual, indices.expected))
    if want.ndim == scores.ndim - 1:
        got, want = got.unsqueeze(dim), want.unsqueeze(dim)
    size, other_axes = scores.shape[dim], [*range(scores.ndim)]
    del other_axes[dim]
    fits = want.ndim == scores.ndim and all(want.shape[i] == scores.shape[i] for i in other_axes)
    if not fits or bool((want >= size).any()):
        raise SetupError(
            f"{indices.name}, of shape {list(indices.expected.shape)}, does not index scores of "
            f"shape {list(scores.shape)} along axis {dim}. {_HOW_TO_NAME_SCORES}"
        )
    # A negative index pads a row that has too few scores.
    if (wrong := (got >= size) | ((got < 0) & (got != want)) | ((want < 0) & (got != want))).any():
        at = first_index(wrong)
        raise AssertionError(f"{indices.name} has the index {int(got[at])} at {list(at)}")
    in_order = got.sort(dim).values
    later = in_order.narrow(dim, min(1, got.shape[dim]), max(0, got.shape[dim] - 1))
    if (twice := (in_order.diff(dim=dim) == 0) & (later >= 0)).any():
        index = int(later[first_index(twice)])
        raise AssertionError(f"{indices.name} has the index {index} twice along axis {dim}")
    comparable = scores.float() if scores.itemsize == 1 else scores
    ours, theirs = (comparable.gather(dim, side.clamp(min=0)) for side in (got, want))
    return Pair(f"the scores at {indices.name}", ours, theirs, comparable.dtype)


def _in_order(pair: Pair, chosen: Pair, dim: int) -> Pair:
    """Return a pair with each side in the order of its own scores."""
    if pair.expected.shape != chosen.expected.shape:
        return pair
    return pair._replace(
        actual=pair.actual.gather(dim, chosen.actual.argsort(dim)),
        expected=pair.expected.gather(dim, chosen.expected.argsort(dim)),
    )
