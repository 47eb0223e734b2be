"""Private copies of inputs and outputs, so that neither side sees what the other wrote."""

import copy
import types
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from pytest_kernopt.backends.torch.memory import is_plain

Value = TypeVar("Value")

_CODE = (type, types.ModuleType, types.FunctionType)
_COLLECTIONS = (tuple, list, set, frozenset)


def clone(value: Value, replacements: Mapping[int, Any] | None = None) -> Value:
    """Return a deep copy that keeps strides, offsets, and views of one storage.

    `replacements` go in the place of the parts with those ids.
    """
    copies = dict(replacements or {})
    _copy_leaves(value, copies, set(copies))
    return copy.deepcopy(value, copies)


def snapshot(value: Value) -> Value:
    """Return a copy of a result. An odd tensor stays itself, so that it is seen for what it is."""
    settled = {}
    for tensor in tensors_in(value):
        is_subclass = type(tensor) is not torch.Tensor
        is_odd = is_subclass or any(hasattr(torch.Tensor, name) for name in vars(tensor))
        if is_odd and type(tensor) is not torch.nn.Parameter:
            settled[id(tensor)] = tensor
        elif is_plain(tensor) and (0 in tensor.stride() or vars(tensor)):
            # The copy has no attributes and no shared elements, so that it can be written.
            settled[id(tensor)] = tensor.detach().clone(memory_format=torch.contiguous_format)
    return clone(value, settled)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return list(named_tensors({"": value}).values())


def named_tensors(values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return named_parts(values, torch.Tensor)


def named_parts(values: Mapping[str, Any], kind: type[Value]) -> dict[str, Value]:
    """Return each part of this kind within these values, under the first path that leads to it."""
    found, pending, seen = {}, list(values.items())[::-1], {}
    while pending:
        name, value = pending.pop()
        if id(value) not in seen and not isinstance(value, _CODE):
            seen[id(value)] = value
            if isinstance(value, kind):
                found[name] = value
            elif not isinstance(value, torch.Tensor):
                pending += [(name + path, part) for path, part in _parts(value).items()][::-1]
    return found


def all_parts(value: Any) -> list[Any]:
    """Return a value and all that it holds, down to tensors, in an order that a copy shares."""
    found, pending, seen = [], [value], set()
    while pending:
        found.append(part := pending.pop())
        if id(part) not in seen and not isinstance(part, (torch.Tensor, *_CODE)):
            seen.add(id(part))
            pending += _parts(part).values()
    return found


def is_opaque(value: Any) -> bool:
    """Return whether a value may hold state that `all_parts` does not show, as an array does."""
    if isinstance(value, (Mapping, types.SimpleNamespace, *_COLLECTIONS)):
        return False
    # A base class that is written in C, as that of random.Random is, has a constructor of its own.
    is_all_python = not any("__new__" in vars(kind) for kind in type(value).__mro__[:-1])
    return not (is_all_python and (hasattr(value, "__dict__") or _parts(value)))


def modules_behind(value: Any) -> set[str]:
    """Return the names of the modules that define what a value holds."""
    kinds = (part if isinstance(part, _CODE) else type(part) for part in all_parts(value))
    return {getattr(kind, "__module__", kind.__name__) for kind in kinds}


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
        except TypeError:  # It is a stream, a lock or another handle.
            copies[id(value)] = value


def _parts(value: Any) -> dict[str, Any]:
    """Return what a value holds, each part under what follows the value's name in a path."""
    parts = {f".{name}": part for name, part in getattr(value, "__dict__", {}).items()}
    for kind in type(value).__mro__:
        slots = (name for name in vars(kind).get("__slots__", ()) if not name.startswith("__"))
        parts.update({f".{name}": getattr(value, name, None) for name in slots})
    if isinstance(value, Mapping):
        parts.update({f"[{key!r}]": part for key, part in value.items()})
    elif isinstance(value, _COLLECTIONS):
        parts.update({f"[{index}]": part for index, part in enumerate(value)})
    return parts
