"""The kernels that surround a call on the GPU. Their code is in helper_kernels.ptx."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from pytest_kernopt.backends.nvidia import driver
from pytest_kernopt.backends.torch.trace import FENCE, FILL_SHARED, FLUSH, HOLD

# A flush reads this many times the size of L2, since no GPU promises to evict in order.
_FLUSH_TIMES_L2 = 4


class HelperKernels:
    """The launchers of the kernels that flush L2, hold a stream, mark a call and poison memory."""

    def __init__(self) -> None:
        self._gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        self.l2_bytes: int = self._gpu.L2_cache_size
        self._shared_bytes = driver.max_shared_bytes()
        self._pinned = torch.zeros(2, dtype=torch.int32, device="cpu", pin_memory=True)
        self._flags = (ctypes.c_int32 * 2).from_address(self._pinned.data_ptr())
        self._kernels = driver.PtxModule(Path(__file__).with_suffix(".ptx").read_bytes())

    def flush(self) -> None:
        """Empty L2 by reading. Writing would leave dirty lines for the timed call to evict."""
        buffer = (self._zeros.data_ptr(), self._zeros.numel())
        blocks = 8 * self._gpu.multi_processor_count
        self._kernels.launch(FLUSH, blocks, 256, current_stream(), *buffer)
        torch.cuda.synchronize()

    def skip_flush(self) -> None:
        """Launch a flush that reads nothing, which marks the start of a call in a trace."""
        self._kernels.launch(FLUSH, 1, 1, current_stream(), 0, 0)
        torch.cuda.synchronize()

    def run_held(self, call: Callable[[], object], limit_us: float) -> bool:
        """Queue all of a call before any of it runs. Return whether that was within the limit."""
        with self.holding():
            self.hold(current_stream(), limit_us)
            call()
        return not self._flags[1]

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Release the streams that the block holds when it ends, and wait for them."""
        self._flags[:] = [0, 0]
        try:
            yield
        finally:
            self._flags[0] = 1
        torch.cuda.synchronize()

    def hold(self, stream: int, limit_us: float) -> None:
        """Keep a stream busy until `holding` ends, or at most for the limit."""
        self._kernels.launch(HOLD, 1, 1, stream, self._pinned.data_ptr(), int(limit_us * 1000))

    def fence(self) -> None:
        """Launch an empty kernel, which marks the end of a call in a trace."""
        self._kernels.launch(FENCE, 1, 1, current_stream())

    def fill_shared_memory(self, byte: int) -> None:
        """Fill every SM's shared memory, which keeps its contents from one kernel to the next.

        Each block takes all the shared memory of its SM.
        """
        blocks, size = 2 * self._gpu.multi_processor_count, self._shared_bytes
        word = byte * 0x01010101
        self._kernels.launch(FILL_SHARED, blocks, 256, current_stream(), word, size, shared=size)

    @functools.cached_property
    def _zeros(self) -> torch.Tensor:
        size = _FLUSH_TIMES_L2 * self.l2_bytes
        return torch.zeros(size, dtype=torch.uint8, device="cuda")


def current_stream() -> int:
    # With no device named, torch takes several times as long to look one up.
    return int(torch.cuda.current_stream(torch.cuda.current_device()).cuda_stream)
