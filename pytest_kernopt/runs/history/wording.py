"""A run's verdicts as plain lines, the same in the terminal, the summaries and the report."""

from collections.abc import Collection, Sequence

from pytest_kernopt.core.records import Change, KernelProfile
from pytest_kernopt.core.text import format_us, plural, short
from pytest_kernopt.profiling.diagnosis.comparison import longest_first
from pytest_kernopt.runs import tables
from pytest_kernopt.runs.history import verdicts
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.memory import Entry
from pytest_kernopt.runs.history.records import Comparison, Iteration, Tags

_SLOWER_SHOWN = 3


def label(tags: Tags) -> str:
    return ", ".join(tags) or "unlabelled"


def case_name(full_label: str) -> str:
    return full_label.partition("::")[2] or full_label


def headline(iteration: Iteration) -> str:
    strategy = iteration.strategy
    unchecked = "" if iteration.has_reference else "; NOT CHECKED, as there is no reference"
    return (
        f"iteration {iteration.iteration} [{label(strategy.tags)}]: {strategy.outcome}, "
        f"{strategy.explanation}{unchecked}"
    )


def verdict_lines(iteration: Iteration) -> list[str]:
    lines = [headline(iteration)]
    for comparison in iteration.comparisons[:1]:
        if iteration.strategy.outcome == "positive":
            lines += slower_cases(comparison)
        if comparison.why_stored:
            lines.append(
                f"note: judged by stored times, with a {comparison.margin:.0%} margin: "
                f"{comparison.why_stored}"
            )
    others = iteration.comparisons[1:]
    return lines + [f"against the fastest, iteration {c.against}: {c.speedup}" for c in others]


def slower_cases(comparison: Comparison) -> list[str]:
    slower = [(name, s) for name, s in comparison.cases.items() if s.is_loss(comparison.margin)]
    slower.sort(key=lambda case: case[1].value)
    lines = [f"note: slower on {case_name(name)}: {s}" for name, s in slower[:_SLOWER_SHOWN]]
    hidden = len(slower) - len(lines)
    return lines + [f"note: slower on {plural(hidden, 'other shape')}"] * bool(hidden)


def best_lines(run: StoredRun) -> list[str]:
    if (best := run.manifest.best) is None or best.median_us is None:
        return []
    figure = tables.RANKINGS[run.manifest.scope.ranking_by]
    line = f"best so far: iteration {best.iteration}, {format_us(best.median_us)} ({figure})"
    if gain := gain_of_best(run):
        line += f", {gain.speedup} against the baseline"
    return [line, *unprofiled_leader(run)]


def unprofiled_leader(run: StoredRun) -> list[str]:
    if (leader := run.leader) is None or leader.full_report or leader == run.manifest.best:
        return []
    return [
        f"note: iteration {leader.iteration} is as fast or faster, but this run profiles and it "
        "has no full report. Run it with --ncu, which uses up no iteration"
    ]


def gain_of_best(run: StoredRun) -> Comparison | None:
    baseline, best = verdicts.baseline(run.iterations), run.manifest.best
    return verdicts.between(baseline, best, run.iterations) if baseline and best else None


def main_kernel(profile: Sequence[KernelProfile]) -> KernelProfile | None:
    return longest_first(profile)[0].longest if profile else None


def bottleneck(profile: Sequence[KernelProfile]) -> str | None:
    if (kernel := main_kernel(profile)) is None:
        return None
    evidence = f": {kernel.findings[0].evidence}" if kernel.findings else ""
    limit = ", at the hardware's limit" * kernel.at_limit
    return f"{kernel.bottleneck} in {short(kernel.name)}{limit}{evidence}"


def open_changes(profile: Sequence[KernelProfile], blocked: Collection[Tags]) -> list[Change]:
    """The diagnosis's advice, best first, less what the memory blocks."""
    kernel = main_kernel(profile)
    changes = (change for each in (kernel.findings if kernel else ()) for change in each.changes)
    return [change for change in changes if (change.tag,) not in blocked]


def lesson(entry: Entry) -> str:
    evidence = entry.decisive
    tries = f"; tried {entry.times_tried} times" * (entry.times_tried > 1)
    place = f"{evidence.run}, iteration {evidence.iteration}{tries}"
    return f"{label(entry.tags)}: {evidence.explanation} [{place}]"
