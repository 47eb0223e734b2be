"""What tells one kind of call from another, and the text of a target's parameters."""

import ast
import contextlib
import inspect
import keyword
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from pytest_kernopt.backends.torch.operators import parameters_of
from pytest_kernopt.capture.inside.targets import Intercepted
from pytest_kernopt.harness.tensors.cloning import tensors_in

_BY_VALUE = frozenset((bool, int, str, type(None), torch.dtype, torch.Size))
_LONGEST_LIST = 64
_modules = weakref.WeakKeyDictionary[torch.nn.Module, Hashable]()
_Parameter = inspect.Parameter


def kind_of(call: Intercepted) -> Hashable:
    """Return what calls share if they need the same kernel. It runs in every call."""
    return (
        _kind(call.args),
        _kind(call.kwargs) if call.kwargs else None,
        None if call.module is None else (call.module.training, _kind_of_module(call.module)),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
    )


def _kind(value: Any) -> Hashable:
    kind = type(value)
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        if value.layout is torch.strided and not value.is_nested:
            return value.shape, value.stride(), value.dtype, value.requires_grad, value.is_cuda
    elif kind in _BY_VALUE:
        return value  # type: ignore[no-any-return]
    elif isinstance(value, (tuple, list)):
        return len(value), *map(_kind, value[:_LONGEST_LIST])
    elif kind is dict and len(value) <= _LONGEST_LIST:
        return *value, *map(_kind, value.values())
    return kind.__name__


def _kind_of_module(module: torch.nn.Module) -> Hashable:
    if (kind := _modules.get(module)) is None:
        settings = tuple(one.extra_repr() for one in module.modules())
        kind = _modules[module] = settings, *map(_kind, module.parameters())
    return kind


def shapes_in(*values: Any) -> list[str]:
    """Return the shape of each tensor among some values, as in `8x512`."""
    tensors = (one for one in tensors_in(values) if not one.is_nested)
    return ["x".join(map(str, tensor.shape)) or "scalar" for tensor in tensors]


def parameters(call: Intercepted) -> list[inspect.Parameter]:
    """Return the parameters of a call's target. A built-in function has those of its op."""
    if call.home is not None:
        with contextlib.suppress(TypeError, ValueError):
            return list(inspect.signature(call.original).parameters.values())
    op = call.target
    if call.home is not None:
        packet = getattr(torch.ops.aten, call.target.__name__, None)
        op = packet.default if packet and {*packet.overloads()} - {"out"} == {"default"} else None
    if op is None or any(keyword.iskeyword(one.name) for one in parameters_of(op)):
        return [
            _Parameter("args", _Parameter.VAR_POSITIONAL),
            _Parameter("kwargs", _Parameter.VAR_KEYWORD),
        ]
    return [
        _Parameter(
            "input" if one.name == "self" else one.name,
            _Parameter.KEYWORD_ONLY if one.kwarg_only else _Parameter.POSITIONAL_OR_KEYWORD,
            default=one.default_value if one.has_default_value() else _Parameter.empty,
        )
        for one in parameters_of(op)
    ]


def as_source(given: list[inspect.Parameter], function: str) -> tuple[str, str]:
    """Return a list of parameters for a `def`, and the arguments that pass them all on.

    `function` is an expression for the original, from which a default that is no literal comes.
    """
    plain, arguments = [], []
    for one in given:
        if one.default is not one.empty and not _is_literal(one.default):
            one = one.replace(
                default=_Source(f"signature({function}).parameters[{one.name!r}].default")
            )
        plain.append(one.replace(annotation=one.empty))
        prefixes: dict[object, str] = {
            one.VAR_POSITIONAL: "*",
            one.VAR_KEYWORD: "**",
            one.KEYWORD_ONLY: f"{one.name}=",
        }
        arguments.append(prefixes.get(one.kind, "") + one.name)
    return str(inspect.Signature(plain))[1:-1], ", ".join(arguments)


class _Source(str):
    """Text that a signature prints with no quotes."""

    def __repr__(self) -> str:
        return str(self)


def _is_literal(value: object) -> bool:
    try:
        return type(ast.literal_eval(repr(value))) is type(value)
    except (ValueError, SyntaxError):
        return isinstance(value, torch.dtype)
