"""Running a reference in float64, whatever dtypes it was written for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

__tracebackhide__ = True

# fp8 is left out: a cast to it is part of what a reference computes.
_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


class Float64(TorchFunctionMode):
    """Also widens the tensors that are no inputs, such as a model's weights, and spares them."""

    def __init__(self) -> None:
        super().__init__()
        # The original is kept so that its id stays its own.
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with self:
                yield
        finally:
            torch.set_default_dtype(default)

    def widened(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.widened, value))
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        if not isinstance(value, torch.Tensor) or value.dtype not in _WIDER:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.to(_WIDER[value.dtype])
        return self._copies[id(value)][1]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = {name: self.widened(value) for name, value in (kwargs or {}).items()}
        return (torch.Tensor.double if func in _CASTS else func)(*self.widened(args), **kwargs)
