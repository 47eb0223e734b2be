"""Private copies of inputs, so that neither side sees what the other wrote."""

from __future__ import annotations

import copy
from typing import Any

import torch


def clone_inputs(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A deep copy that keeps strides, offsets, and views of one storage."""
    memo: dict[int, Any] = {}
    return tuple(_clone(value, memo) for value in inputs)


def _clone(value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_leaf:
        return copy.deepcopy(value.detach(), memo).requires_grad_()
    if type(value) in (tuple, list):
        return type(value)(_clone(item, memo) for item in value)
    if type(value) is dict:
        return {key: _clone(item, memo) for key, item in value.items()}
    try:
        return copy.deepcopy(value, memo)
    except TypeError:  # Streams, modules and other handles cannot be copied, and hold no data.
        return value
