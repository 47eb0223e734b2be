"""The built-in author, which varies the constants that the source marks.

The constants' values form a grid. The tuner picks the next point from those tried so far, and the
diagnosis tells it which way to move and when to stop. It keeps no state, so an interrupted search
goes on from the run's iterations.
"""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_kernopt.cli.optimizer import workspace
from pytest_kernopt.cli.optimizer.loop import Draft, Finished
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import KernelProfile
from pytest_kernopt.core.sources import Sources
from pytest_kernopt.runs.history import verdicts
from pytest_kernopt.runs.history.knobs import EXAMPLE, Setting, Tunable
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.memory import Memory
from pytest_kernopt.runs.history.records import Evaluation, Tags, parse_tags
from pytest_kernopt.runs.history.run import SessionReport
from pytest_kernopt.runs.history.wording import bottleneck, main_kernel

Point = tuple[int, ...]

# A move weighs more if it follows the diagnosis (1), and less if it goes against it (-1).
_WEIGHTS = {1: 3.0, 0: 1.0, -1: 0.5}

# A knob's name tells its role. The first pattern that matches holds.
_ROLES = {
    "work": "unroll|vec|per_?thread|items|each|coarsen",
    "threads": "warp|thread",
    "stages": "stage",
    "blocks": "split|grid|blocks|programs|ctas",
    "tile": "block|tile|chunk|^b[mnk]$",
}
# For each finding, this says whether a knob of each role should go up or down.
DIRECTIONS = {
    "atomic_contention": {"tile": 1, "work": 1, "blocks": -1},
    "barrier_stalls": {"threads": -1, "work": 1},
    "cache_bound": {"tile": 1, "work": 1},
    "compute_bound": {"tile": 1, "work": 1},
    "dram_bound": {"tile": 1},
    "instruction_latency": {"work": 1, "threads": 1},
    "launch_bound": {"tile": 1, "work": 1, "blocks": -1},
    "load_imbalance": {"tile": -1, "blocks": 1},
    "local_memory": {"tile": -1, "work": -1, "stages": -1, "threads": 1},
    "low_occupancy": {"threads": 1, "stages": -1},
    "memory_latency": {"tile": 1, "work": 1, "stages": 1, "threads": 1},
    "small_grid": {"tile": -1, "work": -1, "blocks": 1},
    "tensor_cores_idle": {"tile": 1},
    "uncoalesced_access": {"tile": 1},
}
_MOST_OF_THE_TIME = 0.9
_ATTAINABLE_BANDWIDTH = 0.9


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


def _direction_for(knob_name: str, profile: Sequence[KernelProfile]) -> tuple[int, str | None]:
    """Return which way to move a knob, and the first finding that has a say in it."""
    name = knob_name.lower()
    role = next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), "")
    kernel = main_kernel(profile)
    for finding in kernel.findings if kernel else ():
        if side := DIRECTIONS.get(finding.id, {}).get(role):
            return side, finding.id
    return 0, None


def _why_at_limit(evaluation: Evaluation) -> str | None:
    if (kernel := main_kernel(evaluation.profile)) is not None:
        is_all = (kernel.time_share or 0) >= _MOST_OF_THE_TIME
        return bottleneck(evaluation.profile) if kernel.at_limit and is_all else None
    shares = [
        1e6 * case.footprint.bytes / case.timing.median_us / case.footprint.peak_bytes_per_s
        for case in evaluation.ranked_cases().values()
        if case.timing and case.footprint and case.footprint.peak_bytes_per_s
    ]
    # Above the peak, it cannot be moving all of its tensors, and the figure says nothing.
    if shares and min(shares) >= _ATTAINABLE_BANDWIDTH and max(shares) <= 1:
        return f"at the hardware's limit: it moves its tensors at {min(shares):.0%} of the peak"
    return None


class Tuner:
    """An author that tries other values for the marked constants."""

    max_failed_steps = 1

    def __init__(self, kernel: Path, sources: Sources) -> None:
        self._name = kernel.name
        self._tunable = Tunable(sources)
        self._knobs = self._tunable.knobs
        if all(len(knob.values) == 1 for knob in self._knobs):
            raise SetupError(
                f"{kernel} marks nothing to tune. List the values to try, as in {EXAMPLE}, "
                "or have an agent write each version with --agent."
            )

    def wants_profile(self, run: StoredRun) -> bool:
        """Return False while the tries keep winning, once the run has a profile.

        A profile takes as long as several tries.
        """
        has_profile = any(iteration.full_report for iteration in run.iterations)
        return run.leader != run.iterations[-1] or not has_profile

    def write(self, run: StoredRun, report: SessionReport, last_failure: str | None) -> Draft:
        points = self._points_of(run)
        start = verdicts.fastest((run.iterations[number] for number in points), run.iterations)
        if start is None:
            raise Finished("no version of this source has passed, so there is nothing to tune")
        if why := _why_at_limit(run.evaluation(start)):
            raise Finished(f"iteration {start.iteration}: {why}")
        best, memory = points[start.iteration], Memory(Path(report.memory))
        blocked = self._points_in(memory.blocked_tags(report.topic))
        tried, lessons = {*points.values(), *blocked}, memory.lessons(report.topic)
        preferred = self._points_in(entry.tags for entry in lessons.preferred)[:1]
        hinted = self._points_in(entry.tags for _, entry in lessons.hints)[:1]
        reasons = dict.fromkeys(hinted, "it helped on other shapes or GPUs")
        reasons |= dict.fromkeys(preferred, "the memory prefers it")

        profile = run.evaluation(start if start.full_report else run.manifest.best or start).profile
        directions = [_direction_for(knob.name, profile) for knob in self._knobs]
        axes = [
            Axis(len(knob.values), knob.is_numeric, side if knob.is_numeric else 0)
            for knob, (side, _) in zip(self._knobs, directions, strict=True)
        ]
        ideas = itertools.chain(preferred, hinted, untried_points(axes, best, tried))
        if (point := next((idea for idea in ideas if idea not in tried), None)) is None:
            raise Finished("the values around the best have all been tried, or are blocked")
        moves = zip(directions, point, best, strict=True)
        causes = (f"against {cause}" for (side, cause), new, old in moves if side * (new - old) > 0)
        return self._draft(run, point, reasons.get(point) or next(causes, None))

    def _draft(self, run: StoredRun, point: Point, reason: str | None) -> Draft:
        setting = tuple(knob.values[index] for knob, index in zip(self._knobs, point, strict=True))
        kernel = workspace.check_out(run, self._tunable.with_setting(setting), self._name)
        description = " ".join(self._tunable.assignments(setting))
        description += f" ({reason})" if reason else ""
        return Draft(kernel, self._tunable.tags(setting), description)

    def _points_of(self, run: StoredRun) -> dict[int, Point]:
        """Return the point of each iteration that is this source with some setting."""
        points = {}
        for iteration in run.iterations:
            # An iteration may be other code, or have a value that is not listed.
            with contextlib.suppress(SetupError, ValueError):
                if (other := Tunable(run.sources(iteration))).own_tag == self._tunable.own_tag:
                    points[iteration.iteration] = self._point(other.setting)
        return points

    def _point(self, setting: Setting) -> Point:
        pairs = zip(self._knobs, setting, strict=True)
        return tuple(knob.values.index(value) for knob, value in pairs)

    def _points_in(self, strategies: Iterable[Tags]) -> list[Point]:
        """Return the points of those strategies that are settings of this source."""
        indices = [
            {parse_tags(f"{knob.name}={text}")[0]: index for index, text in enumerate(knob.values)}
            for knob in self._knobs
        ]
        points = (
            tuple(axis[tag] for axis in indices for tag in tags if tag in axis)
            for tags in strategies
            if self._tunable.own_tag in tags
        )
        return [point for point in points if len(point) == len(indices)]
