"""An iteration's outcome, from its records alone."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_kernopt.base.records import Ranking, Timing
from pytest_kernopt.base.stats import MIN_SAMPLES_FOR_INTERVAL, median_interval
from pytest_kernopt.loop.records import Evaluation, Iteration, Outcome, proved_wrong

# The two sides were timed in different processes, which differ by more than their samples show.
_MARGINS = {"cupti": 0.05, "events": 0.05, "wall": 0.25}
_OVERALL: dict[Ranking, Callable[[Sequence[float]], float]] = {
    "geom": statistics.geometric_mean,
    "mean": statistics.fmean,
    "last": lambda times: times[-1],
}


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str
    explanation: str


def judge(current: Evaluation, best: Evaluation | None, earlier: Sequence[Iteration]) -> Verdict:
    for test in current.tests:
        if test.status == "failed":
            fault = test.fault or "failed"
            return Verdict("rejected", fault, f"{fault.replace('_', ' ')} in {test.name}")
    timings = current.timings()
    if not timings:
        if any(case.interpreted for test in current.tests for case in test.cases):
            return Verdict("inconclusive", "interpreter", "Triton's interpreter gives no times")
        return Verdict("inconclusive", "not_timed", "nothing was timed")
    if (wrong_in := proved_wrong(earlier).get(current.source_hash)) is not None:
        explanation = f"this source was wrong in iteration {wrong_in}, so this run will not rank it"
        return Verdict("inconclusive", "same_source", explanation)
    if any(len(timing.samples_us) < MIN_SAMPLES_FOR_INTERVAL for timing in timings.values()):
        explanation = f"fewer than {MIN_SAMPLES_FOR_INTERVAL} samples cannot be ranked"
        return Verdict("inconclusive", "too_noisy", explanation)
    if best is None:
        return Verdict("positive", "baseline", "the baseline")
    for each in earlier:
        was_ranked = each.strategy.outcome in ("positive", "negative")
        if was_ranked and each.source_hash == current.source_hash:
            explanation = f"the same source as iteration {each.iteration}"
            return Verdict("inconclusive", "same_source", explanation)
    return _compare(timings, best.timings(), current.ranking_by)


def overall_median_us(evaluation: Evaluation) -> float | None:
    """The cases' medians as one figure. A failed evaluation has none."""
    medians = [timing.median_us for timing in evaluation.timings().values()]
    if not medians or any(test.status == "failed" for test in evaluation.tests):
        return None
    return _OVERALL[evaluation.ranking_by](medians)


def _compare(current: dict[str, Timing], best: dict[str, Timing], ranking_by: Ranking) -> Verdict:
    if current.keys() != best.keys():
        odd = min(current.keys() ^ best.keys())
        return Verdict("inconclusive", "not_comparable", f"only one of it and the best timed {odd}")
    for case, timing in current.items():
        if timing.timer != best[case].timer:
            timers = f"timed by {timing.timer}, and the best by {best[case].timer}"
            return Verdict("inconclusive", "not_comparable", timers)
    low, median, high = _overall(list(current.values()), ranking_by)
    best_low, best_median, best_high = _overall([best[case] for case in current], ranking_by)
    least, speedup, most = best_low / high, best_median / median, best_high / low
    margin = max(_MARGINS[timing.timer] for timing in current.values())
    figures = f"{speedup:.3f}x the best so far ({least:.3f} to {most:.3f})"
    if least > 1 + margin:
        return Verdict("positive", "faster", f"faster: {figures}")
    if most < 1 / (1 + margin):
        return Verdict("negative", "slower", f"slower: {figures}")
    if most <= 1 + 2 * margin:
        return Verdict("negative", "no_gain", f"no gain beyond the {margin:.0%} margin: {figures}")
    return Verdict("inconclusive", "too_noisy", f"too noisy to tell: {figures}")


def _overall(timings: Sequence[Timing], ranking_by: Ranking) -> tuple[float, float, float]:
    """The figure that is ranked, between the two ends of its interval."""
    lows, highs = zip(*(median_interval(timing.samples_us) for timing in timings), strict=True)
    combine = _OVERALL[ranking_by]
    return combine(lows), combine([timing.median_us for timing in timings]), combine(highs)
