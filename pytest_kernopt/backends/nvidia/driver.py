"""The few CUDA driver calls that torch does not offer."""

from __future__ import annotations

import ctypes
import functools
import uuid

from pytest_kernopt.backends.nvidia.occupancy import SmLimits
from pytest_kernopt.core.errors import SetupError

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
