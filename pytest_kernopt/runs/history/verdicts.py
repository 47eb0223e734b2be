"""How one evaluation's times stand to another's, from their records alone.

An iteration's outcome, from its records alone.

Which iteration is the best. Only comparisons decide, as medians of two sessions drift apart.
"""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pytest_kernopt.core import stats
from pytest_kernopt.core.records import Ranking
from pytest_kernopt.core.stats import (
    MARGINS,
    MIN_SAMPLES_FOR_INTERVAL,
    STORED_MARGINS,
    Speedup,
    median_interval,
)
from pytest_kernopt.runs.history.records import Comparison, Evaluation, Iteration, Outcome

_OVERALL: dict[Ranking, Callable[[Sequence[float]], float]] = {
    "geom": statistics.geometric_mean,
    "mean": statistics.fmean,
    "last": lambda times: times[-1],
}


class NotComparable(Exception):
    pass


def compare(
    current: Evaluation, against: int, other_version: Evaluation, why_not_paired: str
) -> Comparison:
    """By the duels that `current` holds, or, failing that, by the two sets of stored times."""
    timings = current.timings()
    if odd := timings.keys() ^ other_version.timings().keys():
        raise NotComparable(f"only one of it and iteration {against} timed {min(odd)}")
    duels = {
        label: (duel.other_us, duel.candidate_us)
        for label, case in current.ranked_cases().items()
        for duel in case.paired_timings
        if duel.against == against
    }
    if duels.keys() != timings.keys():
        return _compare_stored(current, against, other_version, why_not_paired)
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


def _compare_stored(
    current: Evaluation, against: int, other_version: Evaluation, why: str
) -> Comparison:
    cases, before = {}, other_version.timings()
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


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str
    explanation: str


BASELINE = Verdict("positive", "baseline", "the baseline")


def judge_alone(evaluation: Evaluation) -> Verdict | None:
    """None if it passed and was timed, so that a comparison must decide."""
    if (test := evaluation.failure) is not None:
        fault = test.fault or "failed"
        return Verdict("rejected", fault, f"{fault.replace('_', ' ')} in {test.name}")
    if evaluation.timings():
        return None
    if any(case.interpreted for test in evaluation.tests for case in test.cases):
        return Verdict("inconclusive", "interpreter", "Triton's interpreter gives no times")
    return Verdict("inconclusive", "not_timed", "nothing was timed")


def judge(comparison: Comparison) -> Verdict:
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
    """A gain is ruled out, or the interval is so narrow that any gain is about the margin."""
    return speedup.high <= 1 + margin or speedup.error <= margin


def is_ranked(iteration: Iteration) -> bool:
    strategy = iteration.strategy
    is_undecided = strategy.reason in ("too_noisy", "too_close")
    return is_undecided or strategy.outcome in ("positive", "negative")


def fastest(among: Iterable[Iteration], run: Sequence[Iteration]) -> Iteration | None:
    """A tie goes to the earlier one."""
    leader = None
    for each in filter(is_ranked, among):
        if leader is None or _beats(each, leader, run):
            leader = each
    return leader


def best(run: Sequence[Iteration]) -> Iteration | None:
    """The fastest; in a run that profiles, of those with their full report."""
    profiled = [each for each in run if each.full_report and is_ranked(each)]
    return fastest(profiled or run, run)


def baseline(run: Sequence[Iteration]) -> Iteration | None:
    return next(filter(is_ranked, run), None)


def between(before: Iteration, after: Iteration, run: Sequence[Iteration]) -> Comparison | None:
    """The shortest chain of comparisons from one to the other, as one."""
    steps: dict[int, list[tuple[int, Comparison]]] = {}
    for each in run:
        for step in each.comparisons:
            steps.setdefault(step.against, []).append((each.iteration, step))
            steps.setdefault(each.iteration, []).append((step.against, _inverse(step, each)))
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


def _beats(challenger: Iteration, leader: Iteration, run: Sequence[Iteration]) -> bool:
    direct = (each for each in challenger.comparisons if each.against == leader.iteration)
    if comparison := next(direct, None) or between(leader, challenger, run):
        return judge(comparison).outcome == "positive"
    margin = max(STORED_MARGINS.values())
    return (challenger.median_us or 0) * (1 + margin) < (leader.median_us or 0)


def _inverse(step: Comparison, owner: Iteration) -> Comparison:
    cases = {label: each.inverse() for label, each in step.cases.items()}
    means = step.mean_speedup and step.mean_speedup.inverse()
    return Comparison(
        owner.iteration, step.speedup.inverse(), cases, step.margin, means, step.why_stored
    )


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
