"""The built-in author: it varies the constants that the source marks.

Which point of a grid to try next, from those tried so far.

It keeps no state, so an interrupted search goes on from the run's iterations.

What an evaluation tells the tuner: which way to turn a knob, and when to stop.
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

_FAVOURED, _DISFAVOURED = 3.0, 0.5

# What a knob does, by its name. The first that matches holds.
_ROLES = {
    "work": "unroll|vec|per_?thread|items|each|coarsen",
    "threads": "warp|thread",
    "stages": "stage",
    "blocks": "split|grid|blocks|programs|ctas",
    "tile": "block|tile|chunk|^b[mnk]$",
}
# By finding, whether each kind of knob should go up or down.
LEANS = {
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


def lean_of(knob_name: str, profile: Sequence[KernelProfile]) -> tuple[int, str | None]:
    """The direction, and the first finding that has a say in it."""
    role = next((r for r, names in _ROLES.items() if re.search(names, knob_name.lower())), "")
    kernel = main_kernel(profile)
    for finding in kernel.findings if kernel else ():
        if side := LEANS.get(finding.id, {}).get(role):
            return side, finding.id
    return 0, None


def why_at_limit(evaluation: Evaluation) -> str | None:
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
    patience = 1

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
        """A profile takes as long as several tries, so it waits while the tries keep winning."""
        return run.leader != run.iterations[-1] or not any(i.full_report for i in run.iterations)

    def write(self, run: StoredRun, receipt: SessionReport, setback: str | None) -> Draft:
        points = self._points_of(run)
        start = verdicts.fastest((run.iterations[number] for number in points), run.iterations)
        if start is None:
            raise Finished("no version of this source has passed, so there is nothing to tune")
        if why := why_at_limit(run.evaluation(start)):
            raise Finished(f"iteration {start.iteration}: {why}")
        best, memory = points[start.iteration], Memory(Path(receipt.memory))
        blocked = self._points_in(memory.blocked_tags(receipt.topic))
        tried, lessons = {*points.values(), *blocked}, memory.lessons(receipt.topic)
        preferred = self._points_in(entry.tags for entry in lessons.preferred)[:1]
        hinted = self._points_in(entry.tags for _, entry in lessons.hints)[:1]
        reasons = dict.fromkeys(hinted, "it helped on other shapes or GPUs")
        reasons |= dict.fromkeys(preferred, "the memory prefers it")

        profile = run.evaluation(start if start.full_report else run.manifest.best or start).profile
        leans = [lean_of(knob.name, profile) for knob in self._knobs]
        axes = [
            Axis(len(knob.values), knob.is_numeric, side * knob.is_numeric)
            for knob, (side, _) in zip(self._knobs, leans, strict=True)
        ]
        ideas = itertools.chain(preferred, hinted, untried_points(axes, best, tried))
        if (point := next((each for each in ideas if each not in tried), None)) is None:
            raise Finished("the values around the best have all been tried, or are blocked")
        moves = zip(leans, point, best, strict=True)
        causes = (f"against {cause}" for (side, cause), new, old in moves if side * (new - old) > 0)
        return self._draft(run, point, reasons.get(point) or next(causes, None))

    def _draft(self, run: StoredRun, point: Point, reason: str | None) -> Draft:
        setting = tuple(knob.values[index] for knob, index in zip(self._knobs, point, strict=True))
        kernel = workspace.check_out(run, self._tunable.with_setting(setting), self._name)
        description = " ".join(self._tunable.assignments(setting))
        description += f" ({reason})" if reason else ""
        return Draft(kernel, self._tunable.tags(setting), description)

    def _points_of(self, run: StoredRun) -> dict[int, Point]:
        """By iteration, for those that are this source with some setting."""
        points = {}
        for each in run.iterations:
            with contextlib.suppress(SetupError, ValueError):  # Other code, or an unlisted value.
                if (other := Tunable(run.sources(each))).own_tag == self._tunable.own_tag:
                    points[each.iteration] = self._point(other.setting)
        return points

    def _point(self, setting: Setting) -> Point:
        return tuple(k.values.index(value) for k, value in zip(self._knobs, setting, strict=True))

    def _points_in(self, strategies: Iterable[Tags]) -> list[Point]:
        """Of the strategies that are settings of this source."""
        indices = [
            {parse_tags(f"{knob.name}={value}")[0]: i for i, value in enumerate(knob.values)}
            for knob in self._knobs
        ]
        points = (
            tuple(axis[tag] for axis in indices for tag in tags if tag in axis)
            for tags in strategies
            if self._tunable.own_tag in tags
        )
        return [point for point in points if len(point) == len(indices)]
