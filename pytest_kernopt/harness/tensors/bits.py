"""Tensors as raw memory, and in pieces that are small enough to work on."""

import math
from collections.abc import Iterator

import numpy as np
import torch

# This bounds the float64 copies that a comparison makes, to about 200 MiB in all.
CHUNK = 1 << 22
# Up to here the host is quicker than a dozen launches, and loads none of torch's GPU modules.
FOR_THE_HOST = 1 << 14
# torch has no arithmetic for it, so it is compared by its codes, two to a byte.
PACKED_FP4 = torch.float4_e2m1fn_x2
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def tensor_of(array: np.ndarray) -> torch.Tensor:
    """Return a copy of a numeric array. torch has no other byte order, and no long double."""
    dtype = {"g": "d", "G": "D"}.get(array.dtype.char, array.dtype.newbyteorder("="))
    return torch.from_numpy(array.astype(dtype))


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    """Return a whole storage as a flat tensor of bytes."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def placed_on(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    """Return a tensor on this storage, with the dtype, offset, shape and strides of `like`."""
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's bits as integers of the same width, two for a complex number."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.itemsize])


def writable(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same memory as integers, without the repeats of an expanded tensor."""
    return without_repeats(as_integers(tensor))


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view with one element along each axis that is expanded."""
    return tensor.as_strided(_shape_without_repeats(tensor), tensor.stride())


def nbytes_without_repeats(tensor: torch.Tensor) -> int:
    """Return the size of that view. It runs no op, which would show in a profiler's trace."""
    return tensor.element_size() * math.prod(_shape_without_repeats(tensor))


def _shape_without_repeats(tensor: torch.Tensor) -> list[int]:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [size if step else min(size, 1) for size, step in axes]


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yield flat pieces of tensors of one shape, in row-major order. None is copied whole."""
    first = tensors[0]
    if first.numel() > CHUNK:
        rows = max(1, CHUNK // first[0].numel())
        for start in range(0, len(first), rows):
            part = start if rows == 1 else slice(start, start + rows)
            yield from chunks(*(tensor[part] for tensor in tensors))
    elif first.numel():
        flat = tuple(tensor.reshape(-1) for tensor in tensors)
        yield tuple(tensor.cpu() for tensor in flat) if first.numel() <= FOR_THE_HOST else flat


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    one, other = as_integers(one), as_integers(other)
    if one.numel() <= 64 * CHUNK:  # torch.equal takes a byte an element.
        return torch.equal(one, other)
    return all(torch.equal(*pair) for pair in chunks(one, other))


def varies(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's elements are not all the same."""
    if tensor.numel() <= 1:
        return False
    return not same_bits(tensor, tensor[(0,) * tensor.ndim].expand_as(tensor))


def widen(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def is_inexact(tensor: torch.Tensor) -> bool:
    """Return whether a tensor holds rounded numbers that torch can compute with."""
    return (tensor.is_floating_point() and tensor.dtype != PACKED_FP4) or tensor.is_complex()


def subset(tensor: torch.Tensor, count: int = FOR_THE_HOST) -> torch.Tensor:
    """Return about `count` evenly spaced values, widened, on the host."""
    step = tensor.numel() // count | 1  # An odd step does not follow one column.
    parts = [widen(chunk[::step].cpu()) for (chunk,) in chunks(tensor)]
    return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64, device="cpu")


def filled_like(tensor: torch.Tensor, value: complex) -> torch.Tensor:
    """Return one value, expanded to this tensor's shape, with its dtype and device."""
    one = torch.tensor(value, dtype=torch.complex128 if type(value) is complex else torch.float64)
    return one.to(tensor.device, tensor.dtype).expand_as(tensor)
