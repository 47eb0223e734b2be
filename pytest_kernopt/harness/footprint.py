"""Registers, spills, occupancy and bytes of one call, for GPUs whose counters are denied."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from pytest_kernopt.backends.nvidia import driver
from pytest_kernopt.backends.nvidia.occupancy import max_occupancy
from pytest_kernopt.backends.torch import trace
from pytest_kernopt.backends.torch.trace_trace import FLUSH
from pytest_kernopt.backends.triton.kernels import launched_functions, without_launch_handle
from pytest_kernopt.core.profiles import Footprint, TracedLaunch
from pytest_kernopt.core.records import Build
from pytest_kernopt.core.text import function_name
from pytest_kernopt.harness.sequence import Examination
from pytest_kernopt.harness.tensors.bits import is_plain, writable
from pytest_kernopt.harness.tensors.cloning import tensors_in

__tracebackhide__ = True

_MOST_LAUNCHES = 50


def footprint(examination: Examination, is_traced: bool) -> Footprint:
    """With no CUPTI trace, there are only the bytes."""
    trials = examination.trials
    subject, runtime = trials.referee.subject, trials.referee.runtime
    arguments, returned = examination.first.arguments.copy(), []
    call = arguments.inputs.bound_to(subject.candidate)
    events: list[dict[str, Any]] = []

    def call_once() -> None:
        runtime.rig.flush()
        returned.append(without_launch_handle(call()))
        torch.cuda.synchronize()

    with trials.caller.running(), launched_functions() as functions:
        trials.referee.seed_call()
        if is_traced:
            events = trace.kernel_events(call_once)
        else:
            call_once()
    known = [(name, *driver.registers_and_local_bytes(each)) for each, name in functions.items()]
    known += _local_bytes(subject.build)
    longest = sorted(events, key=lambda event: -event["dur"])
    launches = [_launch(each, known) for each in longest if each["name"] != FLUSH]
    model = subject.candidate_model
    weights = model.state_dict().values() if isinstance(model, torch.nn.Module) else ()
    updated = (arguments.tensors[name] for name in trials.changed.keys() - trials.buffers.keys())
    touched = [*arguments.tensors.values(), *weights, *tensors_in(returned)]
    return Footprint(
        launches=tuple(launches[:_MOST_LAUNCHES]),
        bytes=_bytes(touched) + _bytes(updated),
        peak_bytes_per_s=driver.memory_bytes_per_s(),
    )


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    """A tensor that is listed twice counts once, and views no more than their storage."""
    views: dict[torch.UntypedStorage, dict[tuple[int, int], int]] = {}
    for each in tensors:
        if is_plain(each) and each.is_cuda:
            size = writable(each).nbytes
            views.setdefault(each.untyped_storage(), {})[each.data_ptr(), size] = size
    return sum(min(home.nbytes(), sum(sizes.values())) for home, sizes in views.items())


def _local_bytes(build: Build | None) -> Iterable[tuple[str, int, int]]:
    for kernel in build.kernels if build else ():
        yield function_name(kernel.name), kernel.registers, kernel.stack_bytes


def _launch(event: dict[str, Any], known: list[tuple[str, int, int]]) -> TracedLaunch:
    name, facts = function_name(event["name"]), event["args"]
    blocks, threads = math.prod(facts["grid"]), math.prod(facts["block"])
    registers, shared = facts["registers per thread"], facts["shared memory"]
    local = {size for *kernel, size in known if kernel == [name, registers]}
    percent, limit = max_occupancy(driver.sm_limits(), blocks, threads, registers, shared)
    return TracedLaunch(
        name=name,
        duration_us=float(event["dur"]),
        blocks=blocks,
        threads=threads,
        registers=registers,
        shared_bytes=shared,
        local_bytes=local.pop() if len(local) == 1 else None,
        max_occupancy_pct=percent,
        occupancy_limit=limit,
    )
