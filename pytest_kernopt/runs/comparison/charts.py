"""The curves as Mermaid charts, which a GitHub job summary can show where it takes no image.

A chart holds only numbers and our own words. Users' text stands in the Markdown around it.
"""

import json
import math
from collections.abc import Iterator, Sequence

from pytest_kernopt.core import markdown
from pytest_kernopt.runs.comparison.cases import ComparedCase
from pytest_kernopt.runs.comparison.curves import (
    LIMIT,
    MOST_PANELS,
    panels_of,
    quantity_of,
    size_that_varies,
)

# Mermaid draws no legend, so squares of the lines' colours stand for one.
_COLOURS = {"🟦": "#1f77b4", "🟧": "#ff7f0e", "🟩": "#2ca02c", "🟥": "#d62728", "🟪": "#9467bd"}
_LIMITS_SQUARE, _LIMITS_COLOUR = "🟫", "#8c564b"
_MOST_POINTS = 40


def charts_of(cases: Sequence[ComparedCase]) -> Iterator[str]:
    """Yield a block of Markdown for each panel whose cases make a curve."""
    for title, own in list(panels_of(cases).items())[:MOST_PANELS]:
        if (size := size_that_varies(own)) is not None and len(own) <= _MOST_POINTS:
            yield _chart(title, sorted(own, key=lambda case: case.dimensions[size]), size)


def _chart(title: str, cases: Sequence[ComparedCase], size: str) -> str:
    field, unit, peak = quantity_of(cases)
    values: dict[str, list[float]] = {}
    for case in cases:
        for one in case.compared.implementations:
            if getattr(one, field) and not one.is_wrong:
                values.setdefault(one.name, []).append(getattr(one, field))
    # A line can have no gap.
    whole = [(markdown.code(name), own) for name, own in values.items() if len(own) == len(cases)]
    lines = list(zip(_COLOURS.items(), whole, strict=False))
    if peak:
        lines.append(((_LIMITS_SQUARE, _LIMITS_COLOUR), (LIMIT, [peak] * len(cases))))
    palette = ", ".join(colour for (_, colour), _ in lines)
    theme = {"themeVariables": {"xyChart": {"plotColorPalette": palette}}}
    top = 1.05 * max(max(own) for _, (_, own) in lines)
    digits = max(0, 3 - math.floor(math.log10(top)))
    chart = [
        f"%%{{init: {json.dumps(theme)}}}%%",
        "xychart-beta",
        f"x-axis {json.dumps([str(case.dimensions[size]) for case in cases])}",
        f'y-axis "{unit}" 0 --> {top:.{digits}f}',
        *(f"line [{', '.join(f'{y:.{digits}f}' for y in own)}]" for _, (_, own) in lines),
    ]
    legend = ", ".join(f"{square} {name}" for (square, _), (name, _) in lines)
    heading = f"{markdown.code(title)} over {markdown.code(size)}: {legend}"
    return f"{heading}\n\n{markdown.block(chart, 'mermaid')}"
