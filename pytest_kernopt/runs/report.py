"""The report's charts. Each is an SVG in a data URI, where no script can run."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from pytest_kernopt.core.profiles import Roofline
from pytest_kernopt.core.text import one_line
from pytest_kernopt.runs.history.records import Comparison, Iteration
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


def latency(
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


def speedups(gain: Comparison) -> str:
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


def roofline(rooflines: Mapping[int, Roofline], best: int | None) -> str | None:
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
