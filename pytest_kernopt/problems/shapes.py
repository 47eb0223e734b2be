"""Shapes: their values, their names, and the ways of listing them."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pytest_kernopt.core.errors import SetupError

Shape = dict[str, Any]

MAX_SHAPES = 10_000
_NUMBER = re.compile(r"[+-]?(?=\.?\d)(\d+(?:_\d+)*)?(\.\d*)?([eE][+-]?\d{1,3})?")


def parse_number(text: str) -> int | float | str:
    """Return the number that the text spells, or else the text.

    `4096`, `1_000` and `1e6` are integers, while `0.5` and `2.0` are floats.
    """
    match = _NUMBER.fullmatch(text)
    if match is None or len(text) > 100:
        return text
    if not match[2] and not match[3]:
        return int(text)
    number = float(text)
    return int(number) if match[3] and number.is_integer() else number


def grid(dims: Mapping[str, Any]) -> list[Shape]:
    """Return every combination of the dimensions' values, each given singly or as a sequence."""
    axes = [
        value if isinstance(value, (list, tuple, range)) else [value] for value in dims.values()
    ]
    check_count(math.prod(map(len, axes)))
    return [dict(zip(dims, values, strict=True)) for values in itertools.product(*axes)]


def check_count(count: int) -> None:
    """Raise SetupError if there are too many shapes."""
    if count > MAX_SHAPES:
        raise SetupError(f"{count:,} shapes are more than the limit of {MAX_SHAPES:,}; list fewer.")


def override(shapes: Iterable[Shape], dims: Mapping[str, Any]) -> list[Shape]:
    """Set `dims` in every shape. Of shapes that then differ only in seed, the first is kept."""
    if not dims:
        return list(shapes)
    distinct: dict[str, Shape] = {}
    for shape in shapes:
        changed = {**shape, **dims}
        distinct.setdefault(repr(without_seed(changed)), changed)
    return list(distinct.values())


def labels(shapes: Sequence[Shape]) -> list[str]:
    """Return names such as `size128-batch4`, which -k can match. The seed shows where it has to."""
    short = [_label(without_seed(shape)) for shape in shapes]
    counts = Counter(short)
    return [
        (_label(shape) if counts[label] > 1 else label) or "default"
        for shape, label in zip(shapes, short, strict=True)
    ]


def describe(shapes: Sequence[Shape]) -> str:
    """Return a set of shapes in a few words, as in `rows=4 columns=5..16 (3 shapes)`."""
    distinct = list({repr(shape): shape for shape in map(without_seed, shapes)}.values())
    spans = []
    for name in dict.fromkeys(name for shape in distinct for name in shape):
        values = [shape[name] for shape in distinct if name in shape]
        if all(type(value) in (int, float) for value in values):
            spans.append(f"{name}={'..'.join(map(str, sorted({min(values), max(values)})))}")
        else:
            spans.append(f"{name}={'/'.join(dict.fromkeys(map(str, values))):.40}")
    count = f" ({len(distinct)} shapes)" if len(distinct) > 1 else ""
    return (" ".join(spans) or "one shape") + count


def without_seed(shape: Shape) -> Shape:
    return {name: value for name, value in shape.items() if name != "seed"}


def _label(shape: Shape) -> str:
    return "-".join(_label_part(name, value) for name, value in shape.items())


def _label_part(name: str, value: Any) -> str:
    text = "x".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
    # An address would give the test another id in the worker process.
    text = re.sub(r"[^\w.+-]+", "_", re.sub(r" at 0x[0-9a-f]+", "", text)).strip("_")
    return f"{name}{text}" if text[:1].isdigit() and not name[-1:].isdigit() else f"{name}_{text}"
