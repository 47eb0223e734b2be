"""The operations and bytes of one call, from which its throughput follows."""

import contextlib
import inspect
import math
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from pytest_kernopt.backends.nvidia import arithmetic, bandwidth
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.torch.flops import FlopCounter
from pytest_kernopt.backends.torch.hooks import without_compiling
from pytest_kernopt.core import errors
from pytest_kernopt.core.records import Mode, Work
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.backward import in_mode
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.tensors.bits import writable
from pytest_kernopt.harness.tensors.cloning import tensors_in

# A slower reference is not called once more, only to be counted.
_QUICK_S = 0.1
_BYTE_CODES = (torch.int8, torch.uint8)


class Traffic(NamedTuple):
    """The bytes of a call's tensors, and of those among them that it must write in full."""

    touched: int
    written: int


def traffic_of(checker: Checker, arguments: Arguments, returned: Any) -> Traffic:
    """Return the bytes that a call moves if it reads and writes everything once."""
    model, kind = checker.reference.spec.candidate_model, checker.runtime.device.kind
    weights = model.state_dict().values() if isinstance(model, torch.nn.Module) else ()
    # What a backward pass overwrites, it returns.
    changed = () if checker.is_backward else checker.changed.keys() - checker.buffers.keys()
    updated = (arguments.tensors[name] for name in changed if name in arguments.tensors)
    touched = [*arguments.tensors.values(), *weights, *tensors_in(returned)]
    # An argument that is updated, such as a cache of keys, may be written only in part.
    given = set(arguments.storages().values())
    plain = filter(memory.is_plain, tensors_in(returned))
    made = [tensor for tensor in plain if tensor.untyped_storage() not in given]
    buffers = (arguments.tensors[name] for name in checker.buffers if name in arguments.tensors)
    return Traffic(_bytes(touched, kind) + _bytes(updated, kind), _bytes([*made, *buffers], kind))


def work_of(checker: Checker, mode: Mode, traffic: Traffic, median_us: float) -> Work:
    """Return a timed call's work. What the problem declares is that of the forward call."""
    spec, device = checker.reference.spec, checker.runtime.device
    flops, nbytes = (
        _declared(name, getattr(spec, name), checker) if mode == "forward" else None
        for name in ("flops", "bytes")
    )
    is_declared, counts = flops is not None, _count_flops(checker, mode) if flops is None else {}
    flops = flops or sum(counts.values()) or None
    work = Work(flops, traffic.touched if nbytes is None else nbytes, is_declared)
    if device.kind != "cuda":
        return work
    work = work.replace(
        peak_bytes_per_s=bandwidth.peak_bytes_per_s() or None,
        written_bytes=int(min(traffic.written, work.bytes)),
        l2_bytes=checker.runtime.helpers.l2_bytes,
    )
    # A reference may widen its operands, so the narrowest type sets the peak.
    dtypes = [*counts, *(tensor.dtype for tensor in checker.first.arguments.tensors.values())]
    sizes = [one.itemsize for one in dtypes if one.is_floating_point or one in _BYTE_CODES]
    if not flops or not sizes:
        return work
    # A float32 call is held to the tensor cores' peak only if it is too fast for the other.
    for on_tensor_cores in (False, True) if min(sizes) >= 4 else (True,):
        peak = arithmetic.peak_flops_per_s(device.compute_capability, min(sizes), on_tensor_cores)
        if peak is None or 1e6 * flops / median_us <= peak:
            break
    return work.replace(peak_flops_per_s=peak)


def checked_count(name: str, value: Any) -> float:
    """Return a declared number of operations or bytes."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise errors.SetupError(f"{name} is {value!r:.60}. Give a number above 0.")
    return float(value)


def _declared(name: str, value: Any, checker: Checker) -> float | None:
    """Return a number, or what a function of the shape gives. A fault costs only the figure."""
    if not callable(value):
        return None if value is None else checked_count(name, value)
    shape = checker.reference.spec.shape
    try:
        parameters = inspect.signature(value).parameters
        takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        # KernelBench's dimensions are its file's constants, which a shape need not set.
        known = {**getattr(inspect.unwrap(value), "__globals__", {}), **shape}
        names = [*(name for name in parameters if name in known), *(shape if takes_all else ())]
        return checked_count("it", value(**{name: known[name] for name in names}))
    except Exception as error:
        said = errors.describe_error(error)
        checker.remarks.note(
            f"the reference's `{name}` is not used as a function of the shape: {said}"
        )
        return None


def _count_flops(checker: Checker, mode: Mode) -> dict[torch.dtype, int]:
    problem, counter = checker.reference, FlopCounter()
    if problem.spec.reference is None or problem.quickest_s > _QUICK_S:
        return {}
    with contextlib.suppress(errors.SetupError):
        with problem.running("counting operations"), without_compiling():
            problem.seed_call()
            call = problem.first.arguments.copy().inputs.bound_to(
                in_mode(problem.spec.reference, mode)
            )
            with counter:
                call()
        return +counter.counts
    return {}


def _bytes(tensors: Iterable[torch.Tensor], kind: str) -> int:
    """Count bytes on the device. A repeated tensor counts once, and views at most their storage."""
    views: dict[torch.UntypedStorage, dict[tuple[int, int], int]] = {}
    for tensor in tensors:
        if memory.is_plain(tensor) and tensor.device.type == kind:
            size = writable(tensor).nbytes
            views.setdefault(tensor.untyped_storage(), {})[tensor.data_ptr(), size] = size
    return sum(min(storage.nbytes(), sum(sizes.values())) for storage, sizes in views.items())
