"""Private copies of inputs and outputs, so that neither side sees what the other wrote."""

import copy
import types
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from pytest_kernopt.backends.torch.memory import is_plain

Value = TypeVar("Value")

_CODE = (type, types.ModuleType, types.FunctionType)


def clone(value: Value, replacements: Mapping[int, Any] | None = None) -> Value:
    """A deep copy that keeps strides, offsets, and views of one storage.

    `replacements` go in the place of the parts with those ids.
    """
    copies = dict(replacements or {})
    _copy_leaves(value, copies, set(copies))
    return copy.deepcopy(value, copies)


def snapshot(value: Value) -> Value:
    """A copy of a result. An odd tensor stays itself, so that it can be seen for what it is."""
    settled = {}
    for each in tensors_in(value):
        is_odd = type(each) is not torch.Tensor or any(hasattr(torch.Tensor, k) for k in vars(each))
        if is_odd and type(each) is not torch.nn.Parameter:
            settled[id(each)] = each
        elif is_plain(each) and (0 in each.stride() or vars(each)):
            # With no labels, and with each element its own, so that it can be written.
            settled[id(each)] = each.detach().clone(memory_format=torch.contiguous_format)
    return clone(value, settled)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return list(named_tensors({"": value}).values())


def named_tensors(values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Each tensor within these values, under the first path that leads to it."""
    found, pending, seen = {}, list(values.items())[::-1], {}
    while pending:
        name, each = pending.pop()
        if id(each) not in seen and not isinstance(each, _CODE):
            seen[id(each)] = each
            if isinstance(each, torch.Tensor):
                found[name] = each
            else:
                pending += [(name + path, part) for path, part in _parts(each).items()][::-1]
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
        for part in parts.values():
            _copy_leaves(part, copies, seen)
    else:
        try:
            copy.deepcopy(value, copies)
        except TypeError:  # A stream, a lock or another handle.
            copies[id(value)] = value


def _parts(value: Any) -> dict[str, Any]:
    """Each under what follows its holder's name in a path."""
    parts = {f".{name}": part for name, part in getattr(value, "__dict__", {}).items()}
    for kind in type(value).__mro__:
        slots = (name for name in vars(kind).get("__slots__", ()) if not name.startswith("__"))
        parts.update({f".{name}": getattr(value, name, None) for name in slots})
    if isinstance(value, Mapping):
        parts.update({f"[{key!r}]": part for key, part in value.items()})
    elif isinstance(value, (tuple, list, set, frozenset)):
        parts.update({f"[{index}]": part for index, part in enumerate(value)})
    return parts
