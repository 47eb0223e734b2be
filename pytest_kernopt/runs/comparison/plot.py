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

MOST_PANELS = 12
_MOST_TICKS, _MAX_LABEL = 12, 60
_MARKERS = "osD^vP*X"
_PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,.10g}")


def panels_of(cases: Sequence[ComparedCase]) -> dict[str, list[ComparedCase]]:
    """Group the cases by their test, and by those of its words that vary, such as a dtype."""
    panels: dict[str, list[ComparedCase]] = {}
    for test in dict.fromkeys(case.test for case in cases):
        own = [case for case in cases if case.test == test]
        varying = _varying(own)
        words = [name for name in varying if not _is_a_size(own, name)]
        for case in own:
            apart = (f"{name}={case.dimensions.get(name)}" for name in words if words != varying)
            panels.setdefault(", ".join([test, *apart]), []).append(case)
    return panels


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
    varying = _varying(cases)
    is_a_curve = len(varying) == 1 and _is_a_size(cases, varying[0])
    places = _at_sizes(axes, cases, varying[0]) if is_a_curve else _side_by_side(axes, cases)
    candidates = [case.compared.implementations[0] for case in cases]
    if all(one.tflops for one in candidates):
        rate, unit, peaks = "tflops", "TFLOP/s", [case.compared.peak_tflops for case in cases]
    elif all(one.gb_per_s for one in candidates):
        rate, unit, peaks = "gb_per_s", "GB/s", [case.compared.peak_gb_per_s for case in cases]
    else:
        rate, unit, peaks = "median_us", "median time, µs", []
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
            "" if not is_a_curve else ":" if is_wrong else "-"
        )
        handles.append(axes.errorbar(xs, ys, errors, fmt=style, markersize=4, capsize=3))
        names.append(_text(name) + (" (wrong)" if is_wrong else ""))
    if peak := max(filter(None, peaks), default=None):
        handles.append(axes.axhline(peak, color="#57606a", linestyle="--", linewidth=1))
        names.append("the hardware's limit")
    axes.set_ylabel(unit)
    axes.set_ylim(bottom=0)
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
    axes.xaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(_text(name))
    return places


def _side_by_side(axes: Axes, cases: list[ComparedCase]) -> list[float]:
    varying = _varying(cases)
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


def _varying(cases: Sequence[ComparedCase]) -> list[str]:
    names = dict.fromkeys(name for case in cases for name in case.dimensions)
    return [name for name in names if len({case.dimensions.get(name) for case in cases}) > 1]


def _is_a_size(cases: Sequence[ComparedCase], name: str) -> bool:
    return all(type(case.dimensions.get(name)) in (int, float) for case in cases)


def _text(text: str) -> str:
    """Return a user's text as matplotlib shows it unchanged."""
    return one_line(text, _MAX_LABEL).replace("$", r"\$")
