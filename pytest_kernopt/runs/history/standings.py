"""Several kernels of one problem, in order of speed. Those that noise cannot part share a rank."""

import collections
from collections.abc import Mapping

from pytest_kernopt.core.stats import Speedup
from pytest_kernopt.core.text import Table, format_us
from pytest_kernopt.runs.history.records import Comparison, Evaluation
from pytest_kernopt.runs.history.verdicts import (
    NotComparable,
    compare,
    judge_alone,
    overall_median_us,
)
from pytest_kernopt.runs.tables import RANKINGS

# What the duels call the kernel that all others are timed against.
ANCHOR = 0
_SAME = Speedup(1, 1, 1)
# Of those that go unranked for one reason.
_MOST_NAMED = 3


def by_own_times(evaluations: Mapping[str, Evaluation]) -> list[str]:
    """Those that passed and timed every case that any of them did, the fastest first."""
    medians = {label: overall_median_us(each) or 0 for label, each in evaluations.items()}
    timed = {label: evaluations[label].timings().keys() for label in medians if medians[label]}
    every_case = set().union(*timed.values())
    return sorted((label for label in timed if timed[label] == every_case), key=medians.__getitem__)


def table(evaluations: Mapping[str, Evaluation], why_not_paired: str) -> Table:
    ranked, comparisons = by_own_times(evaluations), dict[str, Comparison]()
    unranked = {label: _why_unranked(evaluations[label]) for label in evaluations.keys() - ranked}
    for label in ranked[1:]:
        try:
            anchor = evaluations[ranked[0]]
            comparisons[label] = compare(evaluations[label], ANCHOR, anchor, why_not_paired)
        except NotComparable as error:
            unranked[label] = str(error)
    speedups = dict.fromkeys(ranked[:1], _SAME) | {n: c.speedup for n, c in comparisons.items()}
    margin = max((each.margin for each in comparisons.values()), default=0.0)
    ranks = _ranks(speedups, margin)
    rows = [
        (
            label,
            f"{rank}{'=' * (list(ranks.values()).count(rank) > 1)}",
            format_us(overall_median_us(evaluations[label]) or 0),
            str(speedups[label].inverse()) if label in comparisons else "-",
        )
        for label, rank in ranks.items()
    ]
    rows += [(label, "-", "-", "-") for label in sorted(unranked)]
    notes = [f"NOT RANKED: {who}: {why}" for who, why in _grouped(unranked)]
    if comparisons:
        is_stored = any(each.why_stored for each in comparisons.values())
        how = f"timed one after another, as {why_not_paired}" if is_stored else "timed in turns"
        notes.insert(0, f"{how}; = marks a tie: no difference beyond noise and {margin:.0%}")
    ranking_by = next(iter(evaluations.values())).ranking_by
    heads = ("kernel", "rank", RANKINGS[ranking_by], "time over the first's")
    return Table((heads, *rows), tuple(notes))


def _ranks(speedups: Mapping[str, Speedup], margin: float) -> dict[str, int]:
    """Each is held against the first of the rank before it, so that ties do not add up."""
    ranks: dict[str, int] = {}
    first = ""
    for place, label in enumerate(sorted(speedups, key=lambda each: -speedups[each].value), 1):
        if not ranks or speedups[first].then(speedups[label].inverse()).is_gain(margin):
            first, ranks[label] = label, place
        ranks[label] = ranks[first]
    return ranks


def _grouped(reasons: Mapping[str, str]) -> list[tuple[str, str]]:
    counts = collections.Counter(reasons.values())
    named = (
        (f"{counts[why]} kernels" if counts[why] > _MOST_NAMED else label, why)
        for label, why in sorted(reasons.items())
    )
    return list(dict.fromkeys(named))


def _why_unranked(evaluation: Evaluation) -> str:
    verdict = judge_alone(evaluation)
    return verdict.explanation if verdict else "it was not timed on every shape"
