"""A call's arguments as JSON with their tensors apart, and making them again.

An object is stored as its class's name and its attributes, so nothing is pickled.
"""

import enum
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.problems.captured.calls import SCRIPT

_MOST_VALUES, _DEEPEST = 100_000, 40
_COLLECTIONS = {"tuple": tuple, "list": list, "set": set, "size": torch.Size}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
# Of what torch gives every module, only these are its state. The rest are hooks.
_MODULES_STATE = {"training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"}
_MODULES_HOOKS = vars(torch.nn.Module()).keys() - _MODULES_STATE


class NotStorable(Exception):
    """A value cannot be stored. The message names its type."""


@dataclass
class Encoder:
    """An encoder of one call's values, which gathers their tensors."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    # These are the tensors' descriptions, by the same keys.
    descriptions: dict[str, dict[str, Any]] = field(default_factory=dict)
    # These attributes of modules could not be stored.
    left_out: list[str] = field(default_factory=list)
    # The values name these classes and functions.
    names: set[str] = field(default_factory=set)
    _keys: dict[int, str] = field(default_factory=dict)
    _parents: list[int] = field(default_factory=list)
    _count: int = 0

    def encode(self, value: Any, name: str) -> Any:
        """Return a value as JSON can hold it. `name` becomes the key of a tensor."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        self._count += 1
        if (
            id(value) in self._parents
            or len(self._parents) > _DEEPEST
            or self._count > _MOST_VALUES
        ):
            raise NotStorable(f"{name} holds itself, or too many values")
        self._parents.append(id(value))
        try:
            return self._encode(value, name)
        finally:
            self._parents.pop()

    def _encode(self, value: Any, name: str) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, name)
        if isinstance(value, (np.integer, np.floating, np.bool_)):
            return value.item()
        if isinstance(value, _CONSTANTS):
            return {"kind": "name", "name": str(value).replace(".", ":")}
        if isinstance(value, torch.device):
            return {"kind": "device", "type": value.type}
        if isinstance(value, enum.Enum):
            return {"kind": "name", "name": f"{self._name_of(kind, name)}.{value.name}"}
        if inspect.isclass(value) or inspect.isroutine(value):
            return {"kind": "name", "name": self._name_of(value, name)}
        if kind is slice:
            return {
                "kind": "slice",
                "items": self._items((value.start, value.stop, value.step), name),
            }
        if word := next((word for word, known in _COLLECTIONS.items() if kind is known), None):
            return {"kind": word, "items": self._items(value, name)}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            items = self._items(value, name)
            return {"kind": "namedtuple", "class": self._name_of(kind, name), "items": items}
        if isinstance(value, dict) and kind.__module__ in ("builtins", "collections"):
            pairs = [
                [self.encode(key, name), self.encode(one, f"{name}.{key}")]
                for key, one in value.items()
            ]
            return {"kind": "dict", "items": pairs}
        is_plain_object = inspect.getattr_static(kind, "__new__") is vars(object)["__new__"]
        if not is_plain_object or not hasattr(value, "__dict__"):
            raise NotStorable(f"{name} is a {kind.__qualname__}")
        return {
            "kind": "object",
            "class": self._name_of(kind, name),
            "attributes": self._attributes(value, name),
        }

    def _items(self, values: Any, name: str) -> list[Any]:
        return [self.encode(one, f"{name}.{index}") for index, one in enumerate(values)]

    def _attributes(self, value: Any, name: str) -> dict[str, Any]:
        attributes, is_module = {}, isinstance(value, torch.nn.Module)
        for key, one in vars(value).items():
            if is_module and key in _MODULES_HOOKS:
                continue
            try:
                attributes[key] = self.encode(
                    one, name if key in _MODULES_STATE else f"{name}.{key}"
                )
            except NotStorable as why:
                if not is_module or key in _MODULES_STATE:
                    raise
                self.left_out.append(str(why))
        return attributes

    def _name_of(self, value: Any, name: str) -> str:
        module = getattr(value, "__module__", None)
        for path in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")):
            try:
                if inspect.unwrap(pkgutil.resolve_name(f"{module}:{path}")) is inspect.unwrap(
                    value
                ):
                    self.names.add(found := f"{SCRIPT if module == '__main__' else module}:{path}")
                    return found
            except (ValueError, ImportError, AttributeError):
                continue
        raise NotStorable(f"{name} is a local class or function, or a bound method")

    def _tensor(self, tensor: torch.Tensor, name: str) -> dict[str, Any]:
        if not is_plain(tensor) or tensor.is_quantized:
            raise NotStorable(f"{name} is a sparse, quantised or special tensor")
        if id(tensor) not in self._keys:
            key = self._keys[id(tensor)] = (
                name if name not in self.tensors else f"{name}@{self._count}"
            )
            self.tensors[key] = tensor
            self.descriptions[key] = {
                "kind": "tensor",
                "key": key,
                "shape": list(tensor.shape),
                "strides": list(tensor.stride()),
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "device": tensor.device.type,
                "requires_grad": tensor.requires_grad,
                "is_parameter": isinstance(tensor, torch.nn.Parameter),
            }
        return self.descriptions[self._keys[id(tensor)]]


@dataclass
class Decoder:
    """A decoder of one call's values. `make_tensor` gets a tensor's description."""

    make_tensor: Callable[[Mapping[str, Any]], torch.Tensor]
    device: torch.device
    _tensors: dict[str, torch.Tensor] = field(default_factory=dict)

    def decode(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        match value["kind"]:
            case "tensor":
                if value["key"] not in self._tensors:
                    self._tensors[value["key"]] = self.make_tensor(value)
                return self._tensors[value["key"]]
            case "name":
                return pkgutil.resolve_name(value["name"])
            case "device":
                return self.device
            case "slice":
                return slice(*map(self.decode, value["items"]))
            case "namedtuple":
                return pkgutil.resolve_name(value["class"])(*map(self.decode, value["items"]))
            case "dict":
                return {self.decode(key): self.decode(one) for key, one in value["items"]}
            case "object":
                return self.instance(pkgutil.resolve_name(value["class"]), value)
        return _COLLECTIONS[value["kind"]](list(map(self.decode, value["items"])))

    def instance(self, kind: type, value: Mapping[str, Any]) -> Any:
        """Return an object of this class with the stored attributes. Its __init__ is not run."""
        made: Any = object.__new__(kind)
        if isinstance(made, torch.nn.Module):
            torch.nn.Module.__init__(made)
        vars(made).update({key: self.decode(one) for key, one in value["attributes"].items()})
        return made
