"""GPU memory between unmapped pages, where a stray access faults at once."""

from __future__ import annotations

import ctypes
import functools
import weakref

import torch

from pytest_kernopt.backends.nvidia import driver

# Addresses cost nothing, and a wrong stride can land far away.
_GUARD_BYTES = 1 << 30
_PINNED = _ON_DEVICE = 1
_READ_WRITE = 3

_u64 = ctypes.c_uint64
# Unmapping waits for the GPU, which a finaliser must not do: it can run in a graph capture.
_abandoned: list[tuple[int, int]] = []


class _Properties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location_type", ctypes.c_int),
        ("device", ctypes.c_int),
        ("unused", _u64 * 2),
    )


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }
        weakref.finalize(self, _abandoned.append, (address, size))


def between_guards(nbytes: int) -> torch.Tensor:
    """Whole pages that hold `nbytes`, as a tensor of bytes. Raises SetupError if there are none."""
    device = torch.cuda.current_device()
    properties = ctypes.byref(_Properties(_PINNED, 0, _ON_DEVICE, device))
    size = -(-nbytes // _page_bytes(device)) * _page_bytes(device)
    handle, base = _u64(), _u64()
    driver.call("cuMemCreate", ctypes.byref(handle), _u64(size), properties, _u64(0))
    try:
        reserved = _u64(size + 2 * _GUARD_BYTES)
        driver.call("cuMemAddressReserve", ctypes.byref(base), reserved, *[_u64(0)] * 3)
        address = base.value + _GUARD_BYTES
        driver.call("cuMemMap", _u64(address), _u64(size), _u64(0), handle, _u64(0))
    finally:
        driver.call("cuMemRelease", handle)  # The mapping keeps the memory.
    mapping = _Mapping(address, size)
    access = (ctypes.c_int * 3)(_ON_DEVICE, device, _READ_WRITE)
    driver.call("cuMemSetAccess", _u64(address), _u64(size), access, _u64(1))
    return torch.as_tensor(mapping, device=torch.device("cuda", device))


def unmap_abandoned() -> None:
    if _abandoned:
        torch.cuda.synchronize()
    while _abandoned:
        address, size = _abandoned.pop()
        driver.call("cuMemUnmap", _u64(address), _u64(size))
        driver.call("cuMemAddressFree", _u64(address - _GUARD_BYTES), _u64(size + 2 * _GUARD_BYTES))


@functools.cache
def _page_bytes(device: int) -> int:
    size, properties = _u64(), _Properties(_PINNED, 0, _ON_DEVICE, device)
    driver.call("cuMemGetAllocationGranularity", ctypes.byref(size), ctypes.byref(properties), 0)
    return size.value
