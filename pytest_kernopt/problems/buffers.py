"""Planning and making the tensors that the pointers of a .cu file's `solve` point to."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pytest_kernopt.backends.nvcc.signature import VOID, Parameter
from pytest_kernopt.core.errors import SetupError

_ELEMENTS_WITH_NO_INTEGER = 1 << 20
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Buffer:
    """The plan for one pointer's tensor. It is random unless the reference gives its `values`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def make(self, device: str) -> torch.Tensor:
        if self.values is not None:
            is_dense = self.values.permute(self.values.dim_order()).is_contiguous()
            return (self.values if is_dense else self.values.contiguous()).to(device)
        if self.dtype.is_floating_point or self.dtype.is_complex:
            drawn_as = torch.float16 if self.dtype.itemsize == 1 else self.dtype
            return torch.randn(self.shape, dtype=drawn_as, device=device).to(self.dtype)
        if self.dtype in (torch.bool, torch.uint8):
            return torch.empty(self.shape, dtype=self.dtype, device=device).random_()
        signed = torch.empty(self.shape, dtype=_SIGNED[self.dtype.itemsize], device=device)
        return signed.random_().view(self.dtype)


def default_elements(integers: Iterable[int]) -> int:
    """Return the size of a buffer that the reference does not declare.

    It is the product of the two largest integers, which covers the operands of a vector operation
    or a matrix product.
    """
    largest = sorted(integers)[-2:]
    return math.prod(max(1, size) for size in largest) if largest else _ELEMENTS_WITH_NO_INTEGER


def plan(parameters: Sequence[Parameter], declared: Any, elements: int) -> dict[str, Buffer]:
    """Return a buffer for each of solve's pointers, by name.

    `declared` is what the reference's `buffers` returned. The pointers that it leaves out get
    `elements` elements.
    """
    pointers = {pointer.name: pointer for pointer in parameters if pointer.is_buffer}
    if not isinstance(declared, Mapping):
        raise SetupError("the reference's buffers must return a dict, by the pointers' names.")
    if unknown := declared.keys() - pointers.keys():
        raise SetupError(
            f"the reference's buffers declares {unknown.pop()}, and solve's pointers are "
            f"{', '.join(pointers) or 'none'}. Use the same names in both."
        )
    return {name: _buffer(pointers[name], declared.get(name, elements)) for name in pointers}


def _buffer(parameter: Parameter, declared: Any) -> Buffer:
    if isinstance(declared, torch.Tensor):
        return Buffer(tuple(declared.shape), _dtype(parameter, declared.dtype), declared)
    shape, dtype = declared, None
    if isinstance(declared, tuple) and len(declared) == 2 and isinstance(declared[1], torch.dtype):
        shape, dtype = declared
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise SetupError(
            f"the reference's buffers gives {declared!r:.80} for {parameter.name}. It must give a "
            "shape such as (M, N), a pair such as ((M, N), torch.float16), or a tensor."
        )
    return Buffer(sizes, _dtype(parameter, dtype))


def _dtype(parameter: Parameter, declared: torch.dtype | None) -> torch.dtype:
    if parameter.dtype == VOID:
        if declared is None:
            raise SetupError(
                f"the parameter {parameter.name} of solve is a void pointer. Give it a type, or "
                "declare its dtype in the reference's buffers."
            )
        return declared
    own: torch.dtype = getattr(torch, parameter.dtype)
    if declared is None or declared == own:
        return own
    # An integer pointer may carry the bits of any type of its width.
    if declared.itemsize == own.itemsize and not own.is_floating_point:
        return declared
    raise SetupError(
        f"the parameter {parameter.name} of solve points to {own}, and the reference's buffers "
        f"declares {declared}. Make them agree."
    )
