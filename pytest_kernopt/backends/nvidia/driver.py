"""The few CUDA driver calls that torch does not offer.

How many warps of a launch an SM can hold, worked out with no counters.

The GPUs that CUDA would show this process, found without starting CUDA in it.

GPU memory between unmapped pages, where a stray access faults at once.
"""

from __future__ import annotations

import ctypes
import functools
import math
import subprocess
import sys
import uuid
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from pytest_kernopt.core.errors import SetupError

_WARP, _SCHEDULERS = 32, 4
# Registers go to a warp, and shared memory to a block, in these steps.
_REGISTER_STEP, _SHARED_STEP = 256, 128

# From cuda.h.
_MEMORY_CLOCK_KHZ, _BUS_BITS, _SHARED_BYTES_PER_BLOCK = 36, 37, 97
_SM_LIMITS = {
    "sms": 16,
    "threads": 39,
    "shared_bytes": 81,
    "registers": 82,
    "blocks": 106,
    "reserved_shared_bytes": 111,
}
_LOCAL_BYTES, _REGISTERS, _MOST_DYNAMIC_SHARED = 3, 4, 8
_ILLEGAL_ADDRESS = 700
_EMPTY_KERNEL = b".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry nothing() {ret;}"


_TIMEOUT_S = 120


# Addresses cost nothing, and a wrong stride can land far away.
_GUARD_BYTES = 1 << 30
_PINNED = _ON_DEVICE = 1
_READ_WRITE = 3

_u64 = ctypes.c_uint64
# Unmapping waits for the GPU, which a finaliser must not do: it can run in a graph capture.
_abandoned: list[tuple[int, int]] = []


class SmLimits(NamedTuple):
    sms: int
    threads: int
    blocks: int
    registers: int
    shared_bytes: int
    reserved_shared_bytes: int


def max_occupancy(
    limits: SmLimits, blocks: int, threads: int, registers: int, shared_bytes: int
) -> tuple[float, str]:
    """In percent, and what sets it."""
    warps, most_warps = math.ceil(threads / _WARP), limits.threads // _WARP
    per_warp = _round_up(registers * _WARP, _REGISTER_STEP)
    per_block = _round_up(shared_bytes + limits.reserved_shared_bytes, _SHARED_STEP)
    blocks_per_sm = {
        "block size": min(most_warps // warps, limits.blocks),
        "registers": limits.registers // _SCHEDULERS // per_warp * _SCHEDULERS // warps,
        "shared memory": limits.shared_bytes // per_block,
        "grid": blocks / limits.sms,
    }
    limit = min(blocks_per_sm, key=blocks_per_sm.__getitem__)
    percent = 100 * blocks_per_sm[limit] * warps / most_warps
    return percent, "nothing" if percent >= 100 else limit


def _round_up(value: int, step: int) -> int:
    return max(1, math.ceil(value / step)) * step


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_installed() -> bool:
    """Whether there is an NVIDIA driver. Loading it does not initialise CUDA."""
    try:
        _library()
    except OSError:
        return False
    return True


def export_symbols() -> None:
    """Let a library that calls the driver, as TMA kernels do, load without -lcuda."""
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)


def start_context() -> None:
    """Create the context that torch will use."""
    _primary_context()


def uuids() -> list[str]:
    """Of the visible GPUs. It creates no context."""
    count, device, found = ctypes.c_int(), ctypes.c_int(), []
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    for index in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDeviceGetUuid_v2", raw := ctypes.create_string_buffer(16), device)
        found.append(str(uuid.UUID(bytes=raw.raw)))
    return found


def wait_for_device() -> None:
    """A kernel's fault stays, for the next call of torch to report."""
    _library().cuCtxSynchronize()


def launch_nothing() -> None:
    """Run an empty kernel, with no torch."""
    call("cuCtxSetCurrent", _primary_context())
    PtxModule(_EMPTY_KERNEL).launch("nothing", 1, 1, 0)
    call("cuCtxSynchronize")


def cuda_version() -> str:
    version = ctypes.c_int()
    call("cuDriverGetVersion", ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def had_illegal_access() -> bool:
    return bool(_library().cuCtxSynchronize() == _ILLEGAL_ADDRESS)


def most_shared_bytes() -> int:
    return _attribute(_SHARED_BYTES_PER_BLOCK)


def memory_bytes_per_s() -> float:
    """The peak, from the memory's clock and the width of its bus, at two transfers a cycle."""
    return 2 * 1000 * _attribute(_MEMORY_CLOCK_KHZ) * _attribute(_BUS_BITS) / 8


def sm_limits() -> SmLimits:
    return SmLimits(**{name: _attribute(number) for name, number in _SM_LIMITS.items()})


def registers_and_local_bytes(function: int) -> tuple[int, int]:
    """Of each thread of a loaded kernel."""
    registers, local_bytes = ctypes.c_int(), ctypes.c_int()
    for value, number in ((registers, _REGISTERS), (local_bytes, _LOCAL_BYTES)):
        call("cuFuncGetAttribute", ctypes.byref(value), number, ctypes.c_void_p(function))
    return registers.value, local_bytes.value


class PtxModule:
    """PTX kernels with 64-bit parameters, loaded into the current context."""

    def __init__(self, ptx: bytes) -> None:
        self._module = ctypes.c_void_p()
        self._functions: dict[str, ctypes.c_void_p] = {}
        call("cuModuleLoadData", ctypes.byref(self._module), ptx)

    def launch(
        self, name: str, blocks: int, threads: int, stream: int, *arguments: int, shared: int = 0
    ) -> None:
        if name not in self._functions:
            function = ctypes.c_void_p()
            call("cuModuleGetFunction", ctypes.byref(function), self._module, name.encode())
            self._functions[name] = function
            if shared:
                call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED, shared)
        values = [ctypes.c_uint64(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        geometry = (blocks, 1, 1, threads, 1, 1, shared)
        function = self._functions[name]
        call("cuLaunchKernel", function, *geometry, ctypes.c_void_p(stream), pointers, None)


def _attribute(number: int) -> int:
    device, value = ctypes.c_int(), ctypes.c_int()
    call("cuCtxGetDevice", ctypes.byref(device))
    call("cuDeviceGetAttribute", ctypes.byref(value), number, device)
    return value.value


def _primary_context() -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def call(name: str, *arguments: object) -> None:
    status = getattr(_library(), name)(*arguments)
    if status != 0:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise SetupError(
            f"the CUDA driver failed in {name}: {(text.value or b'').decode()} (error {status}). "
            "Check the driver's installation with nvidia-smi."
        )


def without_torch(statement: str) -> list[str]:
    """The command that runs a statement on `driver` in a bare interpreter."""
    script = f"import sys; sys.path.insert(0, sys.argv[1]); import {__name__} as driver"
    return [
        sys.executable,
        "-I",
        "-S",
        "-c",
        f"{script}; {statement}",
        str(Path(__file__).parents[3]),
    ]


@functools.cache
def visible_uuids() -> tuple[str, ...]:
    """In CUDA's order, which NVML does not know. A failure is left for the worker to explain."""
    if not is_installed():
        return ()
    try:
        command = without_torch("print(*driver.uuids())")
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return ()
    return tuple(done.stdout.split())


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


def between_guards(nbytes: int) -> Any:
    """Whole pages that hold `nbytes`, as a tensor of bytes. Raises SetupError if there are none."""
    import torch

    device = torch.cuda.current_device()
    properties = ctypes.byref(_Properties(_PINNED, 0, _ON_DEVICE, device))
    size = -(-nbytes // _page_bytes(device)) * _page_bytes(device)
    handle, base = _u64(), _u64()
    call("cuMemCreate", ctypes.byref(handle), _u64(size), properties, _u64(0))
    try:
        reserved = _u64(size + 2 * _GUARD_BYTES)
        call("cuMemAddressReserve", ctypes.byref(base), reserved, *[_u64(0)] * 3)
        address = base.value + _GUARD_BYTES
        call("cuMemMap", _u64(address), _u64(size), _u64(0), handle, _u64(0))
    finally:
        call("cuMemRelease", handle)  # The mapping keeps the memory.
    mapping = _Mapping(address, size)
    access = (ctypes.c_int * 3)(_ON_DEVICE, device, _READ_WRITE)
    call("cuMemSetAccess", _u64(address), _u64(size), access, _u64(1))
    return torch.as_tensor(mapping, device=torch.device("cuda", device))


def unmap_abandoned() -> None:
    import torch

    if _abandoned:
        torch.cuda.synchronize()
    while _abandoned:
        address, size = _abandoned.pop()
        call("cuMemUnmap", _u64(address), _u64(size))
        call("cuMemAddressFree", _u64(address - _GUARD_BYTES), _u64(size + 2 * _GUARD_BYTES))


@functools.cache
def _page_bytes(device: int) -> int:
    size, properties = _u64(), _Properties(_PINNED, 0, _ON_DEVICE, device)
    call("cuMemGetAllocationGranularity", ctypes.byref(size), ctypes.byref(properties), 0)
    return size.value
