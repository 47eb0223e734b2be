"""Gathering a run's facts for the template."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.formatting import format_us
from pytest_kernopt.runs import diffs, report, tables
from pytest_kernopt.runs.history import ranking, summaries, wording
from pytest_kernopt.runs.history.records import Evaluation, Iteration
from pytest_kernopt.runs.history.stored import StoredRun
from pytest_kernopt.runs.history.verdicts import overall_interval_us


@dataclass
class _Card:
    iteration: Iteration
    evaluation: Evaluation | None = None
    sections: dict[str, list[str]] = field(default_factory=dict)
    diff_against: int | None = None
    diff: list[diffs.Line] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)


def render(run: StoredRun) -> tuple[str, list[str]]:
    """The page, and what could not be read for it."""
    cards = [_card(run, each) for each in run.iterations]
    evaluations = {card.iteration.iteration: card.evaluation for card in cards if card.evaluation}
    intervals = {n: overall_interval_us(each) for n, each in evaluations.items() if each.timings()}
    kernels = {n: wording.main_kernel(each.profile) for n, each in evaluations.items()}
    rooflines = {n: kernel.roofline for n, kernel in kernels.items() if kernel}
    best, gain = run.manifest.best_iteration, wording.gain_of_best(run)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["us"] = format_us
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    page = template.render(
        name=run.folder.name,
        manifest=run.manifest,
        ranked_by=tables.RANKINGS[run.manifest.scope.ranking_by],
        baseline=ranking.baseline(run.iterations),
        gain=gain,
        notes=wording.unprofiled_leader(run),
        bottleneck=wording.bottleneck(evaluations[best].profile) if best in evaluations else None,
        cards=cards,
        latency=report.latency(run.iterations, intervals, best),
        speedups=report.speedups(gain) if gain else None,
        max_shapes=report.MAX_SHAPES,
        is_profiled=bool(rooflines),
        roofline=report.roofline(rooflines, best),
    )
    return page, [line for card in cards for line in card.damage]


def _card(run: StoredRun, iteration: Iteration) -> _Card:
    card = _Card(iteration)
    try:
        card.evaluation = run.evaluation(iteration)
        card.sections = summaries.sections(iteration, card.evaluation)
    except SetupError as error:
        card.damage.append(str(error))
    earlier = run.iterations[: iteration.iteration]
    before = ranking.fastest(earlier, run.iterations) or (earlier[-1] if earlier else None)
    try:
        card.diff = diffs.between(run.sources(before) if before else None, run.sources(iteration))
        card.diff_against = before.iteration if before else None
    except SetupError as error:
        card.damage.append(str(error))
    return card
