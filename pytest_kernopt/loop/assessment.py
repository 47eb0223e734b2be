"""An evaluation's place in its run: its number, its rivals, its verdict and its tags."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_kernopt.loop import ranking
from pytest_kernopt.loop.comparing import NotComparable, compare, overall_median_us
from pytest_kernopt.loop.judge import BASELINE, Verdict, judge, judge_alone
from pytest_kernopt.loop.records import Comparison, Evaluation, Iteration, Strategy, Tags


@dataclass(frozen=True)
class NoDuel:
    """Why the candidate was not timed in turns with a rival."""

    reason: str = "another session changed the run meanwhile"
    # Whether the candidate may be the cause, so that its stored times are not to be trusted.
    casts_doubt: bool = False


@dataclass(frozen=True)
class Assessment:
    verdict: Verdict
    comparisons: tuple[Comparison, ...] = ()


def with_source(run: Sequence[Iteration], source_hash: str) -> Iteration | None:
    return next((each for each in run if each.source_hash == source_hash), None)


def rivals(run: Sequence[Iteration], same: Iteration | None, against: str) -> list[Iteration]:
    """The one to judge by, then the fastest if that is another. `same` is being measured again."""
    if same is not None and same.strategy.reason in ("baseline", "wrong_result"):
        return []
    earlier = list(filter(ranking.is_ranked, run[: same.iteration] if same else run))
    # A first version that could not be timed, or failed, may have been overtaken since.
    others = earlier or [each for each in run if each is not same]
    if (leader := ranking.fastest(others, run)) is None:
        return []
    is_another = against == "previous" and earlier and earlier[-1] is not leader
    return [earlier[-1], leader] if is_another else [leader]


def assess(
    evaluation: Evaluation,
    opponents: Sequence[Iteration],
    evaluation_of: Callable[[Iteration], Evaluation],
    no_duel: NoDuel,
) -> Assessment:
    if verdict := judge_alone(evaluation):
        return Assessment(verdict)
    if no_duel.casts_doubt:
        return Assessment(Verdict("inconclusive", "not_repeatable", no_duel.reason))
    try:
        comparisons = tuple(
            compare(evaluation, each.iteration, evaluation_of(each), no_duel.reason)
            for each in opponents
        )
    except NotComparable as error:
        return Assessment(Verdict("inconclusive", "not_comparable", str(error)))
    return Assessment(judge(comparisons[0]) if comparisons else BASELINE, comparisons)


def why_stored_stands(same: Iteration, verdict: Verdict) -> str | None:
    """A second look can settle or overturn a verdict, but one that tells nothing leaves it."""
    if same.strategy.reason == "wrong_result" and verdict.reason != "wrong_result":
        return "it has given a wrong result before, which a pass does not undo"
    if verdict.outcome == "inconclusive" and same.strategy.outcome in ("positive", "negative"):
        return f"this session could not tell ({verdict.explanation})"
    return None


def judged(
    iteration: Iteration, evaluation: Evaluation, assessment: Assessment, tags: Tags
) -> Iteration:
    verdict = assessment.verdict
    tags = tags or (("baseline",) if verdict == BASELINE else ())
    return dataclasses.replace(
        iteration,
        median_us=overall_median_us(evaluation),
        strategy=Strategy(tags, *verdict),
        # A version that proves wrong still links the times of those compared with it.
        comparisons=assessment.comparisons or iteration.comparisons,
    )
