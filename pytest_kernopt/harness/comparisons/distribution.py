"""The comparison for random outputs, by tests that two draws have one distribution."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.harness.comparisons.calling import Comparison, pairs_of
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import as_integers, is_inexact, subset
from pytest_kernopt.harness.tensors.cloning import tensors_in
from pytest_kernopt.harness.tensors.compare import count_non_finite
from pytest_kernopt.harness.tensors.pairing import Pair

# A case makes thousands of these tests, so each may fail a right result only this seldom.
_FALSE_ALARM = 1e-9
_DEVIATIONS = math.sqrt(2 * math.log(2 / _FALSE_ALARM))
_MOST_VALUES = 1 << 17
_INPUTS_TRIED = 3
_SHORTEST_BLOCK = 16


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
        for pair in pairs_of(actual, expected):
            if not pair.expected.numel():
                continue
            if bool(subset(pair.expected).isfinite().all()) and (count := count_non_finite(pair)):
                raise AssertionError(f"{count:,} elements of {pair.name} are NaN or infinite")
            if why := next(_differences(pair, tensors, draws or pair.expected.numel()), None):
                raise AssertionError(f"{pair.name} is not distributed as the reference's: {why}")

    return compare


def _differences(pair: Pair, inputs: list[torch.Tensor], draws: int) -> Iterator[str]:
    """Yield the ways in which the two sides differ by more than chance."""
    got, want = _sample(pair.actual), _sample(pair.expected)
    count = min(draws, len(want))
    tolerance = tolerances.at_scale(pair.expected, pair.precision)

    def slack(values: np.ndarray) -> Any:
        return (tolerance.atol or 0.0) + (tolerance.rtol or 0.0) * abs(np.nan_to_num(values))

    yield from _other_shares("its values", (got, want), (slack(got), slack(want)), count)
    yield from _one_sided("larger", abs(got), abs(want), slack(want), count)
    yield from _one_sided("higher", got, want, slack(want), count)
    for tensor in [tensor for tensor in inputs if is_inexact(tensor)][:_INPUTS_TRIED]:
        if tensor.shape == pair.expected.shape:
            given = _sample(tensor)
            size = np.where(given == 0, 1.0, given)
            slacks = slack(got) / abs(size), slack(want) / abs(size)
            yield from _other_shares(
                "its ratios to an input", (got / size, want / size), slacks, count
            )
        elif chosen := _chosen_from(tensor, pair):
            yield from _other_shares("the inputs that it points to", chosen, (0.0, 0.0), count)
    yield from _repeated_blocks(pair, draws)


def _sample(tensor: torch.Tensor) -> np.ndarray:
    return np.asarray(subset(tensor, _MOST_VALUES).real)


def _other_shares(
    what: str, sides: tuple[np.ndarray, np.ndarray], slacks: tuple[Any, Any], count: int
) -> Iterator[str]:
    """Make the two-sample Kolmogorov-Smirnov test, where each value may be off by its slack."""
    for side, words in ((0, "more"), (1, "fewer")):
        highest = np.sort(sides[side] + slacks[side])
        lowest = np.sort(sides[1 - side] - slacks[1 - side])
        below = np.arange(1, len(highest) + 1) - np.searchsorted(lowest, highest, "right")
        share = below.max() / len(highest)
        if share > _DEVIATIONS / math.sqrt(2 * count):
            yield f"{share:.1%} {words} of {what} lie up to {highest[below.argmax()]:.4g}"


def _one_sided(
    word: str, got: np.ndarray, want: np.ndarray, slack: np.ndarray, count: int
) -> Iterator[str]:
    """Make the sign test: in each place, either side is as likely to be the larger."""
    above, below = int((got > want + slack).sum()), int((got < want - slack).sum())
    if abs(above - below) > _DEVIATIONS * math.sqrt((above + below) * len(want) / count):
        yield f"it is {word} in {above:,} places, and the reference in {below:,}"


def _chosen_from(tensor: torch.Tensor, pair: Pair) -> tuple[np.ndarray, np.ndarray] | None:
    """Return what each side's integers point to along the last axis, as sampled tokens do."""
    if is_inexact(pair.expected) or not tensor.ndim or not tensor.shape[-1]:
        return None
    rows = tensor.shape[:-1]
    if rows not in (pair.expected.shape, pair.expected.shape[:-1]) or tensor.itemsize == 1:
        return None
    last = tensor.shape[-1] - 1
    got, want = (
        _sample(tensor.gather(-1, side.to(tensor.device).long().clamp(0, last).reshape(*rows, -1)))
        for side in (pair.actual, pair.expected)
    )
    return got, want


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
