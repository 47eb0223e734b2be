"""CuPy's, Numba's and JAX's arrays, which are checked as tensors on the same memory.

The controller imports this module, so torch is imported only where it is used.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

# Each library's name stands with the module and the class of its arrays.
_ARRAYS = {
    "CuPy": ("cupy", "ndarray"),
    "JAX": ("jax", "Array"),
    "Numba": ("numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase"),
}
# This has the library of each leaf of a nested value, or None for one that is no such array.
Libraries = tuple[str | None, ...]


def libraries_in(value: Any) -> Libraries:
    """Return the library of each of a value's leaves, or nothing if it has no such array."""
    from torch.utils._pytree import tree_leaves

    classes = {
        name: getattr(sys.modules[module], kind, ())
        for name, (module, kind) in _ARRAYS.items()
        if module in sys.modules
    }
    libraries = tuple(
        next((name for name, kind in classes.items() if isinstance(leaf, kind)), None)
        for leaf in (tree_leaves(value) if classes else ())
    )
    return libraries if any(libraries) else ()


def to_tensors(value: Any) -> Any:
    """Return the value with a tensor in place of each such array."""
    return _converted(value, libraries_in(value), _to_tensor)


def from_tensors(value: Any, libraries: Libraries) -> Any:
    """Undo `to_tensors`, given the libraries of the original value."""
    return _converted(value, libraries, _from_tensor)


def _converted(value: Any, libraries: Sequence[str | None], convert: Callable[..., Any]) -> Any:
    if not libraries:
        return value
    from torch.utils._pytree import tree_flatten, tree_unflatten

    leaves, structure = tree_flatten(value)
    pairs = zip(leaves, libraries, strict=True)
    return tree_unflatten(
        [convert(leaf, name) if name else leaf for leaf, name in pairs], structure
    )


def _to_tensor(array: Any, library: str) -> torch.Tensor:
    import torch

    if library == "Numba":  # Its arrays have the CUDA array interface in DLPack's place.
        return torch.as_tensor(array, device="cuda")
    strides = array.strides if library == "CuPy" else ()
    if backward := [axis for axis, stride in enumerate(strides) if stride < 0]:
        # torch has no negative strides.
        return _to_tensor(sys.modules["cupy"].flip(array, tuple(backward)), library).flip(backward)
    return torch.utils.dlpack.from_dlpack(array)


def _from_tensor(tensor: torch.Tensor, library: str) -> Any:
    tensor = tensor.detach()
    if library == "Numba":
        return sys.modules["numba.cuda"].as_cuda_array(tensor, sync=False)
    if library == "CuPy":
        return sys.modules["cupy"].from_dlpack(tensor)
    if not tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous():
        raise ValueError("a JAX array can have no gaps between its elements")
    return sys.modules["jax.numpy"].from_dlpack(tensor)


def allowing_float64(libraries: Libraries) -> contextlib.AbstractContextManager[object]:
    """Keep JAX from turning float64 into float32 in a block, if it is among these libraries."""
    enable = getattr(sys.modules["jax"], "enable_x64", None) if "JAX" in libraries else None
    return contextlib.nullcontext() if enable is None else enable(True)


def waiting_for_jax(call: Callable[[], Any]) -> Callable[[], Any]:
    """Return the call so that it waits for JAX's results, which come on JAX's own streams."""
    if (jax := sys.modules.get("jax")) is None:
        return call
    import torch

    def call_and_wait() -> Any:
        returned = call()
        return returned if type(returned) is torch.Tensor else jax.block_until_ready(returned)

    return call_and_wait


def allocating_for_cupy(
    allocate: Callable[[int], torch.Tensor | None],
) -> contextlib.AbstractContextManager[object]:
    """Have CuPy take its memory from `allocate` in a block, unless that returns None."""
    if (cuda := sys.modules.get("cupy.cuda")) is None:
        return contextlib.nullcontext()
    usual = cuda.get_allocator()

    def allocator(nbytes: int) -> Any:
        if (tensor := allocate(nbytes)) is None:
            return usual(nbytes)
        memory = cuda.UnownedMemory(tensor.data_ptr(), nbytes, tensor, tensor.device.index)
        return cuda.MemoryPointer(memory, 0)

    using: contextlib.AbstractContextManager[object] = cuda.using_allocator(allocator)
    return using


def is_torchs_memory(tensor: torch.Tensor) -> bool:
    """Return whether a tensor on the GPU lies in memory from torch's allocator."""
    import torch

    if tensor.untyped_storage().resizable() or torch.cuda.get_allocator_backend() != "native":
        return True
    offsets = ((tensor.data_ptr() - one["address"], one) for one in torch.cuda.memory_snapshot())
    return any(0 <= offset < segment["total_size"] for offset, segment in offsets)
