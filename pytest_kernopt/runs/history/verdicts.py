"""How one evaluation's times stand to another's, from their records alone."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from pytest_kernopt.core import stats
from pytest_kernopt.core.records import Ranking
from pytest_kernopt.core.stats import MARGINS, STORED_MARGINS, Speedup
from pytest_kernopt.core.stats_stats import MIN_SAMPLES_FOR_INTERVAL, median_interval
from pytest_kernopt.runs.history.records import Comparison, Evaluation

_OVERALL: dict[Ranking, Callable[[Sequence[float]], float]] = {
    "geom": statistics.geometric_mean,
    "mean": statistics.fmean,
    "last": lambda times: times[-1],
}


class NotComparable(Exception):
    pass


def compare(current: Evaluation, against: int, rival: Evaluation, why_no_duel: str) -> Comparison:
    """By the duels that `current` holds, or, failing that, by the two sets of stored times."""
    timings = current.timings()
    if odd := timings.keys() ^ rival.timings().keys():
        raise NotComparable(f"only one of it and iteration {against} timed {min(odd)}")
    duels = {
        label: (duel.rival_us, duel.candidate_us)
        for label, case in current.ranked_cases().items()
        for duel in case.duels
        if duel.against == against
    }
    if duels.keys() != timings.keys():
        return _compare_stored(current, against, rival, why_no_duel)
    cases = {label: stats.of_pairs(*times) for label, times in duels.items()}
    means = [stats.of_means(*times) for times in duels.values()]
    return Comparison(
        against=against,
        speedup=overall_speedup(list(cases.values()), current),
        cases=cases,
        margin=max(MARGINS[timing.timer] for timing in timings.values()),
        mean_speedup=overall_speedup(means, current),
    )


def overall_speedup(cases: Sequence[Speedup], current: Evaluation) -> Speedup:
    if current.ranking_by == "last":
        return cases[-1]
    if current.ranking_by == "geom":
        return stats.weighted(cases, [1] * len(cases))
    after = [timing.median_us for timing in current.timings().values()]
    before = [time * case.value for time, case in zip(after, cases, strict=True)]
    return Speedup.around(sum(before) / sum(after), stats.weighted(cases, before).error)


def overall_median_us(evaluation: Evaluation) -> float | None:
    """The cases' medians as one figure. A failed evaluation has none."""
    medians = [timing.median_us for timing in evaluation.timings().values()]
    return _OVERALL[evaluation.ranking_by](medians) if medians and not evaluation.failure else None


def overall_interval_us(evaluation: Evaluation) -> tuple[float, float]:
    intervals = (median_interval(timing.samples_us) for timing in evaluation.timings().values())
    low, high = map(_OVERALL[evaluation.ranking_by], zip(*intervals, strict=True))
    return low, high


def _compare_stored(current: Evaluation, against: int, rival: Evaluation, why: str) -> Comparison:
    cases, before = {}, rival.timings()
    for label, new in current.timings().items():
        old = before[label]
        if old.timer != new.timer:
            raise NotComparable(f"{why}, and it was timed by {old.timer}, not {new.timer}")
        if min(len(old.samples_us), len(new.samples_us)) < MIN_SAMPLES_FOR_INTERVAL:
            raise NotComparable(f"{why}, and under {MIN_SAMPLES_FOR_INTERVAL} samples say little")
        cases[label] = stats.of_separate(old.samples_us, new.samples_us)
    margin = max(STORED_MARGINS[timing.timer] for timing in before.values())
    overall = overall_speedup(list(cases.values()), current)
    return Comparison(against, overall, cases, margin, why_stored=why)
