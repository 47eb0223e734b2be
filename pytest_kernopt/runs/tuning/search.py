"""Chooses the settings that a screening tries: all of them if they are few, else by a search.

The search takes turns between the neighbours of the best settings, which refine, and Optuna's
sampler, which explores. Several settings may be under way when it is asked for the next.
"""

import importlib.util
import itertools
import math
import random
import warnings
from collections.abc import Iterator, Sequence

from pytest_kernopt.runs.tuning.knobs import Point
from pytest_kernopt.runs.tuning.neighbours import Axis, untried_points
from pytest_kernopt.runs.tuning.screening import Screened, Screening

_NO_OPTUNA = "note: with no Optuna, the search explored at random. Install pytest-kernopt[tune]"
_RANDOM_TRIALS = 20


class Search:
    """The order of one screening's settings. It names each at most once, and `limit` in all."""

    def __init__(
        self, axes: Sequence[Axis], screening: Screening, limit: int, seed: int = 0
    ) -> None:
        directions = screening.directions or [0] * len(axes)
        self._axes = [
            axis._replace(direction=side if axis.is_ordered else 0)
            for axis, side in zip(axes, directions, strict=True)
        ]
        self._taken = {one.point for one in screening.screened}
        self._asked = len(self._taken)
        skipped = {*screening.skipped} - self._taken
        self._taken |= skipped
        open_points = math.prod(axis.length for axis in axes) - len(skipped)
        self.planned = max(self._asked, min(limit, open_points))
        self._guesses = iter(screening.guesses)
        self._times: dict[Point, float] = {}
        # These have no untried neighbour.
        self._exhausted: set[Point] = set()
        self._random = random.Random(seed)
        self._grid = itertools.product(*(range(axis.length) for axis in axes))
        self._takes_all = open_points <= limit
        has_optuna = not self._takes_all and importlib.util.find_spec("optuna") is not None
        self._sampler = _Sampler(axes, seed) if has_optuna else None
        self.notes = () if has_optuna or self._takes_all else (_NO_OPTUNA,)
        for screened in screening.screened:
            self.tell(screened)

    def ask(self) -> Point | None:
        """Return the next setting, or None if there is none left to try."""
        if self._asked >= self.planned:
            return None
        point = next(idea for idea in self._ideas() if idea not in self._taken)
        self._taken.add(point)
        self._asked += 1
        return point

    def tell(self, screened: Screened) -> None:
        time_us = math.inf if screened.time_us is None else screened.time_us
        self._times[screened.point] = time_us
        if self._sampler is not None:
            self._sampler.tell(screened.point, time_us)

    def _ideas(self) -> Iterator[Point]:
        yield from self._guesses
        if not self._takes_all and self._asked % 2:
            yield from (self._explore() for _ in range(2))
        for good in sorted(self._times.keys() - self._exhausted, key=self._rank):
            yield from untried_points(self._axes, good, self._taken)
            self._exhausted.add(good)
        yield from self._grid if self._takes_all else iter(self._any_point, None)

    def _rank(self, point: Point) -> tuple[float, Point]:
        return self._times[point], point

    def _explore(self) -> Point:
        return self._any_point() if self._sampler is None else self._sampler.ask()

    def _any_point(self) -> Point:
        return tuple(self._random.randrange(axis.length) for axis in self._axes)


class _Sampler:
    """Optuna's tree-structured Parzen estimator, on the grid."""

    def __init__(self, axes: Sequence[Axis], seed: int) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._optuna = optuna
        self._grid: dict[str, optuna.distributions.BaseDistribution] = {
            str(number): optuna.distributions.IntDistribution(0, axis.length - 1)
            if axis.is_ordered
            else optuna.distributions.CategoricalDistribution(range(axis.length))
            for number, axis in enumerate(axes)
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            sampler = optuna.samplers.TPESampler(
                seed=seed, multivariate=True, n_startup_trials=_RANDOM_TRIALS
            )
        self._study = optuna.create_study(sampler=sampler)

    def ask(self) -> Point:
        trial = self._study.ask(self._grid)
        # Its result comes through `tell`, like that of any other setting.
        self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
        return tuple(trial.params[name] for name in self._grid)

    def tell(self, point: Point, time_us: float) -> None:
        params = dict(zip(self._grid, point, strict=True))
        trial = self._optuna.create_trial(params=params, distributions=self._grid, value=time_us)
        self._study.add_trial(trial)
