"""Saying in words where the wrong elements of a tensor lie."""

from __future__ import annotations

import torch

_LISTED = 4


def describe_region(wrong: torch.Tensor) -> str:
    """Words for a boolean mask that has at least one True."""
    count = int(wrong.count_nonzero())
    if count == wrong.numel():
        return "every element"
    axes = [_positions(wrong, axis) for axis in range(wrong.ndim)]
    if count == 1:
        return f"only {[int(positions[0]) for positions in axes]}"

    box = 1
    for positions in axes:
        box *= len(positions)
    if box != count:
        flat = wrong.reshape(-1)
        if bool(flat[-count:].all()):
            return f"the last {count:,} elements, in row-major order"
        if bool(flat[:count].all()):
            return f"the first {count:,} elements, in row-major order"
    if box == wrong.numel():
        return "scattered over the whole tensor"
    region = _describe_box(axes, wrong.shape)
    return region if box == count else f"scattered within {region}"


def _positions(wrong: torch.Tensor, axis: int) -> torch.Tensor:
    others = tuple(other for other in range(wrong.ndim) if other != axis)
    return (wrong.any(dim=others) if others else wrong).nonzero().flatten()


def _describe_box(axes: list[torch.Tensor], shape: torch.Size) -> str:
    if len(axes) == 1:
        return _describe_axis(axes[0], shape[0], "element", "elements")
    columns = _describe_axis(axes[-1], shape[-1], "column", "columns")
    rows = _describe_axis(axes[-2], shape[-2], "row", "rows")
    outer = [
        f"{_describe_axis(positions, shape[axis], 'index', 'indices')} of dimension {axis}"
        for axis, positions in enumerate(axes[:-2])
        if len(positions) < shape[axis]
    ]
    if len(axes[-1]) < shape[-1]:
        plane = f"{columns} of {rows}"
    else:
        plane = rows if len(axes[-2]) < shape[-2] else "everything"
    return f"{plane} at {' and '.join(outer)}" if outer else plane


def _describe_axis(positions: torch.Tensor, size: int, one: str, many: str) -> str:
    count, first, last = len(positions), int(positions[0]), int(positions[-1])
    if count == size:
        return f"every {one}"
    if last - first + 1 == count:
        amount = one if count == 1 else f"{count:,} {many}"
        if last == size - 1:
            return f"the last {amount}"
        if first == 0:
            return f"the first {amount}"
        return f"{one} {first}" if count == 1 else f"{many} {first} to {last}"
    if count <= _LISTED:
        return f"{many} {', '.join(map(str, positions.tolist()))}"
    steps = positions.diff()
    if bool((steps == steps[0]).all()):
        return f"{many} {first} to {last} in steps of {int(steps[0])}"
    return f"{count:,} {many} between {first} and {last}"
