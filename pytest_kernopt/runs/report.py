"""The report's charts. Each is an SVG in a data URI, where no script can run.

What changed between two versions, as lines to show.

Gathering a run's facts for the template.
"""

import base64
import difflib
import io
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from pytest_kernopt.core.cpp_text import as_utf8
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Roofline
from pytest_kernopt.core.sources import Sources
from pytest_kernopt.core.text import format_us, one_line
from pytest_kernopt.runs import tables
from pytest_kernopt.runs.history import summaries, verdicts, wording
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.records import Comparison, Evaluation, Iteration
from pytest_kernopt.runs.history.verdicts import overall_interval_us
from pytest_kernopt.runs.history.wording import case_name

MAX_SHAPES = 40
# Each has its own marker too, for those who cannot tell the colours apart.
_STYLES = {
    "positive": ("#1a7f37", "o"),
    "negative": ("#9a6700", "v"),
    "rejected": ("#cf222e", "x"),
    "inconclusive": ("#6e7781", "s"),
}
_INK, _WIDTH, _MAX_LABEL = "#57606a", 9.0, 60
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.10g}")

# difflib's time grows with the square of the length.
MAX_LINES_COMPARED, MAX_LINES_SHOWN = 5000, 1000
_MAX_LINE = 500
_KINDS = {"+": "added", "-": "removed", "@": "place"}


def latency_chart(
    iterations: Sequence[Iteration], intervals: Mapping[int, tuple[float, float]], best: int | None
) -> str | None:
    if not (times := [each.median_us for each in iterations if each.median_us]):
        return None
    figure, axes = _canvas(3.4)
    for outcome, (colour, marker) in _STYLES.items():
        ours = [each for each in iterations if each.strategy.outcome == outcome]
        for each in ours:
            x, y, label = each.iteration, each.median_us, outcome if each is ours[0] else None
            if y is None:  # It has no time, so it sits on the axis.
                edge = axes.get_xaxis_transform()
                axes.plot(x, 0, marker, color=colour, label=label, transform=edge, clip_on=False)
                continue
            axes.plot(x, y, marker, color=colour, label=label, markersize=5)
            low, high = intervals.get(x, (y, y))
            axes.errorbar(x, y, [[max(0, y - low)], [max(0, high - y)]], color=colour, capsize=5)
            if x == best:
                axes.axhline(y, color=colour, linewidth=0.8, linestyle="--", label="the best")
    if max(times) > 10 * min(times):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(
            LogLocator(subs=(1, 2, 5) if max(times) < 1e3 * min(times) else (1,))
        )
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.1 * max(*times, *(high for _, high in intervals.values())))
    axes.yaxis.set_major_formatter(_PLAIN)
    axes.xaxis.set_major_locator(MaxNLocator(20, integer=True, min_n_ticks=1))
    axes.set(xlabel="iteration", ylabel="median, µs", xlim=(-0.5, len(iterations) - 0.5))
    figure.legend(loc="outside upper right", ncols=5, frameon=False)
    return _uri(figure)


def speedup_chart(gain: Comparison) -> str:
    """Of too many shapes, those that gained least."""
    least = set(sorted(gain.cases, key=lambda name: gain.cases[name].value)[:MAX_SHAPES])
    rows = [(case_name(name), each) for name, each in gain.cases.items() if name in least]
    rows.append(("overall", gain.speedup))
    figure, axes = _canvas(0.9 + 0.3 * len(rows))
    for y, (_, each) in enumerate(rows):
        is_gain, is_loss = each.is_gain(gain.margin), each.is_loss(gain.margin)
        colour, _ = _STYLES["positive" if is_gain else "rejected" if is_loss else "inconclusive"]
        spread = [[each.value - each.low], [each.high - each.value]]
        axes.barh(y, each.value, 0.6, xerr=spread, color=colour, alpha=0.75, capsize=3)
        text = f"{each.value:.3f}x{', slower' * is_loss}"
        axes.annotate(text, (max(1, each.high), y), xytext=(6, -4), textcoords="offset points")
    axes.axvline(1, color=_INK, linewidth=1)
    labels = [one_line(name, _MAX_LABEL) for name, _ in rows]
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.set(xlabel="speedup", xlim=(0, 1.2 * max(1, *(each.high for _, each in rows))))
    axes.invert_yaxis()
    axes.grid(visible=False, axis="y")
    return _uri(figure)


def roofline_chart(rooflines: Mapping[int, Roofline], best: int | None) -> str | None:
    points, roofs = {}, {}
    for number, each in rooflines.items():
        if (
            each.flops_per_s
            and each.bytes_per_s
            and each.peak_flops_per_s
            and each.peak_bytes_per_s
        ):
            points[number] = each.flops_per_s / each.bytes_per_s, each.flops_per_s / 1e12
            roofs[each.arithmetic] = each.peak_bytes_per_s / 1e12, each.peak_flops_per_s / 1e12
    if not points:
        return None
    figure, axes = _canvas(4.2)
    ridges = [flops / bandwidth for bandwidth, flops in roofs.values()]
    intensities = [*ridges, *(x for x, _ in points.values())]
    left, right = min(intensities) / 4, max(intensities) * 4
    for unit, (bandwidth, flops) in roofs.items():
        label = (
            f"{one_line(unit or '', _MAX_LABEL)} {flops:,.0f} TFLOP/s, DRAM {bandwidth:.2f} TB/s"
        )
        axes.plot([left, flops / bandwidth, right], [left * bandwidth, flops, flops], label=label)
    for number, point in points.items():
        axes.plot(*point, "o", color=_STYLES["positive"][0] if number == best else _INK)
        name = f"iteration {number}{', the best' * (number == best)}"
        axes.annotate(name, point, xytext=(7, -4), textcoords="offset points")
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte of DRAM traffic", ylabel="TFLOP/s")
    axes.set_xlim(left, right)
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1e3 * low else (1,)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_PLAIN)
        axis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return _uri(figure)


def _canvas(height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return figure, axes


def _uri(figure: Figure) -> str:
    svg = io.BytesIO()
    # The browser draws the text, in whatever script, so matplotlib's missing glyphs do not matter.
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.simplefilter("ignore", UserWarning)
        figure.savefig(svg, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


class DiffLine(NamedTuple):
    kind: str
    text: str


def diff_lines(before: Sources | None, after: Sources) -> list[DiffLine]:
    lines = list(itertools.islice(_lines(before, after), MAX_LINES_SHOWN + 1))
    if len(lines) > MAX_LINES_SHOWN:
        lines[-1] = DiffLine("file", f"cut at {MAX_LINES_SHOWN:,} lines")
    return lines


def _lines(before: Sources | None, after: Sources) -> Iterator[DiffLine]:
    main = next(iter(after.files))
    old, new = _texts(before, main), _texts(after, main)
    for name in new | old:
        first, second = old.get(name, []), new.get(name, [])
        if first == second:
            continue
        yield DiffLine("file", name)
        if before is None:
            yield from (DiffLine("same", text[:_MAX_LINE]) for text in second)
        elif max(len(first), len(second)) > MAX_LINES_COMPARED:
            yield DiffLine(
                "place", f"changed; not compared, as it is over {MAX_LINES_COMPARED:,} lines"
            )
        else:
            body = itertools.islice(difflib.unified_diff(first, second, lineterm=""), 2, None)
            yield from (DiffLine(_KINDS.get(text[0], "same"), text[:_MAX_LINE]) for text in body)


def _texts(sources: Sources | None, main: str) -> dict[str, list[str]]:
    """The first file goes by `main`, as each snapshot gives it another name."""
    return {
        name if position else main: as_utf8(content).decode("utf-8", "replace").splitlines()
        for position, (name, content) in enumerate(sources.files.items() if sources else ())
    }


@dataclass
class _Card:
    iteration: Iteration
    evaluation: Evaluation | None = None
    sections: dict[str, list[str]] = field(default_factory=dict)
    diff_against: int | None = None
    diff: list[DiffLine] = field(default_factory=list)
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
        baseline=verdicts.baseline(run.iterations),
        gain=gain,
        notes=wording.unprofiled_leader(run),
        bottleneck=wording.bottleneck(evaluations[best].profile) if best in evaluations else None,
        cards=cards,
        latency=latency_chart(run.iterations, intervals, best),
        speedups=speedup_chart(gain) if gain else None,
        max_shapes=MAX_SHAPES,
        is_profiled=bool(rooflines),
        roofline=roofline_chart(rooflines, best),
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
    before = verdicts.fastest(earlier, run.iterations) or (earlier[-1] if earlier else None)
    try:
        card.diff = diff_lines(run.sources(before) if before else None, run.sources(iteration))
        card.diff_against = before.iteration if before else None
    except SetupError as error:
        card.damage.append(str(error))
    return card
