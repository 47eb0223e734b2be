"""The comparison for random outputs, by tests that two draws have one distribution."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.harness.comparisons.calling import Comparison, pairs_of
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import as_integers, chunks, is_inexact, subset, widen
from pytest_kernopt.harness.tensors.cloning import tensors_in
from pytest_kernopt.harness.tensors.compare import count_non_finite
from pytest_kernopt.harness.tensors.pairing import Pair

# A case makes thousands of these tests, so each may fail a right result only this seldom.
_FALSE_ALARM = 1e-9
_DEVIATIONS = math.sqrt(2 * math.log(2 / _FALSE_ALARM))
_MOST_VALUES = 1 << 17
_INPUTS_TRIED = 3
_SHORTEST_BLOCK, _FEWEST_ROWS = 16, 8
_FAR_TIMES = 100


def distribution(*, draws: int | None = None) -> Comparison:
    """Return a comparison that passes outputs which are distributed as the reference's are.

    It tests the values, their relation to the inputs, and whether blocks repeat their draws.

    Args:
        draws: The number of independent random draws in an output, if elements share them, as in
            dropout of whole channels. By default each element has its own.
    """
    if draws is not None and (type(draws) is not int or draws < 1):
        raise SetupError(f"draws is {draws!r:.60}. Give a whole number from 1 up.")

    def compare(actual: Any, expected: Any, /, *inputs: Any, **named: Any) -> None:
        tensors = [tensor.detach() for tensor in tensors_in((inputs, named)) if is_plain(tensor)]
        pairs = [pair for pair in pairs_of(actual, expected) if pair.expected.numel()]
        for pair in pairs:
            if bool(subset(pair.expected).isfinite().all()) and (count := count_non_finite(pair)):
                raise AssertionError(f"{count:,} elements of {pair.name} are NaN or infinite")
            if why := next(_differences(pair, pairs[0], tensors, draws), None):
                shared = "" if draws else ". If elements share their random draws, give draws="
                raise AssertionError(
                    f"{pair.name} is not distributed as the reference's: {why}{shared}"
                )

    return compare


def _differences(
    pair: Pair, first: Pair, inputs: list[torch.Tensor], draws: int | None
) -> Iterator[str]:
    """Yield the ways in which the two sides differ by more than chance."""
    got, want = _sample(pair.actual), _sample(pair.expected)
    count = min(draws or want.size, want.size)
    tolerance = tolerances.at_scale(pair.expected, pair.precision)
    slacks = [
        (tolerance.atol or 0.0) + (tolerance.rtol or 0.0) * abs(np.nan_to_num(side))
        for side in (got, want)
    ]
    yield from _far_out(pair, want)
    yield from _other_shares("its values", (got, want), slacks, count)
    yield from _one_sided("larger", abs(got), abs(want), slacks[1], count)
    yield from _one_sided("higher", got, want, slacks[1], count)
    for tensor in [tensor for tensor in inputs if is_inexact(tensor)][:_INPUTS_TRIED]:
        if tensor.shape == pair.expected.shape:
            size = np.where((given := _sample(tensor)) == 0, 1.0, given)
            scaled = [slack / abs(size) for slack in slacks]
            yield from _other_shares(
                "its ratios to an input", (got / size, want / size), scaled, count
            )
        elif _points_into(pair, tensor):
            yield from _other_choices(pair, tensor, count)
    if pair is not first and pair.expected.shape == first.expected.shape:
        # A mask must be the one that was applied.
        ours, theirs = (_sample(side) == 0 for side in (first.actual, first.expected))
        both = 1.0 * (ours == (got == 0)), 1.0 * (theirs == (want == 0))
        yield from _one_sided(f"zero just where {first.name} is", *both, 0.0, count)
    if draws is None:
        yield from _zero_lines(got, want)
    yield from _repeated_blocks(pair, draws or pair.expected.numel())


def _sample(tensor: torch.Tensor) -> np.ndarray:
    """Return evenly spaced rows, each of which lies along the last axis, and is cut if long."""
    rows = tensor.detach().reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
    columns = -(-rows.shape[1] * min(len(rows), _FEWEST_ROWS) // _MOST_VALUES)
    rows = rows[:, :: columns | 1]
    return np.asarray(widen(rows[:: rows.numel() // _MOST_VALUES | 1].cpu()).real)


def _holds_across_rows(signs: np.ndarray) -> bool:
    """Return whether a surplus of one sign is no chance, if a row's elements hang together.

    They do after a norm or a product. Few rows cannot show it, and are taken as independent.
    """
    if len(signs) < _FEWEST_ROWS:
        return True
    sums = signs.sum(1)
    # This is about Student's quantile.
    deviations = _DEVIATIONS * (1 + _DEVIATIONS**2 / (4 * (len(sums) - 1)))
    return bool(abs(sums.mean()) > deviations * sums.std(ddof=1) / math.sqrt(len(sums)))


def _other_shares(
    what: str, sides: Sequence[np.ndarray], slacks: Sequence[Any], count: int
) -> Iterator[str]:
    """Make the two-sample Kolmogorov-Smirnov test, where each value may be off by its slack."""
    for side, words in ((0, "more"), (1, "fewer")):
        high, low = sides[side] + slacks[side], sides[1 - side] - slacks[1 - side]
        highest, lowest = np.sort(high, None), np.sort(low, None)
        below = np.arange(1, high.size + 1) - np.searchsorted(lowest, highest, "right")
        share, limit = below.max() / high.size, highest[below.argmax()]
        is_large = share > _DEVIATIONS / math.sqrt(2 * count)
        if is_large and _holds_across_rows(1 * (high <= limit) - (low <= limit)):
            yield f"{share:.1%} {words} of {what} lie up to {limit:.4g}"


def _one_sided(
    word: str, got: np.ndarray, want: np.ndarray, slack: Any, count: int
) -> Iterator[str]:
    """Make the sign test: in each place, either side is as likely to be the larger."""
    is_above, is_below = got > want + slack, got < want - slack
    above, below = int(is_above.sum()), int(is_below.sum())
    is_large = abs(above - below) > _DEVIATIONS * math.sqrt((above + below) * want.size / count)
    if is_large and _holds_across_rows(1 * is_above - is_below):
        yield f"it alone is {word} in {above:,} places, and the reference alone in {below:,}"


def _far_out(pair: Pair, want: np.ndarray) -> Iterator[str]:
    """Look for garbage, unless the reference's own values have a heavy tail."""
    sizes = abs(want[want != 0])
    if len(sizes) >= _FAR_TIMES and sizes.max() < _FAR_TIMES * np.median(sizes):
        ours, theirs = (
            max(float(widen(part).abs().nan_to_num().max()) for (part,) in chunks(side))
            for side in (pair.actual, pair.expected)
        )
        if ours > _FAR_TIMES**2 * theirs:
            yield f"it holds {ours:.3g}, and the reference nothing over {theirs:.3g}"


def _zero_lines(got: np.ndarray, want: np.ndarray) -> Iterator[str]:
    """Look for a row or a column with far more zeros than the reference's, as in a lost tail."""
    for axis, line in enumerate(("column", "row")):
        ours, theirs = (got == 0).sum(axis), (want == 0).sum(axis)
        deviations = math.sqrt(_DEVIATIONS**2 + 2 * math.log(len(ours)))
        if (is_empty := ours - theirs > deviations * np.sqrt(ours + theirs)).any():
            at = is_empty.argmax()
            yield f"a {line} has {ours[at]:,} zeros, where the reference's has {theirs[at]:,}"


def _points_into(pair: Pair, tensor: torch.Tensor) -> bool:
    """Return whether the output's integers may point along a last axis, as sampled tokens do."""
    indices = pair.expected
    if indices.dtype not in (torch.int32, torch.int64) or not tensor.ndim or tensor.itemsize == 1:
        return False
    fits = tensor.shape[:-1] in (indices.shape, indices.shape[:-1])
    return fits and bool(((indices >= 0) & (indices < tensor.shape[-1])).all())


def _other_choices(pair: Pair, tensor: torch.Tensor, count: int) -> Iterator[str]:
    if (wrong := (pair.actual < 0) | (pair.actual >= tensor.shape[-1])).any():
        yield f"it holds the index {int(pair.actual[wrong][0])}, of {tensor.shape[-1]} choices"
        return
    chosen = [
        _sample(tensor.gather(-1, side.to(tensor.device).long().reshape(*tensor.shape[:-1], -1)))
        for side in (pair.actual, pair.expected)
    ]
    yield from _other_shares("the inputs that it points to", chosen, (0.0, 0.0), count)


def _repeated_blocks(pair: Pair, draws: int) -> Iterator[str]:
    """Look for programs that draw the same numbers, at a row's length and at powers of two."""
    if pair.expected.is_complex():
        return
    got, want = (
        as_integers(side).reshape(-1)[: 2 * _MOST_VALUES].cpu().numpy()
        for side in (pair.actual, pair.expected)
    )
    if is_inexact(pair.expected):  # Without the sign, a dropped value is zero.
        got, want = got << 1, want << 1
    powers = (1 << power for power in range(_MOST_VALUES.bit_length()))
    for distance in {*powers, *pair.expected.shape[-1:]}:
        if _SHORTEST_BLOCK <= distance <= len(want) // 2:
            ours, theirs = (int((one[distance:] == one[:-distance]).sum()) for one in (got, want))
            # Each element is in two of these pairs, which makes the counts vary more.
            variance = 4 * (ours + theirs) * pair.expected.numel() / draws
            if ours - theirs > _DEVIATIONS * math.sqrt(variance):
                yield (
                    f"{ours:,} elements equal the one {distance:,} places before, where the "
                    f"reference has {theirs:,}. Give each program its own random offsets"
                )
