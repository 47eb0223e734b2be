"""Plots each implementation's curve over the dimension that varies. It imports matplotlib."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from pytest_kernopt.core.figures import Figures
from pytest_kernopt.core.text import one_line
from pytest_kernopt.runs.comparison.cases import ComparedCase
from pytest_kernopt.runs.comparison.curves import (
    LIMIT,
    MOST_PANELS,
    panels_of,
    quantity_of,
    size_that_varies,
    varying_dimensions,
)

_MOST_TICKS, _MOST_LEVEL_TICKS, _MAX_LABEL = 12, 6, 60
_MARKERS = "osD^vP*X"
_PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,.10g}")


def draw(cases: Sequence[ComparedCase], device: str | None) -> Figure:
    """Return a figure with the first `MOST_PANELS` panels."""
    panels = list(panels_of(cases).items())[:MOST_PANELS]
    figure = Figure(figsize=(8, 4.2 * len(panels)), layout="constrained")
    for number, (title, own) in enumerate(panels, 1):
        axes = figure.add_subplot(len(panels), 1, number)
        axes.set_title(_text(title) + (f" on {_text(device)}" if device else ""), loc="left")
        _draw_panel(axes, own)
    return figure


def to_bytes(figure: Figure, kind: str) -> bytes:
    """Return a figure as "svg" or "png"."""
    content = io.BytesIO()
    # The viewer draws an SVG's text, in whatever script, so missing glyphs do not matter.
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.simplefilter("ignore", UserWarning)
        figure.savefig(content, format=kind, dpi=150)
    return content.getvalue()


def _draw_panel(axes: Axes, cases: list[ComparedCase]) -> None:
    size = size_that_varies(cases)
    places = _side_by_side(axes, cases) if size is None else _at_sizes(axes, cases, size)
    rate, unit, peak = quantity_of(cases)
    curves: dict[str, list[tuple[float, Figures]]] = {}
    for x, case in sorted(zip(places, cases, strict=True), key=lambda pair: pair[0]):
        for one in case.compared.implementations:
            if getattr(one, rate):
                curves.setdefault(one.name, []).append((x, one))
    handles: list[Any] = []
    names = []
    for number, (name, points) in enumerate(curves.items()):
        is_wrong = any(one.is_wrong for _, one in points)
        xs, ys = [x for x, _ in points], [getattr(one, rate) for _, one in points]
        errors = list(zip(*(_error_bar(one, rate) for _, one in points), strict=True))
        style = _MARKERS[number % len(_MARKERS)] + (
            "" if size is None else ":" if is_wrong else "-"
        )
        handles.append(axes.errorbar(xs, ys, errors, fmt=style, markersize=4, capsize=3))
        names.append(_text(name) + (" (wrong)" if is_wrong else ""))
    if peak:
        handles.append(axes.axhline(peak, color="#57606a", linestyle="--", linewidth=1))
        names.append(LIMIT)
    axes.set_ylabel(unit)
    axes.set_ylim(0, 1.04 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(handles, names, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _at_sizes(axes: Axes, cases: list[ComparedCase], name: str) -> list[float]:
    places = [float(case.dimensions[name]) for case in cases]
    if min(places) > 0 and max(places) >= 16 * min(places):
        axes.set_xscale("log", base=2)
    if len(cases) <= _MOST_TICKS:
        axes.set_xticks(places)
    if len(cases) > _MOST_LEVEL_TICKS:
        axes.tick_params("x", labelrotation=45)
    axes.xaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(_text(name))
    return places


def _side_by_side(axes: Axes, cases: list[ComparedCase]) -> list[float]:
    varying = varying_dimensions(cases)
    names = [
        ", ".join(str(case.dimensions.get(name)) for name in varying) or case.label
        for case in cases
    ]
    shown = range(0, len(cases), 1 + (len(cases) - 1) // _MOST_TICKS)
    axes.set_xticks(shown, [_text(names[index]) for index in shown], rotation=30, ha="right")
    axes.set_xlabel(_text(", ".join(varying)))
    return list(range(len(cases)))


def _error_bar(figures: Figures, rate: str) -> tuple[float, float]:
    value, median_us = getattr(figures, rate), figures.median_us
    times_us = figures.interval_us or (median_us, median_us)
    ends = (
        times_us
        if rate == "median_us"
        else [value * median_us / end for end in times_us if end > 0]
    )
    return value - min([value, *ends]), max([value, *ends]) - value


def _text(text: str) -> str:
    """Return a user's text as matplotlib shows it unchanged."""
    return one_line(text, _MAX_LABEL).replace("$", r"\$")
