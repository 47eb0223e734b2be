"""The built-in author: it varies the constants that the source marks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable
from pathlib import Path

from pytest_kernopt.cli.optimizer import search, steering, workspace
from pytest_kernopt.cli.optimizer.author import Draft, Finished
from pytest_kernopt.cli.optimizer.search import Point
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.sources import Sources
from pytest_kernopt.runs.history import ranking
from pytest_kernopt.runs.history.knobs import EXAMPLE, Setting, Tunable
from pytest_kernopt.runs.history.memory import Memory
from pytest_kernopt.runs.history.receipt import Receipt
from pytest_kernopt.runs.history.records import Tags
from pytest_kernopt.runs.history.stored import StoredRun
from pytest_kernopt.runs.history.tags import parse_tags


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

    def write(self, run: StoredRun, receipt: Receipt, setback: str | None) -> Draft:
        points = self._points_of(run)
        start = ranking.fastest((run.iterations[number] for number in points), run.iterations)
        if start is None:
            raise Finished("no version of this source has passed, so there is nothing to tune")
        if why := steering.why_at_limit(run.evaluation(start)):
            raise Finished(f"iteration {start.iteration}: {why}")
        best, memory = points[start.iteration], Memory(Path(receipt.memory))
        blocked = self._points_in(memory.blocked_tags(receipt.topic))
        tried, lessons = {*points.values(), *blocked}, memory.lessons(receipt.topic)
        preferred = self._points_in(entry.tags for entry in lessons.preferred)[:1]
        hinted = self._points_in(entry.tags for _, entry in lessons.hints)[:1]
        reasons = dict.fromkeys(hinted, "it helped on other shapes or GPUs")
        reasons |= dict.fromkeys(preferred, "the memory prefers it")

        profile = run.evaluation(start if start.full_report else run.manifest.best or start).profile
        leans = [steering.lean(knob.name, profile) for knob in self._knobs]
        axes = [
            search.Axis(len(knob.values), knob.is_numeric, side * knob.is_numeric)
            for knob, (side, _) in zip(self._knobs, leans, strict=True)
        ]
        ideas = itertools.chain(preferred, hinted, search.untried_points(axes, best, tried))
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
