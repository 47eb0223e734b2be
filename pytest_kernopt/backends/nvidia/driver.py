"""The CUDA driver calls that torch does not offer, and the occupancy that its limits allow.

Importing this module loads neither torch nor the driver.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
import subprocess
import sys
import uuid
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from pytest_kernopt.core.errors import SetupError

_LIBRARY = "libcuda.so.1"
_EMPTY_KERNEL = b".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry nothing() {ret;}"
_LISTING_TIMEOUT_S = 120
_WARP, _SCHEDULERS = 32, 4
# Registers go to a warp, and shared memory to a block, in these steps.
_REGISTER_STEP, _SHARED_STEP = 256, 128
# Addresses cost nothing, and a wrong stride can land far away.
_GUARD_BYTES = 1 << 30
# Unmapping waits for the GPU, which a finaliser must not do: it can run in a graph capture.
_abandoned: list[tuple[int, int]] = []


@functools.cache
def bindings() -> Any:
    """Return NVIDIA's module for the driver, which is imported on first use."""
    return importlib.import_module("cuda.bindings.driver")


def _call(name: str, *arguments: object) -> Any:
    """Call a function of the driver and return its result. Raise SetupError if it fails."""
    try:
        status, *results = getattr(bindings(), name)(*arguments)
    except RuntimeError as error:
        raise SetupError(f"the CUDA driver lacks {name}: {error}. Upgrade it.") from None
    if status:
        text = bindings().cuGetErrorString(status)[1] or b""
        raise SetupError(
            f"the CUDA driver failed in {name}: {text.decode()} (error {int(status)}). "
            "Check the driver's installation with nvidia-smi."
        )
    return results[0] if results else None


@functools.cache
def is_installed() -> bool:
    """Return whether there is an NVIDIA driver, without initialising CUDA."""
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return False
    return True


def export_symbols() -> None:
    """Let a library that calls the driver, as TMA kernels do, load without -lcuda."""
    ctypes.CDLL(_LIBRARY, ctypes.RTLD_GLOBAL)


def start_context() -> Any:
    """Create and return the context that torch will use."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", 0))


def uuids() -> list[str]:
    """Return the UUIDs of the visible GPUs. This initialises CUDA, but creates no context."""
    _call("cuInit", 0)
    # CUDA 13 dropped the older function, which gives a MIG device its parent's UUID.
    has_newer = hasattr(bindings(), "cuDeviceGetUuid_v2")
    get_uuid = "cuDeviceGetUuid_v2" if has_newer else "cuDeviceGetUuid"
    devices = (_call("cuDeviceGet", index) for index in range(_call("cuDeviceGetCount")))
    return [str(uuid.UUID(bytes=bytes(_call(get_uuid, device).bytes))) for device in devices]


def without_torch(statement: str) -> list[str]:
    """Return the command that runs a statement on `driver`, this module, in a new interpreter."""
    script = f"import sys; sys.path += sys.argv[1:]; import {__name__} as driver; {statement}"
    # Our folders go last there, since a project's own file could hide a standard module.
    return [sys.executable, "-I", "-c", script, str(Path(__file__).parents[3]), *sys.path]


@functools.cache
def visible_uuids() -> tuple[str, ...]:
    """Return `uuids()` without initialising CUDA here. NVML does not know CUDA's order.

    After a failure there are none, and the worker is left to explain it.
    """
    if not is_installed():
        return ()
    try:
        command = without_torch("print(*driver.uuids())")
        done = subprocess.run(command, capture_output=True, text=True, timeout=_LISTING_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return ()
    return tuple(done.stdout.split())


def wait_for_device() -> Any:
    """Wait for the GPU and return its status. A fault stays for torch's next call to report."""
    return bindings().cuCtxSynchronize()[0]


def had_illegal_access() -> bool:
    """Wait for the GPU, and return whether a kernel has used an illegal address."""
    return bool(wait_for_device() == bindings().CUresult.CUDA_ERROR_ILLEGAL_ADDRESS)


def launch_nothing() -> None:
    """Run an empty kernel, with no torch."""
    _call("cuCtxSetCurrent", start_context())
    PtxModule(_EMPTY_KERNEL).launch("nothing", 1, 1, 0)
    _call("cuCtxSynchronize")


def cuda_version() -> str:
    """Return the latest CUDA version that the driver supports, such as `12.8`."""
    major, rest = divmod(_call("cuDriverGetVersion"), 1000)
    return f"{major}.{rest // 10}"


def max_shared_bytes() -> int:
    """Return the most shared memory that one block can ask for."""
    return _attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")


def memory_bytes_per_s() -> float:
    """Return the peak bandwidth, from the memory's clock and bus, at two transfers a cycle."""
    return 2 * 1000 * _attribute("MEMORY_CLOCK_RATE") * _attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8


def is_integrated() -> bool:
    """Return whether the GPU shares the host's memory."""
    return bool(_attribute("INTEGRATED"))


def sm_limits() -> SmLimits:
    return SmLimits(
        sms=_attribute("MULTIPROCESSOR_COUNT"),
        threads=_attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        blocks=_attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        registers=_attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        shared_bytes=_attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        reserved_shared_bytes=_attribute("RESERVED_SHARED_MEMORY_PER_BLOCK"),
        major=_attribute("COMPUTE_CAPABILITY_MAJOR"),
    )


def sm_hertz() -> float:
    """Return the SMs' highest clock."""
    return 1000.0 * _attribute("CLOCK_RATE")


def registers_and_local_bytes(function: int) -> tuple[int, int]:
    """Return the registers and the local memory that each thread of a loaded kernel uses."""
    return (
        _call("cuFuncGetAttribute", _function_attribute("NUM_REGS"), function),
        _call("cuFuncGetAttribute", _function_attribute("LOCAL_SIZE_BYTES"), function),
    )


def _attribute(name: str) -> int:
    attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_call("cuDeviceGetAttribute", attribute, _call("cuCtxGetDevice")))


def _function_attribute(name: str) -> Any:
    return getattr(bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


class PtxModule:
    """PTX kernels with 64-bit parameters, loaded into the current context."""

    def __init__(self, ptx: bytes) -> None:
        self._module = _call("cuModuleLoadData", ptx + b"\0")
        self._functions: dict[str, Any] = {}

    def launch(
        self, name: str, blocks: int, threads: int, stream: int, *arguments: int, shared: int = 0
    ) -> None:
        if name not in self._functions:
            self._functions[name] = _call("cuModuleGetFunction", self._module, name.encode())
            if shared:
                limit = _function_attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
                _call("cuFuncSetAttribute", self._functions[name], limit, shared)
        parameters = (arguments, (ctypes.c_uint64,) * len(arguments)) if arguments else 0
        geometry = (blocks, 1, 1, threads, 1, 1, shared)
        _call("cuLaunchKernel", self._functions[name], *geometry, stream, parameters, 0)


class GuardedPages:
    """Whole pages of GPU memory between unmapped ones, where a stray access faults at once.

    `torch.as_tensor` takes it as a tensor of bytes. Making one raises SetupError where the driver
    cannot map pages.
    """

    def __init__(self, nbytes: int) -> None:
        cuda = bindings()
        properties, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
        properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (properties.location, access.location):
            location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = int(_call("cuCtxGetDevice"))
        smallest = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        size = _round_up(nbytes, _call("cuMemGetAllocationGranularity", properties, smallest))
        handle = _call("cuMemCreate", size, properties, 0)
        try:
            reserved = _call("cuMemAddressReserve", size + 2 * _GUARD_BYTES, 0, 0, 0)
            address = int(reserved) + _GUARD_BYTES
            _call("cuMemMap", address, size, 0, handle, 0)
        finally:
            _call("cuMemRelease", handle)  # The mapping keeps the memory.
        weakref.finalize(self, _abandoned.append, (address, size))
        _call("cuMemSetAccess", address, size, [access], 1)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def unmap_abandoned_pages() -> None:
    """Give back the guarded pages that no tensor uses any more."""
    if _abandoned:
        _call("cuCtxSynchronize")
    while _abandoned:
        address, size = _abandoned.pop()
        _call("cuMemUnmap", address, size)
        _call("cuMemAddressFree", address - _GUARD_BYTES, size + 2 * _GUARD_BYTES)


class SmLimits(NamedTuple):
    """The number of SMs that a GPU has, and what each of them can hold."""

    sms: int
    threads: int
    blocks: int
    registers: int
    shared_bytes: int
    reserved_shared_bytes: int
    # This is the first number of the compute capability.
    major: int


def max_occupancy(
    limits: SmLimits, blocks: int, threads: int, registers: int, shared_bytes: int
) -> tuple[float, str]:
    """Return the highest occupancy that a launch can reach, in percent, and what limits it."""
    warps, most_warps = math.ceil(threads / _WARP), limits.threads // _WARP
    per_warp = _round_up(registers * _WARP, _REGISTER_STEP)
    shared_step = _SHARED_STEP if limits.major >= 8 else 2 * _SHARED_STEP
    per_block = _round_up(shared_bytes + limits.reserved_shared_bytes, shared_step)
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
