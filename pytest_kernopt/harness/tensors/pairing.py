"""The pairing of each part of a candidate's result with the reference's, which finds odd forms."""

import inspect
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from pytest_kernopt.harness.tensors.bits import PACKED_FP4, tensor_of

# A result has what was returned under this name, and the arguments with results under theirs.
OUTPUT = "output"
OutputMap = Mapping[str, Any]

# Through these a container could put off its work until it is looked at.
_READERS = ("__getitem__", "__iter__", "__len__", "__getattribute__", "keys", "values", "items")


class Gradients(dict[str, torch.Tensor]):
    """The result of a backward pass. Each key is a gradient's whole name."""

    # These gradients were None, and zeros stand for them.
    missing: tuple[str, ...] = ()
    # In a timed call, this returns the forward call's output. A copy of the result leaves it out.
    output: Callable[[], Any] | None = None


class Pair(NamedTuple):
    """One tensor of the candidate's result, and the reference's in the same place."""

    name: str
    actual: torch.Tensor
    expected: torch.Tensor
    # A Python float is a float64, but most come out of a float32 tensor.
    precision: torch.dtype


@dataclass
class Pairing:
    """The pairs of two results, and a line for each way in which their forms differ."""

    pairs: list[Pair] = field(default_factory=list)
    # These parts have another type, shape, dtype or device. `convert` pairs them even so.
    odd_forms: list[str] = field(default_factory=list)
    # These parts could not be paired.
    misfits: list[str] = field(default_factory=list)
    # These parts hold no numbers, and differ.
    unequal: list[str] = field(default_factory=list)

    @property
    def has_same_form(self) -> bool:
        return not (self.odd_forms or self.misfits or self.unequal)


def pair_up(
    actual: OutputMap, expected: OutputMap, convert: bool, own_dtypes: Collection[torch.dtype] = ()
) -> Pairing:
    """Pair the parts of two results. With `convert`, odd forms are converted and paired too.

    One of `own_dtypes` is no odd form where the reference's is a wider one that is not among them.
    """
    walker = _Walker(convert, own_dtypes)
    for name in expected:
        walker.walk(name, actual[name], expected[name])
    return walker.pairing


def leaves(result: OutputMap) -> dict[str, Pair]:
    """Return each tensor or number of a result by its name, paired with itself."""
    return {pair.name: pair for pair in pair_up(result, result, convert=False).pairs}


@dataclass
class _Walker:
    """A walk through two results in step, which fills `pairing`."""

    convert: bool
    own_dtypes: Collection[torch.dtype]
    pairing: Pairing = field(default_factory=Pairing)

    def walk(self, name: str, actual: Any, expected: Any) -> None:
        def both(kind: Any) -> bool:
            return issubclass(type(actual), kind) and isinstance(expected, kind)

        if both(torch.Tensor):
            self._tensors(name, actual, expected, expected.dtype)
        elif both(np.ndarray) or both((numbers.Number, np.generic)):
            self._numbers(name, actual, expected)
        elif both((tuple, list)):
            if len(actual) == len(expected):
                self._parts(name, actual, expected, range(len(expected)))
            else:
                self._misfit(name, f"has {len(actual)} items", f"has {len(expected)}")
        elif both(Gradients):
            for key, gradient in expected.items():
                self.walk(key, *(_strided(side) for side in (actual[key], gradient)))
        elif both(Mapping):
            if actual.keys() == expected.keys():
                self._parts(name, actual, expected, expected.keys())
            else:
                self._misfit(name, f"has the keys {list(actual)}", f"has {list(expected)}")
        elif type(actual) is not type(expected):
            hint = ". Does the candidate return its output?" if actual is None else ""
            self._misfit(name, f"is {_kind(actual)}", f"is {_kind(expected)}{hint}")
        elif fields := _fields(expected):
            for key, value in fields.items():
                self.walk(f"{name}.{key}", getattr(actual, key, None), value)
        elif actual is not expected and actual != expected:
            self.pairing.unequal.append(f"{name} is {actual!r}, not {expected!r}")

    def _parts(self, name: str, actual: Any, expected: Any, keys: Any) -> None:
        kind = type(actual)
        is_lazy = any(inspect.isfunction(getattr(kind, reader, None)) for reader in _READERS)
        if is_lazy and kind is not type(expected):
            self.pairing.odd_forms.append(
                f"{name} is {_kind(actual)}, which runs code when it is read; "
                f"the reference's is {_kind(expected)}"
            )
        for key in keys:
            self.walk(f"{name}[{key!r}]", actual[key], expected[key])

    def _numbers(self, name: str, actual: Any, expected: Any) -> None:
        arrays = np.asarray(actual), np.asarray(expected)
        if any(array.dtype.kind not in "biufc" for array in arrays):
            if not np.array_equal(*arrays):
                self.pairing.unequal.append(f"{name} is {actual!r}, not {expected!r}")
            return
        ours, theirs = map(tensor_of, arrays)
        precision = torch.float32 if type(expected) is float else theirs.dtype
        self._tensors(name, ours, theirs, precision)

    def _tensors(
        self, name: str, actual: torch.Tensor, expected: torch.Tensor, precision: torch.dtype
    ) -> None:
        is_narrower = type(actual) is torch.Tensor and actual.itemsize < expected.itemsize
        is_own = is_narrower and actual.dtype in self.own_dtypes
        if is_own and expected.dtype not in self.own_dtypes:
            actual, precision = actual.to(expected.dtype), actual.dtype
        if odd := _odd_form(actual, expected):
            self.pairing.odd_forms.append(f"{name} {odd}")
            if not self.convert:
                return
            if actual.numel() != expected.numel():
                self.pairing.misfits.append(f"{name} {odd}")
                return
            actual = _dense(actual).to(expected.device, _dense(expected).dtype)
            actual = actual.reshape(expected.shape)
        self.pairing.pairs.append(Pair(name, _dense(actual), _dense(expected), precision))

    def _misfit(self, name: str, ours: str, theirs: str) -> None:
        self.pairing.misfits.append(f"{name} {ours}; the reference's {theirs}")


def _odd_form(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    if type(actual) not in (torch.Tensor, torch.nn.Parameter, type(expected)):
        return f"is {_kind(actual)}, a subclass of Tensor, which can put off or fake its values"
    if shadowed := [key for key in vars(actual) if hasattr(torch.Tensor, key)]:
        return f"has its own {shadowed[0]}, in place of a tensor's"
    for trait, ours, theirs in (
        ("layout", actual.layout, expected.layout),
        ("shape", list(actual.shape), list(expected.shape)),
        ("dtype", actual.dtype, expected.dtype),
        ("device", actual.device, expected.device),
    ):
        if ours != theirs:
            return f"has {trait} {ours}; the reference's has {theirs}"
    return None


def _strided(gradient: torch.Tensor) -> torch.Tensor:
    """Return a gradient as a dense tensor. A sparse one is as good to an optimiser."""
    return gradient if gradient.layout == torch.strided else gradient.to_dense()


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == PACKED_FP4:
        return tensor.view(torch.uint8)
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        return tensor.detach().to_dense()
    # It is not detached needlessly, as a decoy finds its place in the output by identity.
    return tensor.detach() if tensor.requires_grad else tensor


def _fields(value: Any) -> dict[str, Any]:
    if inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value):
        return {}
    names = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
    return {key: getattr(value, key) for key in names if not key.startswith("__")}


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
