"""An iteration's outcome, from its records alone."""

from __future__ import annotations

from typing import NamedTuple

from pytest_kernopt.core.stats import Speedup
from pytest_kernopt.runs.history.records import Comparison, Evaluation, Outcome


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
