"""Tracing a program's steps, with a range around each module's call.

A step begins with each call of the first module that the program calls. The first step, which
compiles and tunes, is left out if there is a second.
"""

import atexit
import os
import re
import sys
import threading
import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as hooks

from pytest_kernopt.backends.device import is_capturing
from pytest_kernopt.backends.torch import spans
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.capture import plan as plans
from pytest_kernopt.capture.attribution import RANGE, Key, Totals, attribute
from pytest_kernopt.capture.inside import limits
from pytest_kernopt.capture.inside.signatures import shapes_in
from pytest_kernopt.capture.plan import Plan, Profile, Row
from pytest_kernopt.core.text import function_name
from pytest_kernopt.harness.tensors.bits import nbytes_without_repeats
from pytest_kernopt.harness.tensors.cloning import tensors_in

_STEP = f"{RANGE}step"
# The trace ends with the step that passes this many calls of modules, which bounds its memory.
_MOST_CALLS, _MOST_CALLS_IN_A_STEP = 5000, 20_000
_SHAPES_SHOWN = 3


class _ModuleCall(NamedTuple):
    kind: type
    shape: str
    nbytes: int


def start(plan: Plan) -> None:
    """Trace this process until it has done enough steps, or ends."""
    tracer = _Tracer(plan)
    hooks.register_module_forward_pre_hook(tracer.before_module)
    hooks.register_module_forward_hook(tracer.after_module, with_kwargs=True, always_call=True)
    spans.before_other_profilers(tracer.make_way)
    spans.once_cuda_has_started(tracer.include_gpu)
    if why := spans.PROFILERS.why_broken:
        plans.append(plan.own_file(plans.NOTES), f"the trace may be incomplete, as {why}")
    atexit.register(tracer.end, is_whole=True)
    # The hooks do nothing while torch.compile traces, so its warning about them does not apply.
    warnings.filterwarnings(
        "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
    )


class _Tracer:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._owner = plan, (os.getpid(), threading.get_ident())
        self._trace: spans.ProgramTrace | None = spans.ProgramTrace(on_gpu=False)
        self._on_gpu = False
        self._first: weakref.ref[torch.nn.Module] | None = None
        self._steps = self._count = 0
        self._open: list[tuple[str, Any]] = []
        # Each call has a range of its own, since its keywords and output are known only after it.
        self._calls: dict[str, _ModuleCall] = {}

    def include_gpu(self) -> None:
        """Begin again with the GPU's activity, once CUDA has started and no range is open."""
        if self._is_on() and not self._on_gpu and not self._open and torch.cuda.is_initialized():
            assert self._trace is not None
            self._trace.stop()
            self._on_gpu, self._first, self._steps = True, None, 0
            self._trace = spans.ProgramTrace(on_gpu=True)

    def before_module(self, module: torch.nn.Module, args: object) -> None:
        if self._is_on() and not self._open and not is_capturing():
            self._before_outermost(module)
        if self._is_on():
            self._count += 1
            name = f"{RANGE}{self._count}"
            self._open.append((name, _entered(name) if self._plan.task == "rank" else None))

    def after_module(self, module: torch.nn.Module, args: Any, *rest: Any) -> None:
        """End a call's range. The rest are its keywords and output, or None if it has raised."""
        if not self._is_on() or not self._open:
            return
        name, opened = self._open.pop()
        if opened is not None:
            opened.__exit__(None, None, None)
            shape = ", ".join(shapes_in(args, *rest[:-1])[:_SHAPES_SHOWN])
            tensors = filter(is_plain, tensors_in((args, rest, tuple(module.parameters()))))
            nbytes = sum(map(nbytes_without_repeats, tensors))
            self._calls[name] = _ModuleCall(type(module), shape, nbytes)

    def make_way(self) -> None:
        if self._is_on():
            note = "the trace ends where the program starts a profiler of its own"
            plans.append(self._plan.own_file(plans.NOTES), note)
            self.end(is_whole=False)

    def end(self, is_whole: bool) -> None:
        """Stop the trace, and report."""
        if (trace := self._trace) is None or not self._is_on():
            return
        self._trace = None
        try:
            trace.stop()
            plans.append(self._plan.own_file(plans.PROFILE), self._profile(trace, is_whole))
        except Exception as error:  # The program must go on as it would without us.
            plans.append(self._plan.own_file(plans.NOTES), f"the trace was lost: {error!r:.300}")

    def _is_on(self) -> bool:
        if torch.compiler.is_compiling():
            return False
        return self._trace is not None and self._owner == (os.getpid(), threading.get_ident())

    def _before_outermost(self, module: torch.nn.Module) -> None:
        self.include_gpu()
        self._first = self._first or weakref.ref(module)
        begins_step = self._first() is module
        if self._count >= (
            _MOST_CALLS if begins_step and self._steps > 1 else _MOST_CALLS_IN_A_STEP
        ):
            self.end(is_whole=False)
        elif begins_step:
            self._steps += 1
            _entered(_STEP).__exit__(None, None, None)

    def _profile(self, trace: spans.ProgramTrace, is_whole: bool) -> Profile:
        found = list(trace.spans())
        began_ns = max(sorted(span.start_ns for span in found if span.name == _STEP)[:2], default=0)
        # The calls of one class on one shape all take the name of the first.
        first: dict[_ModuleCall, str] = {}
        names = {name: first.setdefault(call, name) for name, call in self._calls.items()}
        kept = (
            span._replace(name=names.get(span.name, span.name))
            for span in found
            if span.name != _STEP and (span.start_ns >= began_ns or not span.start_ns)
        )
        totals, total_us = attribute(kept, self._on_gpu)
        return Profile(
            device=torch.cuda.get_device_name() if self._on_gpu else "cpu",
            total_us=total_us,
            rows=[
                self._row(key, own) for key, own in totals.items() if own.time_us > 0 and own.calls
            ],
            steps_left_out=int(self._steps > 1),
            steps=self._steps - (self._steps > 1),
            is_whole=is_whole,
        )

    def _row(self, key: Key, totals: Totals) -> Row:
        name, shapes, dtypes = key
        if call := self._calls.get(name):
            name, shape, nbytes = call.kind.__name__, call.shape, call.nbytes
            target = _target_of(call.kind)
        else:
            sizes = ("x".join(map(str, one)) for one in shapes if one)
            shape, nbytes = ", ".join(list(sizes)[:_SHAPES_SHOWN]), limits.bytes_of_op(key)
            target = name if dtypes and re.fullmatch(r"\w+::\w+", name) else None
            name = name if dtypes or name == plans.TARGET_RANGE else function_name(name)
        passes = 2 if totals.backward_us else 1
        is_ranked = self._plan.task == "rank"
        least_us = (
            limits.least_us(passes * totals.calls * nbytes, totals.flops, self._on_gpu)
            if is_ranked
            else 0.0
        )
        return Row(call is not None, name, shape, target, totals.calls, totals.time_us, least_us)


def _entered(name: str) -> Any:
    return torch.profiler.record_function(name).__enter__()


def _target_of(kind: type) -> str | None:
    """Return the name under which `kernopt capture` finds a class, if it does."""
    is_at_top = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    return f"{kind.__module__}:{kind.__name__}" if is_at_top else None
