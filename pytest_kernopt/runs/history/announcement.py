"""The lines that end a session: verdict, speedup, bottleneck, and what to try next."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from pytest_kernopt.runs.history import layout, wording
from pytest_kernopt.runs.history.run import Recorded
from pytest_kernopt.runs.history.tags import HEADING


def announce(recorded: Recorded, show: Callable[[Path], str]) -> list[str]:
    run, iteration = recorded.run, recorded.iteration
    lines = list(recorded.warnings)
    if not recorded.is_new:
        lines.append(f"the source is iteration {iteration.iteration}'s, so no iteration is used up")
    if recorded.why_stored_stands:
        lines.append(f"note: the stored verdict stands, as {recorded.why_stored_stands}")
    if recorded.block is not None:
        strategy = iteration.strategy
        is_lifted = strategy.outcome == "positive" and strategy.tags not in recorded.blocked
        lifted = "; this result lifts the block" * is_lifted
        lines.append(
            f"note: it repeats a blocked strategy{lifted}. {wording.lesson(recorded.block)}"
        )
    if not iteration.strategy.tags and iteration.iteration > 0:
        lines.append(
            "note: with no tags the memory learns nothing. Run this version again with "
            f"--kernopt-tags=IDEA, and next time fill in the proposal's {HEADING}"
        )
    lines += [
        *wording.verdict_lines(iteration),
        *wording.best_lines(run),
        *_outlook(recorded, show),
    ]
    if (limit := run.manifest.max_iterations) is not None and len(run.iterations) >= limit:
        return [*lines, f"the run is complete: {show(run.folder / layout.FINAL_SUMMARY)}"]
    return [*lines, f"plan the next version in {show(run.next_proposal)}"]


def _outlook(recorded: Recorded, show: Callable[[Path], str]) -> list[str]:
    run, iteration, leader = recorded.run, recorded.iteration, recorded.run.leader
    steps = []
    if iteration.strategy.outcome == "rejected":
        steps.append("mend the failure above")
    elif iteration.strategy.reason == "too_noisy":
        steps.append("run it again on a quiet machine, or with a longer --benchmark-max-time")
    if leader is not None and leader != iteration:
        steps.append(f"go back to {show(run.folder / leader.kernel_path)}")
    lines = [f"next: {', or '.join(steps)}"] if steps else []
    if leader is None:
        return lines
    evaluation = run.evaluation(leader)
    whose = "" if leader == iteration else f" of iteration {leader.iteration}"
    if (bottleneck := wording.bottleneck(evaluation.profile)) is None:
        remedy = "add --ncu" if evaluation.device.kind == "cuda" else "that takes a GPU and --ncu"
        return [*lines, f"bottleneck{whose}: not profiled; {remedy}"]
    changes = wording.open_changes(evaluation.profile, recorded.blocked)
    advice = [f"try [{change.tag}]: {change.text}" for change in changes[:1]]
    return [*lines, f"bottleneck{whose}: {bottleneck}", *advice]
