"""Private copies of inputs and outputs, so that neither side sees what the other wrote."""

from __future__ import annotations

import copy
import types
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

Value = TypeVar("Value")

_CODE = (type, types.ModuleType, types.FunctionType)


def clone(value: Value) -> Value:
    """A deep copy that keeps strides, offsets, and views of one storage."""
    copies: dict[int, Any] = {}
    _copy_leaves(value, copies, set())
    return copy.deepcopy(value, copies)


def tensors_in(value: Any) -> list[torch.Tensor]:
    found, pending, seen = [], [value], set()
    while pending:
        if id(each := pending.pop()) not in seen and not isinstance(each, _CODE):
            seen.add(id(each))
            if isinstance(each, torch.Tensor):
                found.append(each)
            else:
                pending += _parts(each)
    return found


def _copy_leaves(value: Any, copies: dict[int, Any], seen: set[int]) -> None:
    """Settle the parts that deepcopy would refuse, so that what holds them is still copied."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        if not value.is_leaf:
            copies[id(value)] = copy.deepcopy(value.detach(), copies).requires_grad_()
    elif isinstance(value, _CODE):
        copies[id(value)] = value
    elif parts := _parts(value):
        for part in parts:
            _copy_leaves(part, copies, seen)
    else:
        try:
            copy.deepcopy(value, copies)
        except TypeError:  # A stream, a lock or another handle.
            copies[id(value)] = value


def _parts(value: Any) -> list[Any]:
    parts = list(getattr(value, "__dict__", {}).values())
    for kind in type(value).__mro__:
        slots = vars(kind).get("__slots__", ())
        parts += [getattr(value, name, None) for name in slots if not name.startswith("__")]
    if isinstance(value, Mapping):
        parts += value.values()
    elif isinstance(value, (tuple, list, set, frozenset)):
        parts += value
    return parts
