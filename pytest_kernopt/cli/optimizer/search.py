"""Which point of a grid to try next, from those tried so far.

It keeps no state, so an interrupted search goes on from the run's iterations.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

Point = tuple[int, ...]

_FAVOURED, _DISFAVOURED = 3.0, 0.5


class Axis(NamedTuple):
    length: int
    is_ordered: bool
    # Which way the diagnosis points: 1, -1, or 0.
    lean: int = 0


def untried_points(axes: Sequence[Axis], best: Point, tried: Collection[Point]) -> Iterator[Point]:
    """Untried points, most promising first: bisect each axis, then look around the best."""
    moves = itertools.chain(
        _bisections(axes, best, tried),
        ({axis: best[axis] + side} for axis, side in _steps(axes)),
        _along_axes(axes, is_ordered=False),
        # Knobs go in pairs, as a tile and its threads do.
        (
            {first: best[first] + first_side, second: best[second] + second_side}
            for (first, first_side), (second, second_side) in itertools.combinations(
                _steps(axes), 2
            )
            if first != second
        ),
        # Bisection takes a tie for a loss, so it misses what lies beyond a plateau.
        _along_axes(axes, is_ordered=True),
    )
    for move in moves:
        point = tuple(move.get(axis, index) for axis, index in enumerate(best))
        if point not in tried and all(0 <= move[axis] < axes[axis].length for axis in move):
            yield point


def _bisections(
    axes: Sequence[Axis], best: Point, tried: Collection[Point]
) -> list[dict[int, int]]:
    """The middle of each stretch of values that was never tried, the widest first."""
    moves = []
    for axis, side in _steps(axes):
        length, _, lean = axes[axis]
        walls = {-1, length, *(point[axis] for point in tried)}
        gap = min(d for wall in walls if (d := side * (wall - best[axis])) > 0) - 1
        weight = 1.0 if not lean else _FAVOURED if lean == side else _DISFAVOURED
        moves += [(gap * weight, {axis: best[axis] + side * (gap // 2 + 1)})] * bool(gap)
    return [move for _, move in sorted(moves, key=lambda each: -each[0])]


def _steps(axes: Sequence[Axis]) -> list[tuple[int, int]]:
    steps = itertools.product(range(len(axes)), (1, -1))
    return sorted(steps, key=lambda step: -axes[step[0]].lean * step[1])


def _along_axes(axes: Sequence[Axis], is_ordered: bool) -> Iterator[dict[int, int]]:
    for number, axis in enumerate(axes):
        if axis.is_ordered == is_ordered:
            yield from ({number: index} for index in range(axis.length))
