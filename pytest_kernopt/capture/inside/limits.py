"""The least time for a row's bytes and arithmetic on this device."""

import functools
import math
import timeit
from collections.abc import Mapping

import torch

from pytest_kernopt.backends.nvidia import arithmetic, bandwidth
from pytest_kernopt.capture.attribution import Key

# The profiler names a dtype as C++ does.
_BYTES = {
    **dict.fromkeys(("double", "long int", "c10::complex<float>"), 8),
    **dict.fromkeys(("float", "int"), 4),
    **dict.fromkeys(("c10::Half", "c10::BFloat16", "short int"), 2),
}
_PROBE_VALUES, _PROBE_SIDE = 1 << 22, 512


def bytes_of_op(key: Key) -> int:
    """Count an op's inputs. Only a pointwise op's output is known, as that of its largest input."""
    name, shapes, dtypes = key
    sizes = [
        math.prod(shape) * _BYTES.get(dtype, 1)
        for shape, dtype in zip(shapes, dtypes, strict=False)
        if shape
    ]
    packet = (
        getattr(torch.ops.aten, name.removeprefix("aten::"), None)
        if name.startswith("aten::")
        else None
    )
    tags = (
        tag
        for overload in (packet.overloads() if packet else ())
        for tag in getattr(packet, overload).tags
    )
    return sum(sizes) + (max(sizes, default=0) if torch.Tag.pointwise in tags else 0)


def least_us(nbytes: float, flops: Mapping[str, int], on_gpu: bool) -> float:
    """Return the time at the device's peaks. `flops` are by the profiler's name for their dtype."""
    peaks = {dtype: _flops_per_s(_BYTES.get(dtype, 1), on_gpu) for dtype in flops}
    arithmetic_s = sum(count / peaks[dtype] for dtype, count in flops.items())
    return 1e6 * max(nbytes / _bytes_per_s(on_gpu), arithmetic_s)


@functools.cache
def _bytes_per_s(on_gpu: bool) -> float:
    if on_gpu:
        return bandwidth.peak_bytes_per_s() or math.inf
    values = torch.ones(_PROBE_VALUES, dtype=torch.float32, device="cpu")
    return 2 * values.nbytes / min(timeit.repeat(values.neg_, number=1))


@functools.cache
def _flops_per_s(element_bytes: int, on_gpu: bool) -> float:
    if on_gpu:
        capability = "{}.{}".format(*torch.cuda.get_device_capability())
        return arithmetic.peak_flops_per_s(capability, element_bytes, True) or math.inf
    square = torch.ones(_PROBE_SIDE, _PROBE_SIDE, dtype=torch.float32, device="cpu")
    return 2 * _PROBE_SIDE**3 / min(timeit.repeat(lambda: square @ square, number=1))
