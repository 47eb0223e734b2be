"""The variations of masks and lengths. They use only values that cannot be an invalid index."""

import functools
from collections.abc import Iterator, Sequence

import torch

from pytest_kernopt.harness.checks.values.variation import Change, Input, Variation

_EMPTY_BLOCK = "a block with nothing in it, where -inf minus -inf or a division by zero gives NaN"
_ONE_LEFT = f"a count or a loop that is off by one, or {_EMPTY_BLOCK}"


def at_their_edges(inputs: Sequence[Input]) -> Iterator[Variation]:
    """Yield the variations of each mask, and of each tensor that may hold lengths."""
    sizes = {size for given in inputs for size in given.tensor.shape}
    for given in inputs:
        for kind, cause, change in _of_a_mask(given) or _of_lengths(given, sizes):
            yield Variation(kind, cause, change, [given], is_single=True)


def _of_a_mask(given: Input) -> list[tuple[str, str, Change]]:
    tensor = given.tensor
    if not tensor.ndim or tensor.shape[-1] < 2:
        return []
    ways: list[tuple[str, float, float]] = []
    if given.fill is not None:
        ways = [("masked", given.fill, 0.0)]
    elif given.two_values and given.two_values == (0, 1):
        # Nothing tells which of the two values masks.
        false, true = ("False", "True") if tensor.dtype == torch.bool else ("0", "1")
        ways = [(false, 0, 1), (true, 1, 0)]
    changes: list[tuple[str, str, Change]] = []
    for word, masked, left in ways:
        first_half = functools.partial(_mask, slice(tensor.shape[-1] // 2), -1, masked, left)
        all_but_one = functools.partial(_mask, slice(1, None), 0, masked, left)
        changes.append((f"the first half of each row {word}", _EMPTY_BLOCK, first_half))
        changes.append((f"all but one of each row {word}", _ONE_LEFT, all_but_one))
    return changes


def _mask(
    region: slice, spared: int, masked: float, left: float, tensor: torch.Tensor, given: Input
) -> None:
    """Mask a region of each row, and leave one element so that no row is empty."""
    tensor[..., region] = masked
    tensor[..., spared].masked_fill_(tensor[..., spared] == masked, left)


def _of_lengths(given: Input, sizes: set[int]) -> list[tuple[str, str, Change]]:
    tensor, values = given.tensor, given.sample
    is_vector = tensor.numel() == max(tensor.shape, default=1) == len(values)
    if tensor.dtype not in (torch.int16, torch.int32, torch.int64) or not is_vector:
        return []
    lengths = values[1:] - values[:-1]
    if len(lengths) > 1 and values[0] == 0 and lengths.min() >= 0:
        # They are offsets. The next segment grows, and must not pass a given longest length.
        pairs = lengths[:-1] + lengths[1:]
        at = int(pairs.argmin())
        if 2 <= pairs[at] <= lengths.max() + 1 and lengths[at] != 1:
            change = functools.partial(_put, at + 1, int(values[at]) + 1)
            return [("a segment of one element", _ONE_LEFT, change)]
    # Sizes that add up to an axis must go on doing so. In place of the least, 1 is still unique.
    elif (
        values.min() > 1
        and values.max() <= max(sizes, default=0)
        and (len(values) == 1 or values.sum() not in sizes)
    ):
        return [("a length of 1", _ONE_LEFT, functools.partial(_put, int(values.argmin()), 1))]
    return []


def _put(position: int, value: int, tensor: torch.Tensor, given: Input) -> None:
    tensor[tuple(position if size > 1 else 0 for size in tensor.shape)] = value
