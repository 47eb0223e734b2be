"""A run's HTML report: the facts, charts and source diffs that fill report.html.

Each chart is an SVG in a data URI, where no script can run.
"""

import base64
import difflib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from pytest_kernopt.core.cpp_text import as_utf8
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Roofline
from pytest_kernopt.core.sources import Sources
from pytest_kernopt.core.text import format_us, one_line
from pytest_kernopt.runs import tables
from pytest_kernopt.runs.comparison import cases as compared
from pytest_kernopt.runs.comparison import plot, table
from pytest_kernopt.runs.history import summaries, verdicts, wording
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.records import Comparison, Evaluation, Iteration

_MAX_SHAPES = 40
# Each outcome has its own marker too, for those who cannot tell the colours apart.
_STYLES = {
    "positive": ("#1a7f37", "o"),
    "negative": ("#9a6700", "v"),
    "rejected": ("#cf222e", "x"),
    "inconclusive": ("#6e7781", "s"),
}
_GREY, _WIDTH_INCHES, _MAX_LABEL = "#57606a", 9.0, 60
_PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,.10g}")

# difflib's time grows with the square of the length.
_MAX_LINES_COMPARED, _MAX_LINES_SHOWN = 5000, 1000
_MAX_LINE_LENGTH = 500
_DIFF_KINDS = {"+": "added", "-": "removed", "@": "place"}


class _DiffLine(NamedTuple):
    """A line of a diff. `kind` is its CSS class."""

    kind: str
    text: str


@dataclass
class _Card:
    """What the page shows of one iteration. `damage` says what could not be read."""

    iteration: Iteration
    evaluation: Evaluation | None = None
    sections: dict[str, list[str]] = field(default_factory=dict)
    diff_against: int | None = None
    diff: list[_DiffLine] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)


def render(run: StoredRun) -> tuple[str, list[str]]:
    """Return the page, and a message for each file that could not be read for it."""
    cards = [_card(run, iteration) for iteration in run.iterations]
    evaluations = {card.iteration.iteration: card.evaluation for card in cards if card.evaluation}
    intervals, rooflines = {}, {}
    for number, evaluation in evaluations.items():
        if evaluation.timings():
            intervals[number] = verdicts.overall_interval_us(evaluation)
        if kernel := wording.main_kernel(evaluation.profile):
            rooflines[number] = kernel.roofline
    best, gain = run.manifest.best_iteration, wording.gain_of_best(run)
    shown = evaluations.get(best) if best is not None else None
    cases = compared.of_tests(shown.tests if shown else ())
    cases = [case for case in cases if len(case.compared.implementations) > 1]
    page = _template("report.html").render(
        **_comparison(cases, run.manifest.scope.device),
        name=run.folder.name,
        manifest=run.manifest,
        ranked_by=tables.RANKINGS[run.manifest.scope.ranking_by],
        baseline=verdicts.baseline(run.iterations),
        gain=gain,
        notes=wording.unprofiled_leader(run),
        bottleneck=wording.bottleneck(evaluations[best].profile) if best in evaluations else None,
        cards=cards,
        latency=_latency_chart(run.iterations, intervals, best),
        speedups=_speedup_chart(gain) if gain else None,
        max_shapes=_MAX_SHAPES,
        is_profiled=bool(rooflines),
        roofline=_roofline_chart(rooflines, best),
    )
    return page, [line for card in cards for line in card.damage]


def render_comparison(name: str, cases: Sequence[compared.ComparedCase]) -> str:
    """Return the page for the cases of a file of pytest-benchmark's."""
    return _template("benchmarks.html").render(name=name, **_comparison(cases, None))


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["us"] = format_us
    return environment.get_template(name)


def _comparison(cases: Sequence[compared.ComparedCase], device: str | None) -> dict[str, object]:
    """Return what comparison.html shows. One shape makes no curve."""
    return {
        "strongest": table.strongest_lines(cases),
        "comparison": table.comparison_table(cases).lines() if cases else [],
        "curves": _data_uri(plot.draw(cases, device)) if len(cases) > 1 else None,
    }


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
        card.diff = _diff(run.sources(before) if before else None, run.sources(iteration))
        card.diff_against = before.iteration if before else None
    except SetupError as error:
        card.damage.append(str(error))
    return card


def _latency_chart(
    iterations: Sequence[Iteration], intervals: Mapping[int, tuple[float, float]], best: int | None
) -> str | None:
    if not (times := [iteration.median_us for iteration in iterations if iteration.median_us]):
        return None
    figure, axes = _canvas(3.4)
    for outcome, (colour, marker) in _STYLES.items():
        group = [iteration for iteration in iterations if iteration.strategy.outcome == outcome]
        for iteration in group:
            x, y = iteration.iteration, iteration.median_us
            label = outcome if iteration is group[0] else None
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
        _set_log_ticks(axes, min(times), max(times))
    else:
        axes.set_ylim(0, 1.1 * max(*times, *(high for _, high in intervals.values())))
    axes.yaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.xaxis.set_major_locator(MaxNLocator(20, integer=True, min_n_ticks=1))
    axes.set(xlabel="iteration", ylabel="median, µs", xlim=(-0.5, len(iterations) - 0.5))
    figure.legend(loc="outside upper right", ncols=5, frameon=False)
    return _data_uri(figure)


def _speedup_chart(gain: Comparison) -> str:
    """Chart the speedup on each shape. Where there are too many, keep those that gained least."""
    least = set(sorted(gain.cases, key=lambda name: gain.cases[name].value)[:_MAX_SHAPES])
    rows = [(wording.case_name(name), gain.cases[name]) for name in gain.cases if name in least]
    rows.append(("overall", gain.speedup))
    figure, axes = _canvas(0.9 + 0.3 * len(rows))
    for y, (_, speedup) in enumerate(rows):
        is_gain, is_loss = speedup.is_gain(gain.margin), speedup.is_loss(gain.margin)
        colour, _ = _STYLES["positive" if is_gain else "rejected" if is_loss else "inconclusive"]
        spread = [[speedup.value - speedup.low], [speedup.high - speedup.value]]
        axes.barh(y, speedup.value, 0.6, xerr=spread, color=colour, alpha=0.75, capsize=3)
        text = f"{speedup.value:.3f}x{', slower' if is_loss else ''}"
        axes.annotate(text, (max(1, speedup.high), y), xytext=(6, -4), textcoords="offset points")
    axes.axvline(1, color=_GREY, linewidth=1)
    labels = [one_line(name, _MAX_LABEL) for name, _ in rows]
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.set(xlabel="speedup", xlim=(0, 1.2 * max(1, *(speedup.high for _, speedup in rows))))
    axes.invert_yaxis()
    axes.grid(visible=False, axis="y")
    return _data_uri(figure)


def _roofline_chart(rooflines: Mapping[int, Roofline], best: int | None) -> str | None:
    points, roofs = {}, {}
    for number, roofline in rooflines.items():
        flops, peak_flops = roofline.flops_per_s, roofline.peak_flops_per_s
        bandwidth, peak_bandwidth = roofline.bytes_per_s, roofline.peak_bytes_per_s
        if flops and bandwidth and peak_flops and peak_bandwidth:
            points[number] = flops / bandwidth, flops / 1e12
            roofs[roofline.arithmetic] = peak_bandwidth / 1e12, peak_flops / 1e12
    if not points:
        return None
    figure, axes = _canvas(4.2)
    ridges = [flops / bandwidth for bandwidth, flops in roofs.values()]
    intensities = [*ridges, *(intensity for intensity, _ in points.values())]
    left, right = min(intensities) / 4, max(intensities) * 4
    for unit, (bandwidth, flops) in roofs.items():
        peaks = f"{flops:,.0f} TFLOP/s, DRAM {bandwidth:.2f} TB/s"
        label = f"{one_line(unit or '', _MAX_LABEL)} {peaks}"
        axes.plot([left, flops / bandwidth, right], [left * bandwidth, flops, flops], label=label)
    for number, point in points.items():
        axes.plot(*point, "o", color=_STYLES["positive"][0] if number == best else _GREY)
        name = f"iteration {number}{', the best' if number == best else ''}"
        axes.annotate(name, point, xytext=(7, -4), textcoords="offset points")
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte of DRAM traffic", ylabel="TFLOP/s")
    axes.set_xlim(left, right)
    _set_log_ticks(axes, *axes.get_ylim())
    axes.yaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.xaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return _data_uri(figure)


def _canvas(height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return figure, axes


def _set_log_ticks(axes: Axes, low: float, high: float) -> None:
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1e3 * low else (1,)))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _data_uri(figure: Figure) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(plot.to_bytes(figure, 'svg')).decode()}"


def _diff(before: Sources | None, after: Sources) -> list[_DiffLine]:
    """Return what changed between two versions, or all of `after` if there is no `before`."""
    lines = list(itertools.islice(_uncut_diff(before, after), _MAX_LINES_SHOWN + 1))
    if len(lines) > _MAX_LINES_SHOWN:
        lines[-1] = _DiffLine("file", f"cut at {_MAX_LINES_SHOWN:,} lines")
    return lines


def _uncut_diff(before: Sources | None, after: Sources) -> Iterator[_DiffLine]:
    main = next(iter(after.files))
    old, new = _lines_by_file(before, main), _lines_by_file(after, main)
    for name in new | old:
        first, second = old.get(name, []), new.get(name, [])
        if first == second:
            continue
        yield _DiffLine("file", name)
        if before is None:
            yield from (_DiffLine("same", text[:_MAX_LINE_LENGTH]) for text in second)
        elif max(len(first), len(second)) > _MAX_LINES_COMPARED:
            note = f"changed; not compared, as it is over {_MAX_LINES_COMPARED:,} lines"
            yield _DiffLine("place", note)
        else:
            body = itertools.islice(difflib.unified_diff(first, second, lineterm=""), 2, None)
            yield from (
                _DiffLine(_DIFF_KINDS.get(text[0], "same"), text[:_MAX_LINE_LENGTH])
                for text in body
            )


def _lines_by_file(sources: Sources | None, main: str) -> dict[str, list[str]]:
    """Return each file's lines. The first file is named `main`, as each snapshot renames it."""
    return {
        name if position else main: as_utf8(content).decode("utf-8", "replace").splitlines()
        for position, (name, content) in enumerate(sources.files.items() if sources else ())
    }
