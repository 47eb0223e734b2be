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
    """Return a strategy's tags as text."""
    return ", ".join(tags) or "unlabelled"


def case_name(full_label: str) -> str:
    """Return a case's label without the test's file."""
    return full_label.partition("::")[2] or full_label


def headline(iteration: Iteration) -> str:
    """Return one line with an iteration's number, strategy and verdict."""
    strategy = iteration.strategy
    unchecked = "" if iteration.has_reference else "; NOT CHECKED, as there is no reference"
    return (
        f"iteration {iteration.iteration} [{label(strategy.tags)}]: {strategy.outcome}, "
        f"{strategy.explanation}{unchecked}"
    )


def verdict_lines(iteration: Iteration) -> list[str]:
    """Return an iteration's headline, and what else its comparisons show."""
    lines = [headline(iteration)]
    if not iteration.comparisons:
        return lines
    deciding, *others = iteration.comparisons
    if iteration.strategy.outcome == "positive":
        lines += _slower_cases(deciding)
    if why := deciding.why_stored:
        lines.append(f"note: judged by stored times, with a {deciding.margin:.0%} margin: {why}")
    for other in others:
        lines.append(f"against the fastest, iteration {other.against}: {other.speedup}")
    return lines


def _slower_cases(comparison: Comparison) -> list[str]:
    cases = comparison.cases
    slower = [name for name, speedup in cases.items() if speedup.is_loss(comparison.margin)]
    slower.sort(key=lambda name: cases[name].value)
    lines = [f"note: slower on {case_name(name)}: {cases[name]}" for name in slower[:_SLOWER_SHOWN]]
    if hidden := len(slower) - len(lines):
        lines.append(f"note: slower on {plural(hidden, 'other shape')}")
    return lines


def best_lines(run: StoredRun) -> list[str]:
    """Return the lines that name the best iteration so far, if there is one."""
    if (best := run.manifest.best) is None or best.median_us is None:
        return []
    figure = tables.RANKINGS[run.manifest.scope.ranking_by]
    line = f"best so far: iteration {best.iteration}, {format_us(best.median_us)} ({figure})"
    if gain := gain_of_best(run):
        line += f", {gain.speedup} against the baseline"
    return [line, *unprofiled_leader(run)]


def unprofiled_leader(run: StoredRun) -> list[str]:
    """Return a note if the fastest iteration is not the best only for lack of a full report."""
    if (leader := run.leader) is None or leader.full_report or leader == run.manifest.best:
        return []
    return [
        f"note: iteration {leader.iteration} is as fast or faster, but this run profiles and it "
        "has no full report. Run it with --ncu, which uses up no iteration"
    ]


def gain_of_best(run: StoredRun) -> Comparison | None:
    """Return the best iteration's comparison with the baseline, if they differ and are linked."""
    baseline, best = verdicts.baseline(run.iterations), run.manifest.best
    return verdicts.between(baseline, best, run.iterations) if baseline and best else None


def main_kernel(profile: Sequence[KernelProfile]) -> KernelProfile | None:
    """Return the longest launch of the kernel that takes the most time."""
    return longest_first(profile)[0].longest if profile else None


def bottleneck(profile: Sequence[KernelProfile]) -> str | None:
    """Return a line that says what holds the main kernel back, or None without a profile."""
    if (kernel := main_kernel(profile)) is None:
        return None
    evidence = f": {kernel.findings[0].evidence}" if kernel.findings else ""
    limit = ", at the hardware's limit" if kernel.at_limit else ""
    return f"{kernel.bottleneck} in {short(kernel.name)}{limit}{evidence}"


def open_changes(profile: Sequence[KernelProfile], blocked: Collection[Tags]) -> list[Change]:
    """Return the diagnosis's advice, best first, without what the memory blocks."""
    kernel = main_kernel(profile)
    findings = kernel.findings if kernel else ()
    changes = (change for finding in findings for change in finding.changes)
    return [change for change in changes if (change.tag,) not in blocked]


def lesson(entry: Entry) -> str:
    """Return one line that says how a strategy fared, and where."""
    evidence = entry.decisive
    tries = f"; tried {entry.times_tried} times" if entry.times_tried > 1 else ""
    place = f"{evidence.run}, iteration {evidence.iteration}{tries}"
    return f"{label(entry.tags)}: {evidence.explanation} [{place}]"
