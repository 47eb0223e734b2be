"""The Markdown files of a run. Users' text goes in code blocks, where it stays text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_kernopt import tables
from pytest_kernopt.diagnosis.text import describe
from pytest_kernopt.loop.memory import Entry
from pytest_kernopt.loop.records import Evaluation, Iteration, Manifest
from pytest_kernopt.loop.tags import HEADING


def describe_iteration(iteration: Iteration) -> str:
    strategy = iteration.strategy
    tags = ", ".join(strategy.tags) or "unlabelled"
    unchecked = "" if iteration.has_reference else "; NOT CHECKED, as there is no reference"
    return (
        f"iteration {iteration.iteration} [{tags}]: {strategy.outcome}, "
        f"{strategy.explanation}{unchecked}"
    )


def iteration_summary(iteration: Iteration, evaluation: Evaluation) -> str:
    failures = [
        line
        for test in evaluation.tests
        if test.status == "failed"
        for line in (test.name, *(f"  {line}" for line in test.message.splitlines()))
    ]
    return document(
        f"# Iteration {iteration.iteration}",
        *_evidence(iteration, evaluation),
        *section("Failures", failures),
    )


def proposal(iteration: Iteration, evaluation: Evaluation, memory: Sequence[Entry]) -> str:
    def strategies(*outcomes: str) -> list[str]:
        return [
            f"{', '.join(entry.strategy.tags)}: {entry.strategy.explanation}"
            for entry in memory
            if entry.strategy.outcome in outcomes
        ]

    return document(
        f"# Proposal for iteration {iteration.iteration + 1}",
        *_evidence(iteration, evaluation),
        *section("Preferred strategies", strategies("positive")),
        *section("Blocked strategies", strategies("negative", "rejected")),
        "## Plan",
        "<!-- What the next version changes, and which figure should move. -->",
        HEADING,
        "<!-- One bullet per idea in the next version, such as: - wider_loads -->",
    )


def final_summary(manifest: Manifest) -> str:
    best = manifest.best
    if best is None or best.median_us is None:
        best_lines = ["none: no iteration has been timed and passed"]
    else:
        median = tables.format_us(best.median_us)
        best_lines = [best.kernel_path, f"{median} ({tables.RANKINGS[manifest.scope.ranking_by]})"]
    return document(
        "# Run summary",
        *section("Conditions", [manifest.scope.device, f"tolerance: {manifest.scope.tolerance}"]),
        *section("Best version", best_lines),
        *section("Iterations", [describe_iteration(each) for each in manifest.iterations]),
    )


def _evidence(iteration: Iteration, evaluation: Evaluation) -> list[str]:
    overview = [
        describe_iteration(iteration),
        tables.describe_device(evaluation.device),
        *tables.coverage_lines(evaluation.tests),
    ]
    return [
        *section("Result", overview),
        *section("Build", tables.build_table(evaluation.tests)),
        *section("Times", tables.timing_table(evaluation.tests)),
        *section("Diagnosis", describe(evaluation.profile)),
        *section(
            "Launches", [] if evaluation.profile else tables.footprint_table(evaluation.tests)
        ),
    ]


def section(title: str, lines: Sequence[str]) -> list[str]:
    if not lines:
        return []
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [f"## {title}", f"{fence}text\n{text}\n{fence}"]


def document(*blocks: str) -> str:
    return "\n\n".join(blocks) + "\n"
