"""Finding the torch modules that a function calls, and keeping their running statistics."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator

import torch

_DEPTH = 3
# Running statistics are small. A larger buffer is a cache or a table, and dear to copy.
_LARGEST_STATISTIC = 1 << 20


def modules_of(function: object, depth: int = _DEPTH) -> list[torch.nn.Module]:
    """Return the modules that a callable is, is a method of, or names in its code."""
    if isinstance(function, torch.nn.Module):
        return [function]
    parts: Iterable[object] = ()
    if isinstance(function, functools.partial):
        parts = (function.func, *function.args)
    elif inspect.ismethod(function):
        parts = (function.__self__,)
    elif inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # A cell may still be empty.
            named = inspect.getclosurevars(function)
            parts = (*named.nonlocals.values(), *named.globals.values())
    return [module for part in parts if depth for module in modules_of(part, depth - 1)]


@contextlib.contextmanager
def keeping_statistics(*functions: object) -> Iterator[None]:
    """Put back what a block does to the small buffers of floats in these callables' modules."""
    buffers = [
        buffer
        for function in functions
        for module in modules_of(function)
        for buffer in module.buffers()
        if type(buffer) is torch.Tensor and buffer.is_floating_point() and buffer.is_contiguous()
        if buffer.numel() <= _LARGEST_STATISTIC and not buffer.is_inference()
    ]
    copies = [buffer.detach().clone() for buffer in buffers]
    yield
    for buffer, copy in zip(buffers, copies, strict=True):
        if buffer.shape == copy.shape:
            buffer.data.copy_(copy)


@contextlib.contextmanager
def parameters_as(
    convert: Callable[[torch.Tensor], torch.Tensor], module: torch.nn.Module | None
) -> Iterator[None]:
    """Give a module's parameters converted values in a block. They stay the same objects."""
    originals = [
        (one, one.data, one.grad) for one in (module.parameters() if module is not None else ())
    ]
    try:
        for parameter, values, _ in originals:
            parameter.grad, parameter.data = None, convert(values)
        yield
    finally:
        for parameter, values, gradient in originals:
            parameter.data, parameter.grad = values, gradient
