"""Compares two versions' times, judges an iteration by that, and finds a run's best iteration.

All of it works from records alone. Comparisons decide which iteration is the best, since the
medians of two sessions drift apart.
"""

import operator
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_kernopt.core import stats
from pytest_kernopt.core.records import Ranking
from pytest_kernopt.core.stats import MIN_SAMPLES_FOR_INTERVAL, Speedup
from pytest_kernopt.runs.history.records import Comparison, Evaluation, Iteration, Outcome


class NotComparable(Exception):
    """Two evaluations' times cannot be compared. The message says why."""


class Verdict(NamedTuple):
    """An iteration's outcome, with a reason for programs and an explanation for people."""

    outcome: Outcome
    reason: str
    explanation: str


BASELINE = Verdict("positive", "baseline", "the baseline")


def compare(
    current: Evaluation, against: int, other: Evaluation, why_not_paired: str
) -> Comparison:
    """Compare `current` with `other`, which is iteration number `against`.

    It uses the paired timings that `current` holds, or, failing that, the two sets of stored times.
    """
    timings = current.timings()
    if unshared := timings.keys() ^ other.timings().keys():
        raise NotComparable(f"only one of it and iteration {against} timed {min(unshared)}")
    paired = {
        label: (pair.other_us, pair.candidate_us)
        for label, case in current.ranked_cases().items()
        for pair in case.paired_timings
        if pair.against == against
    }
    if paired.keys() != timings.keys():
        return _compare_stored(current, against, other, why_not_paired)
    cases = {label: stats.of_pairs(*times) for label, times in paired.items()}
    means = [stats.of_means(*times) for times in paired.values()]
    return Comparison(
        against=against,
        speedup=_overall_speedup(list(cases.values()), current),
        cases=cases,
        margin=max(stats.MARGINS[timing.timer] for timing in timings.values()),
        mean_speedup=_overall_speedup(means, current),
    )


def overall_us(ranking_by: Ranking, times_us: Sequence[float], weights: Sequence[float]) -> float:
    """Return the cases' times as one figure. Only the mean has a use for their weights."""
    if ranking_by == "mean":
        return sum(map(operator.mul, times_us, weights)) / sum(weights)
    return times_us[-1] if ranking_by == "last" else statistics.geometric_mean(times_us)


def _weights(evaluation: Evaluation) -> list[float]:
    return [case.weight for case in evaluation.ranked_cases().values()]


def _overall_speedup(cases: Sequence[Speedup], current: Evaluation) -> Speedup:
    if current.ranking_by == "last":
        return cases[-1]
    if current.ranking_by == "geom":
        return stats.weighted(cases, [1] * len(cases))
    medians = (timing.median_us for timing in current.timings().values())
    after = list(map(operator.mul, medians, _weights(current)))
    before = [time * case.value for time, case in zip(after, cases, strict=True)]
    return Speedup.around(sum(before) / sum(after), stats.weighted(cases, before).error)


def overall_median_us(evaluation: Evaluation) -> float | None:
    """Return the cases' medians as one figure. A failed evaluation has none."""
    medians = [timing.median_us for timing in evaluation.timings().values()]
    if not medians or evaluation.failure:
        return None
    return overall_us(evaluation.ranking_by, medians, _weights(evaluation))


def overall_interval_us(evaluation: Evaluation) -> tuple[float, float]:
    """Return the low and the high end of the interval around the overall median."""
    timings = evaluation.timings().values()
    intervals = (stats.median_interval(timing.samples_us, timing.placements) for timing in timings)
    ends = zip(*intervals, strict=True)
    low, high = (overall_us(evaluation.ranking_by, one, _weights(evaluation)) for one in ends)
    return low, high


def _compare_stored(current: Evaluation, against: int, other: Evaluation, why: str) -> Comparison:
    cases, before = {}, other.timings()
    for label, new in current.timings().items():
        old = before[label]
        if old.timer != new.timer:
            raise NotComparable(f"{why}, and it was timed by {old.timer}, not {new.timer}")
        if min(len(old.samples_us), len(new.samples_us)) < MIN_SAMPLES_FOR_INTERVAL:
            raise NotComparable(f"{why}, and under {MIN_SAMPLES_FOR_INTERVAL} samples say little")
        cases[label] = stats.of_separate(old.samples_us, new.samples_us)
    margin = max(stats.STORED_MARGINS[timing.timer] for timing in before.values())
    overall = _overall_speedup(list(cases.values()), current)
    return Comparison(against, overall, cases, margin, why_stored=why)


def judge_alone(evaluation: Evaluation) -> Verdict | None:
    """Return the verdict on an evaluation that failed or was not timed.

    Return None if it passed and was timed, so that a comparison must decide.
    """
    if (test := evaluation.failure) is not None:
        fault = test.fault or "failed"
        return Verdict("rejected", fault, f"{fault.replace('_', ' ')} in {test.name}")
    if evaluation.timings():
        return None
    if any(case.interpreted for test in evaluation.tests for case in test.cases):
        return Verdict("inconclusive", "interpreter", "Triton's interpreter gives no times")
    return Verdict("inconclusive", "not_timed", "nothing was timed")


def judge(comparison: Comparison) -> Verdict:
    """Return the verdict that a comparison gives."""
    speedup, margin, means = comparison.speedup, comparison.margin, comparison.mean_speedup
    figures = f"{speedup} against iteration {comparison.against}"
    if speedup.is_gain(margin):
        return Verdict("positive", "faster", f"faster: {figures}")
    if speedup.is_loss(margin):
        return Verdict("negative", "slower", f"slower: {figures}")
    if comparison.why_stored:  # Their margin is so wide that a real gain can hide in it.
        return Verdict("inconclusive", "too_close", f"too close to tell by stored times: {figures}")
    if not _is_tie(speedup, margin):
        return Verdict("inconclusive", "too_noisy", f"too noisy to tell: {figures}")
    if means is not None and means.is_gain(margin):
        return Verdict("positive", "lower_mean", f"a tie, {figures}, but by the means {means}")
    return Verdict("negative", "no_gain", f"no gain beyond the {margin:.0%} margin: {figures}")


def _is_tie(speedup: Speedup, margin: float) -> bool:
    """Return whether a gain is ruled out, or the interval leaves room only for about the margin."""
    return speedup.high <= 1 + margin or speedup.error <= margin


def is_ranked(iteration: Iteration) -> bool:
    """Return whether an iteration passed, and has times by which it can be ranked."""
    strategy = iteration.strategy
    is_undecided = strategy.reason in ("too_noisy", "too_close")
    return is_undecided or strategy.outcome in ("positive", "negative")


def fastest(among: Iterable[Iteration], run: Sequence[Iteration]) -> Iteration | None:
    """Return the fastest of some of a run's iterations. A tie goes to the earlier one."""
    leader = None
    for iteration in filter(is_ranked, among):
        if leader is None or _beats(iteration, leader, run):
            leader = iteration
    return leader


def best(run: Sequence[Iteration]) -> Iteration | None:
    """Return the fastest iteration. In a run that profiles, only those with a full report count."""
    profiled = [iteration for iteration in run if iteration.full_report and is_ranked(iteration)]
    return fastest(profiled or run, run)


def baseline(run: Sequence[Iteration]) -> Iteration | None:
    """Return the first iteration that can be ranked."""
    return next(filter(is_ranked, run), None)


def between(before: Iteration, after: Iteration, run: Sequence[Iteration]) -> Comparison | None:
    """Return the shortest chain of comparisons from one iteration to another, joined into one."""
    steps: dict[int, list[tuple[int, Comparison]]] = {}
    for iteration in run:
        for step in iteration.comparisons:
            steps.setdefault(step.against, []).append((iteration.iteration, step))
            step_back = _inverse(step, iteration)
            steps.setdefault(iteration.iteration, []).append((step.against, step_back))
    chains: dict[int, Comparison | None] = {before.iteration: None}
    reached = [before.iteration]
    for number in reached:
        if number == after.iteration:
            return chains[number]
        for other, step in steps.get(number, ()):
            if other not in chains:
                chains[other] = _joined(chains[number], step)
                reached.append(other)
    return None


def _beats(iteration: Iteration, leader: Iteration, run: Sequence[Iteration]) -> bool:
    """Return whether an iteration is faster. Medians decide if no comparisons link the two."""
    direct = (step for step in iteration.comparisons if step.against == leader.iteration)
    if comparison := next(direct, None) or between(leader, iteration, run):
        return judge(comparison).outcome == "positive"
    margin = max(stats.STORED_MARGINS.values())
    return (iteration.median_us or 0) * (1 + margin) < (leader.median_us or 0)


def _inverse(step: Comparison, owner: Iteration) -> Comparison:
    cases = {label: speedup.inverse() for label, speedup in step.cases.items()}
    means = step.mean_speedup and step.mean_speedup.inverse()
    overall = step.speedup.inverse()
    return Comparison(owner.iteration, overall, cases, step.margin, means, step.why_stored)


def _joined(first: Comparison | None, second: Comparison) -> Comparison:
    if first is None:
        return second
    shared = (label for label in first.cases if label in second.cases)
    return Comparison(
        against=first.against,
        speedup=first.speedup.then(second.speedup),
        cases={label: first.cases[label].then(second.cases[label]) for label in shared},
        margin=max(first.margin, second.margin),
        why_stored=first.why_stored or second.why_stored,
    )
