"""Ranks several kernels of one problem by speed. Those that noise cannot part share a rank."""

import collections
from collections.abc import Mapping

from pytest_kernopt.core.stats import Speedup
from pytest_kernopt.core.text import Table, format_us
from pytest_kernopt.runs.history import verdicts
from pytest_kernopt.runs.history.records import Evaluation
from pytest_kernopt.runs.tables import RANKINGS

# Paired timings give this number to the kernel that all others are timed against.
FASTEST = 0
_SAME = Speedup(1, 1, 1)
# If more kernels than this go unranked for one reason, they are counted and not named.
_MOST_NAMED = 3


def fastest_first(evaluations: Mapping[str, Evaluation]) -> list[str]:
    """Return the labels of the kernels that can be ranked, the fastest by its own times first.

    Those are the kernels that passed, and that timed every case that any of them did.
    """
    medians = {label: verdicts.overall_median_us(evaluations[label]) or 0 for label in evaluations}
    timed = {label: evaluations[label].timings().keys() for label in medians if medians[label]}
    every_case = set().union(*timed.values())
    return sorted((label for label in timed if timed[label] == every_case), key=medians.__getitem__)


def table(evaluations: Mapping[str, Evaluation], why_not_paired: str) -> Table:
    """Return the ranking as a table, with the reason for each kernel that is not ranked."""
    ranked, comparisons = fastest_first(evaluations), []
    unranked = {label: _why_unranked(evaluations[label]) for label in evaluations.keys() - ranked}
    speedups = dict.fromkeys(ranked[:1], _SAME)
    for label in ranked[1:]:
        try:
            anchor = evaluations[ranked[0]]
            comparison = verdicts.compare(evaluations[label], FASTEST, anchor, why_not_paired)
            comparisons.append(comparison)
            speedups[label] = comparison.speedup
        except verdicts.NotComparable as error:
            unranked[label] = str(error)
    margin = max((comparison.margin for comparison in comparisons), default=0.0)
    ranks = _ranks(speedups, margin)
    rows = []
    for label, rank in ranks.items():
        is_tied = list(ranks.values()).count(rank) > 1
        median = format_us(verdicts.overall_median_us(evaluations[label]) or 0)
        ratio = "-" if label == ranked[0] else str(speedups[label].inverse())
        rows.append((label, f"{rank}=" if is_tied else str(rank), median, ratio))
    rows += [(label, "-", "-", "-") for label in sorted(unranked)]
    notes = [f"NOT RANKED: {who}: {why}" for who, why in _grouped(unranked)]
    if comparisons:
        is_stored = any(comparison.why_stored for comparison in comparisons)
        how = f"timed one after another, as {why_not_paired}" if is_stored else "timed in turns"
        notes.insert(0, f"{how}; = marks a tie: no difference beyond noise and {margin:.0%}")
    ranking_by = next(iter(evaluations.values())).ranking_by
    header = ("kernel", "rank", RANKINGS[ranking_by], "time over the first's")
    return Table((header, *rows), tuple(notes))


def _ranks(speedups: Mapping[str, Speedup], margin: float) -> dict[str, int]:
    """Rank each kernel against the first of the rank before it, so that ties do not add up."""
    ranks: dict[str, int] = {}
    first = ""
    for place, label in enumerate(sorted(speedups, key=lambda name: -speedups[name].value), 1):
        if not ranks or speedups[first].then(speedups[label].inverse()).is_gain(margin):
            first, ranks[label] = label, place
        ranks[label] = ranks[first]
    return ranks


def _grouped(reasons: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return pairs of a kernel and its reason, with a count where many kernels share a reason."""
    counts = collections.Counter(reasons.values())
    named = (
        (f"{counts[why]} kernels" if counts[why] > _MOST_NAMED else label, why)
        for label, why in sorted(reasons.items())
    )
    return list(dict.fromkeys(named))


def _why_unranked(evaluation: Evaluation) -> str:
    verdict = verdicts.judge_alone(evaluation)
    return verdict.explanation if verdict else "it was not timed on every shape"
