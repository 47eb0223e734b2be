"""An evaluation's place in its run: its number, its other_versions, its verdict and its tags."""

import math
from collections.abc import Callable, Sequence

from pytest_kernopt.core.records import Record
from pytest_kernopt.runs.history import verdicts
from pytest_kernopt.runs.history.records import Comparison, Evaluation, Iteration, Strategy, Tags
from pytest_kernopt.runs.history.verdicts import (
    BASELINE,
    NotComparable,
    Verdict,
    compare,
    judge,
    judge_alone,
    overall_median_us,
)

_FAR_FASTER = 1.5


class WhyNotPaired(Record, frozen=True):
    """Why the candidate was not timed in turns with a other."""

    reason: str = "another session changed the run meanwhile"
    # Whether the candidate may be the cause, so that its stored times are not to be trusted.
    casts_doubt: bool = False


class Assessment(Record, frozen=True):
    verdict: Verdict
    comparisons: tuple[Comparison, ...] = ()


def with_source(run: Sequence[Iteration], source_hash: str) -> Iteration | None:
    return next((each for each in run if each.source_hash == source_hash), None)


def other_versions(
    run: Sequence[Iteration], same: Iteration | None, against: str
) -> list[Iteration]:
    """The one to judge by, then the fastest if that is another. `same` is being measured again."""
    if same is not None and same.strategy.reason in ("baseline", "wrong_result"):
        return []
    earlier = list(filter(verdicts.is_ranked, run[: same.iteration] if same else run))
    # A first version that could not be timed, or failed, may have been overtaken since.
    others = earlier or [each for each in run if each is not same]
    if (leader := verdicts.fastest(others, run)) is None:
        return []
    is_another = against == "previous" and earlier and earlier[-1] is not leader
    return [earlier[-1], leader] if is_another else [leader]


def assess(
    evaluation: Evaluation,
    other_versions: Sequence[Iteration],
    evaluation_of: Callable[[Iteration], Evaluation],
    why_not_paired: WhyNotPaired,
) -> Assessment:
    if verdict := judge_alone(evaluation):
        return Assessment(verdict)
    if why_not_paired.casts_doubt:
        return Assessment(Verdict("inconclusive", "not_repeatable", why_not_paired.reason))
    try:
        comparisons = tuple(
            compare(evaluation, each.iteration, evaluation_of(each), why_not_paired.reason)
            for each in other_versions
        )
    except NotComparable as error:
        return Assessment(Verdict("inconclusive", "not_comparable", str(error)))
    if not comparisons:
        return Assessment(BASELINE)
    verdict = judge(comparisons[0])
    if verdict.reason == "no_gain":
        verdict = _doubt_of_tie(evaluation, other_versions[0]) or verdict
    return Assessment(verdict, comparisons)


def _doubt_of_tie(evaluation: Evaluation, other: Iteration) -> Verdict | None:
    """Versions that differ in a process-wide setting run the same code when they share one."""
    alone = (other.median_us or 0) / (overall_median_us(evaluation) or math.inf)
    if alone < _FAR_FASTER:
        return None
    explanation = (
        f"it ties with iteration {other.iteration} in one process, but was {alone:.2f}x as fast "
        "alone. Move any process-wide setting into the call; if there is none, the machine has "
        "changed, so run that iteration again"
    )
    return Verdict("inconclusive", "not_repeatable", explanation)


def why_stored_stands(same: Iteration, assessed: Assessment) -> str | None:
    """A second look can settle or overturn a verdict, but one that tells less leaves it."""
    verdict = assessed.verdict
    if same.strategy.reason == "wrong_result" and verdict.reason != "wrong_result":
        return "it has given a wrong result before, which a pass does not undo"
    if same.strategy.outcome not in ("positive", "negative"):
        return None
    if verdict.reason == "profile_failed":
        return "only its profile failed"
    if verdict.outcome == "inconclusive":
        return f"this session could not tell ({verdict.explanation})"
    for old, new in zip(same.comparisons[:1], assessed.comparisons, strict=False):
        if new.why_stored and not old.why_stored:
            return f"this session could not time it in turns ({new.why_stored})"
    return None


def rejudged(run: Sequence[Iteration]) -> list[Iteration]:
    """Those that lost only to a version that has since been rejected, judged without it."""
    run, changed = list(run), []
    for each in list(run):
        if each.strategy.outcome != "negative" or verdicts.is_ranked(
            run[each.comparisons[0].against]
        ):
            continue
        if (leader := verdicts.fastest(run[: each.iteration], run)) is None:
            verdict, comparisons = BASELINE, each.comparisons
        elif chain := verdicts.between(leader, each, run):
            verdict, comparisons = judge(chain), (chain,)
        else:
            continue
        if verdict.outcome == "positive":
            strategy = Strategy(each.strategy.tags, *verdict)
            changed.append(each.replace(strategy=strategy, comparisons=comparisons))
            run[each.iteration] = changed[-1]
    return changed


def enters_memory(iteration: Iteration, run: Sequence[Iteration]) -> bool:
    """Whether it enters the memory. A refinement that fails does not undo the idea that leads."""
    strategy = iteration.strategy
    # ncu's launches can also fail because another process is on the GPU.
    if (
        not strategy.tags
        or strategy.outcome == "inconclusive"
        or strategy.reason == "profile_failed"
    ):
        return False
    if strategy.outcome == "positive":
        return True
    leader = verdicts.fastest(run[: iteration.iteration], run)
    return leader is None or leader.strategy.tags != strategy.tags


def judged(
    iteration: Iteration, evaluation: Evaluation, assessment: Assessment, tags: Tags
) -> Iteration:
    verdict = assessment.verdict
    tags = tags or (("baseline",) if verdict == BASELINE else ())
    return iteration.replace(
        median_us=overall_median_us(evaluation),
        strategy=Strategy(tags, *verdict),
        # A version that proves wrong still links the times of those compared with it.
        comparisons=assessment.comparisons or iteration.comparisons,
    )
