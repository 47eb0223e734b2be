"""What surrounds a timed call on the GPU: the L2 flush, the hold on the queue, and the fence."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path

import torch

from pytest_kernopt.device.driver import PtxModule
from pytest_kernopt.timing.trace import FENCE, FLUSH, HOLD

__tracebackhide__ = True

# A margin, since no GPU promises to evict in order.
_FLUSH_TIMES_L2 = 4


class Rig:
    def __init__(self) -> None:
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        flush_bytes = _FLUSH_TIMES_L2 * properties.L2_cache_size
        self._zeros = torch.zeros(flush_bytes, dtype=torch.uint8, device="cuda")
        self._flush_blocks = 8 * properties.multi_processor_count
        self._pinned = torch.zeros(2, dtype=torch.int32, device="cpu", pin_memory=True)
        self._flags = (ctypes.c_int32 * 2).from_address(self._pinned.data_ptr())
        self._kernels = PtxModule(Path(__file__).with_suffix(".ptx").read_bytes())

    def flush(self) -> None:
        """Empty L2 by reading. Writing would leave dirty lines for the timed call to evict."""
        buffer = (self._zeros.data_ptr(), self._zeros.numel())
        self._kernels.launch(FLUSH, self._flush_blocks, 256, _stream(), *buffer)
        torch.cuda.synchronize()

    def run_held(self, call: Callable[[], object], limit_us: float) -> bool:
        """Queue all of a call before any of it runs. False if it took longer than the limit."""
        self._flags[:] = [0, 0]
        self._kernels.launch(HOLD, 1, 1, _stream(), self._pinned.data_ptr(), int(limit_us * 1000))
        try:
            call()
        finally:
            self._flags[0] = 1
        torch.cuda.synchronize()
        return not self._flags[1]

    def fence(self) -> None:
        self._kernels.launch(FENCE, 1, 1, _stream())


def _stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)
