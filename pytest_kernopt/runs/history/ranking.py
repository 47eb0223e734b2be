"""Which iteration is the best. Only comparisons decide, as medians of two sessions drift apart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pytest_kernopt.core.stats import STORED_MARGINS
from pytest_kernopt.runs.history.judge import judge
from pytest_kernopt.runs.history.records import Comparison, Iteration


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
