"""The points of a grid that are worth trying next, given one that is good."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from pytest_kernopt.runs.tuning.knobs import Point

# A move weighs more if it follows the diagnosis (1), and less if it goes against it (-1).
_WEIGHTS = {1: 3.0, 0: 1.0, -1: 0.5}


class Axis(NamedTuple):
    """One knob as a dimension of the grid."""

    length: int
    is_ordered: bool
    # The diagnosis points up (1), down (-1) or neither way (0).
    direction: int = 0


def untried_points(axes: Sequence[Axis], best: Point, tried: Collection[Point]) -> Iterator[Point]:
    """Yield untried points, most promising first: bisect each axis, then look around the best."""
    steps = _steps(axes)
    moves = itertools.chain(
        _bisections(axes, best, tried),
        ({axis: best[axis] + side} for axis, side in steps),
        _along_axes(axes, is_ordered=False),
        # Knobs go in pairs, as a tile and its threads do.
        (
            {first: best[first] + first_side, second: best[second] + second_side}
            for (first, first_side), (second, second_side) in itertools.combinations(steps, 2)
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
    """Return a move to the middle of each stretch of untried values, the widest first."""
    moves = []
    for axis, side in _steps(axes):
        length, _, direction = axes[axis]
        bounds = {-1, length, *(point[axis] for point in tried)}
        distances = (side * (bound - best[axis]) for bound in bounds)
        if gap := min(distance for distance in distances if distance > 0) - 1:
            weight = _WEIGHTS[direction * side]
            moves.append((gap * weight, {axis: best[axis] + side * (gap // 2 + 1)}))
    return [move for _, move in sorted(moves, key=lambda weighed: -weighed[0])]


def _steps(axes: Sequence[Axis]) -> list[tuple[int, int]]:
    """Return each axis with each side, those that the diagnosis favours first."""
    steps = itertools.product(range(len(axes)), (1, -1))
    return sorted(steps, key=lambda step: -axes[step[0]].direction * step[1])


def _along_axes(axes: Sequence[Axis], is_ordered: bool) -> Iterator[dict[int, int]]:
    for number, axis in enumerate(axes):
        if axis.is_ordered == is_ordered:
            yield from ({number: index} for index in range(axis.length))
