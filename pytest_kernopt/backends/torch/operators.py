"""Intercepting one op in torch's dispatcher, so that no other op gets slower."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from pytest_kernopt.backends.patching import wrapping

# This takes the op's own implementation, the op, and a call's arguments and keywords.
Around = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]

_KEYS = torch._C.DispatchKey
# A registration ends with its library.
_libraries: list[torch.library.Library] = []
# This has the module whose top level was running as an intercepted op was defined.
_definers: dict[tuple[str, str], str] = {}


def intercept(namespace: str, name: str, around: Around) -> None:
    """Have `around` make each call of an op. One that is yet to be defined has one overload."""
    _libraries.append(library := torch.library.Library(namespace, "IMPL"))
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if packet is None:
        _watch_for_definer(namespace, name)
    else:
        _definers[namespace, name] = "torch"
    for overload in ["default"] if packet is None else packet.overloads():
        full_name = name if overload == "default" else f"{name}.{overload}"
        has_kernel = functools.partial(_has_kernel, f"{namespace}::{full_name}")
        if packet is not None and (
            not _takes_tensors(getattr(packet, overload)) or has_kernel("BackendSelect")
        ):
            continue
        # Such an op turns into others in autograd's place, and would reach no later key.
        is_composite = has_kernel("CompositeImplicitAutograd") and not any(
            map(has_kernel, ("CPU", "CUDA", "CompositeExplicitAutograd"))
        )
        kernel = _kernel(namespace, name, overload, around, is_composite)
        for key in ("BackendSelect", *(("AutogradCPU", "AutogradCUDA") if is_composite else ())):
            library.impl(full_name, kernel, key, with_keyset=True)


def definer_of(namespace: str, name: str) -> str | None:
    """Return the module whose import defines an intercepted op, if that is known."""
    # An extension defines its ops unseen, but as a rule is named as their namespace is.
    by_name = (one for one in list(sys.modules) if one.rpartition(".")[2] == namespace)
    return _definers.get((namespace, name)) or min(by_name, key=len, default=None)


def _watch_for_definer(namespace: str, name: str) -> None:
    def define(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if (namespace, name) not in _definers and hasattr(getattr(torch.ops, namespace), name):
            frames = (one.frame for one in inspect.stack(0) if one.function == "<module>")
            if frame := next(frames, None):
                _definers[namespace, name] = frame.f_globals["__name__"]
        return result

    for owner, method in ((torch.library.Library, "define"), (type(torch.ops), "load_library")):
        setattr(owner, method, wrapping(getattr(owner, method), define))


def parameters_of(op: Any) -> list[Any]:
    """Return the arguments in an overload's schema."""
    return list(op._schema.arguments)


def _has_kernel(op: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel(op) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op, key
    )


def _takes_tensors(op: Any) -> bool:
    """Leave out the overloads with `out=`, and TorchScript's for plain numbers."""
    is_dispatched = torch._C._dispatch_has_kernel(op.name())
    return is_dispatched and not any(argument.is_out for argument in parameters_of(op))


def _kernel(namespace: str, name: str, overload: str, around: Around, is_composite: bool) -> Any:
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
        if is_composite:
            original = functools.partial(op._op_dk, _KEYS.CompositeImplicitAutograd)
        else:
            original = functools.partial(op.redispatch, keys.remove(_KEYS.BackendSelect))
        # torch.compile traces with tensors that have no values.
        if keys.has(_KEYS.Meta) or torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return around(original, op, args, kwargs)

    return kernel
