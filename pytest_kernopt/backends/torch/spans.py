"""Tracing a whole program's ops and kernels with torch's profiler, through its private results."""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch._C._autograd import DeviceType

from pytest_kernopt.backends.patching import Feature

PROFILERS = Feature("torch", "tracing a program")
_BACKWARD = "autograd::engine::evaluate_function"
_FUSED_ATTENTION = re.compile(r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention")


class Span(NamedTuple):
    """An op, a range or a backward node on the host, or a kernel at the moment of its launch."""

    kind: Literal["op", "range", "backward", "kernel"]
    name: str
    start_ns: int
    end_ns: int
    time_us: float
    thread: int = 0
    # An autograd node is known by its forward call's thread, and a number or else -1.
    node: tuple[int, int] = (0, -1)
    shapes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()
    flops: int = 0


class ProgramTrace:
    """A trace that begins as it is made. The thread that made it must stop it."""

    def __init__(self, on_gpu: bool) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._profiler: Any = torch.autograd.profiler.profile(
                use_device="cuda" if on_gpu else None,
                use_kineto=True,
                record_shapes=True,
                with_flops=True,
            )
        vars(self._profiler)["is_ours"] = True
        self._profiler.__enter__()

    def stop(self) -> None:
        self._profiler.__exit__(None, None, None)

    def spans(self) -> Iterator[Span]:
        """Yield what the stopped trace holds."""
        launches_ns: dict[int, int] = {}
        kernels = []
        for event in self._profiler.kineto_results.events():
            name = event.name()
            if event.device_type() == DeviceType.CUDA:
                kernels += [] if event.is_user_annotation() else [event]
            elif name.startswith("cu") and name.isidentifier() and event.sequence_nr() < 0:
                launches_ns[event.correlation_id()] = event.start_ns()
            elif name.startswith(_BACKWARD):
                yield _span("backward", event, event.fwd_thread_id())
            elif event.is_user_annotation():
                yield _span("range", event, event.start_thread_id())
            # A backward node's own span repeats the one around it, and CUPTI adds its overheads.
            elif not event.fwd_thread_id() and ("::" in name or event.sequence_nr() >= 0):
                shapes = tuple(map(tuple, event.shapes()))
                span = _span("op", event, event.start_thread_id())
                flops = event.flops() or _attention_flops(name, shapes)
                yield span._replace(shapes=shapes, dtypes=tuple(event.dtypes()), flops=flops)
        for kernel in kernels:
            at_ns = launches_ns.get(kernel.correlation_id(), 0)
            yield Span("kernel", kernel.name(), at_ns, at_ns, kernel.duration_ns() / 1000)


def before_other_profilers(make_way: Callable[[], None]) -> None:
    """Call `make_way` before the program starts a profiler, since only one can run."""

    def prepare(original: Any, profiler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(profiler, "is_ours"):
            make_way()
        return original(profiler, *args, **kwargs)

    PROFILERS.wrap("torch.autograd.profiler:profile._prepare_trace", prepare)


def once_cuda_has_started(then: Callable[[], None]) -> None:
    """Call `then` when torch has started CUDA. A trace of the GPU would start that too early."""

    def start(original: Any) -> None:
        was_started = torch.cuda.is_initialized()
        original()
        if not was_started and torch.cuda.is_initialized():
            then()

    PROFILERS.wrap("torch.cuda:_lazy_init", start)


def _attention_flops(name: str, shapes: tuple[tuple[int, ...], ...]) -> int:
    """Count the products that the profiler leaves out, halved as a causal mask would."""
    if not _FUSED_ATTENTION.match(name):
        return 0
    is_backward = name.endswith("backward")
    query, key, value = shapes[is_backward:][:3]
    if not (query and key and value):  # A nested tensor has no shape here.
        return 0
    scores = math.prod(query[:-1]) * key[-2] // 2
    return 2 * scores * (query[-1] + value[-1]) * (2 if is_backward else 1)


def _span(kind: Any, event: Any, forward_thread: int) -> Span:
    start_ns, duration_ns = event.start_ns(), event.duration_ns()
    times = start_ns, start_ns + duration_ns, duration_ns / 1000
    node = forward_thread, event.sequence_nr()
    return Span(kind, event.name(), *times, event.start_thread_id(), node)
