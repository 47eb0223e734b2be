"""The timing of a case that has passed its checks, and the footprint and memory of one call."""

import contextlib
import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytest_kernopt.backends import arrays
from pytest_kernopt.backends.device import is_capturing, synchronize
from pytest_kernopt.backends.nvidia import bandwidth, driver, nvml
from pytest_kernopt.backends.torch import memory, trace
from pytest_kernopt.backends.torch.peak_memory import meter_for
from pytest_kernopt.backends.triton import code
from pytest_kernopt.backends.triton.kernels import launched_functions
from pytest_kernopt.core.errors import TooLarge
from pytest_kernopt.core.records import Footprint, Mode, Timing, TracedLaunch
from pytest_kernopt.core.settings import Sampling
from pytest_kernopt.core.text import function_name
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.backward import in_mode
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.performance.work import Traffic, traffic_of
from pytest_kernopt.harness.reference import InputSet, ReferenceRunner
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.harness.spec import Staged, as_result
from pytest_kernopt.harness.tensors.cloning import tensors_in
from pytest_kernopt.harness.timing.measure import ONE_CALL, Timer, Workload, measure
from pytest_kernopt.harness.timing.placements import Placements
from pytest_kernopt.harness.timing.waiting import where_it_waits

_MOST_LAUNCHES = 50


class TimedCalls:
    """The calls that a timer makes, on inputs that are loaded anew to the same few addresses."""

    def __init__(self, function: Callable[..., Any], first: InputSet, changes_inputs: bool) -> None:
        self.spent_s = 0.0
        # These inputs are taken next, in place of the usual ones.
        self.queue: list[InputSet] = []
        self.seed: Callable[[], None] = lambda: None
        # If this is set, it gets each call's inputs, result and arguments, outside the timed span.
        self.verify: Callable[[InputSet, Any, Arguments], None] | None = None
        self.before_verified_call: Callable[[Arguments], None] = lambda arguments: None
        self._function = function
        self._placements = Placements(first.arguments)
        gathers_gradients = first.arguments.requires_grad
        # A graph serves one backward pass, so that too is bound anew for each call.
        self._changes_inputs = changes_inputs or gathers_gradients or isinstance(function, Staged)
        self._has_seen_a_call = False
        self._input_sets = [first]
        self._current = first
        # In a fixed order, torch could hand out an output that still holds the right result.
        self._random = random.Random(0)
        self._placements.load(first.arguments)

    def rotate_with(self, input_sets: Sequence[InputSet]) -> None:
        """Take these inputs in random order with the others, as far as their layout allows."""
        self._input_sets += filter(self.fits, input_sets)

    @property
    def workload(self) -> Workload:
        prepare_again = None if self._changes_inputs else self._prepare_again
        plan, move_to = self._placements.plan, self._placements.move_to
        return Workload(lambda: self._call(), self._prepare, prepare_again, plan, move_to)

    def measure(self, timer: Timer, sampling: Sampling) -> Timing:
        """Sample by the timer's plan. Afterwards the workload is one call on one placement."""

        def clock() -> float:
            """Stop the clock during our own work between calls, for up to one time limit."""
            return time.perf_counter() - min(self.spent_s, sampling.max_time_s)

        def planned() -> Workload:
            plan = self._placements.plan_of(timer)
            self._placements.use(plan._replace(placements=1) if sampling.is_rough else plan)
            return self.workload

        timing = measure(timer, self.workload, sampling, clock, planned)
        self._placements.use(ONE_CALL)
        return timing

    def fits(self, inputs: InputSet) -> bool:
        return self._placements.fits(inputs.arguments)

    def last_call(self) -> tuple[Arguments, Any]:
        """Return the last call's arguments and its result, until that is finished."""
        return self._placements.arguments[-1], as_result(self._placements.results[-1])

    def finish(self) -> None:
        """Verify the results of the last sample's calls, and let go of them."""
        results = self._placements.results
        while results and self.verify:
            arguments = self._placements.arguments[len(results) - 1]
            self.verify(self._current, as_result(results.pop()), arguments)
        results.clear()

    def _prepare_again(self) -> None:
        if self._changes_inputs:
            self._prepare()
        else:
            self.seed()

    def _prepare(self) -> None:
        began, placements = time.perf_counter(), self._placements
        if placements.results and not self._has_seen_a_call:
            self._has_seen_a_call = True
            self._changes_inputs |= placements.arguments[-1].is_rearranged(self._current.arguments)
        self.finish()
        others = [inputs for inputs in self._input_sets if inputs is not self._current]
        if self.queue or others:
            self._current = self.queue.pop(0) if self.queue else self._random.choice(others)
        is_intact = not self._changes_inputs and self._current in self._input_sets
        placements.load(self._current.arguments, is_intact)
        if self.verify:
            for arguments in placements.arguments:
                self.before_verified_call(arguments)
        self._call = placements.bind(self._function, self.seed)
        self.spent_s += time.perf_counter() - began


def time_candidate(
    checker: Checker, mode: Mode, timer: Timer, sampling: Sampling
) -> tuple[Timing, Traffic]:
    """Time the candidate, with the checks watching. Also return the bytes of a call's tensors."""
    changes_inputs = not checker.changed.keys() <= checker.buffers.keys()
    with memory.shortage_as_too_large("copying the inputs"):
        candidate = in_mode(checker.runner.spec.candidate, mode)
        calls = TimedCalls(candidate, checker.first, changes_inputs)
        for check in checker.checks:
            check.before_timing(checker, calls)
    with checker.runner.running():
        timing = _measure(calls, timer, sampling, checker.runtime)
        traffic = traffic_of(checker, *calls.last_call())
        calls.finish()
        for check in checker.checks:
            check.after_timing(checker, calls, timing)
    return timing, traffic


def time_reference(checker: Checker, mode: Mode, timer: Timer, sampling: Sampling) -> Timing:
    """Time the reference on the first inputs."""
    reference = checker.reference
    assert reference.spec.reference is not None
    with reference.running("timing the reference"):
        written = checker.reference_results.of(reference.first).written
        changes_inputs = not written.keys() <= checker.buffers.keys()
        calls = TimedCalls(in_mode(reference.spec.reference, mode), reference.first, changes_inputs)
        return _measure(calls, timer, sampling, reference.runtime)


def _measure(calls: TimedCalls, timer: Timer, sampling: Sampling, runtime: Runtime) -> Timing:
    device = runtime.device
    before = nvml.state(device.uuid) if device.uuid else None
    timing = calls.measure(timer, sampling)
    after = nvml.state(device.uuid) if device.uuid else None
    if timing.waits:
        line = where_it_waits(runtime.helpers, calls.workload, timing.host_us)
        timing = timing.replace(waits_at=line)
    if before is None or after is None:
        return timing
    state = after.since(before)
    return timing.replace(gpu_state=state, notes=timing.notes + state.doubts)


def peak_bytes(problem: ReferenceRunner, function: Callable[..., Any], mode: Mode) -> int | None:
    """Return the most memory that one side's call holds beyond its inputs, if that can be told.

    What a forward call leaves for a backward pass counts for that too. The caller has entered
    that side's `running`.
    """
    runtime = problem.runtime

    def allocate(nbytes: int) -> torch.Tensor | None:
        is_served = nbytes and not is_capturing()
        return torch.empty(nbytes, dtype=torch.uint8, device="cuda") if is_served else None

    with contextlib.suppress(TooLarge), memory.shortage_as_too_large("one more call"):
        inputs, meter = problem.first.arguments.copy().inputs, meter_for(runtime.device.kind)
        problem.seed_call()
        with meter, runtime.native.allocating(allocate), arrays.allocating_for_cupy(allocate):
            call = inputs.bound_to(in_mode(function, mode))
            meter.forget_peak()
            returned = call()
        synchronize(runtime.device)
        # The other libraries have allocators of their own.
        libraries = {*inputs.libraries, *arrays.libraries_in(returned)}
        given = Arguments(inputs, ()).storages().values()
        made = (
            one for one in filter(memory.is_plain, tensors_in(returned)) if 0 not in one.stride()
        )
        made = (one for one in made if one.untyped_storage() not in given)
        if libraries <= {None, "CuPy"} and not any(map(meter.has_missed, made)):
            return meter.peak_bytes
    return None


def footprint(checker: Checker, mode: Mode, is_traced: bool) -> Footprint:
    """Return the bytes that one call touches and, if CUPTI traces it, its launches."""
    spec, runtime = checker.reference.spec, checker.reference.runtime
    arguments, returned = checker.first.arguments.copy(), []
    events: list[dict[str, Any]] = []

    def call_once() -> None:
        runtime.helpers.flush()
        returned.append(as_result(call()))
        torch.cuda.synchronize()

    with (
        checker.runner.running(),
        launched_functions() as loaded,
        code.compiled_kernels() as compiled,
    ):
        checker.reference.seed_call()
        call = arguments.inputs.bound_to(in_mode(spec.candidate, mode))
        torch.cuda.synchronize()
        if is_traced:
            events = trace.kernel_events(call_once)
        else:
            call_once()
    known = [(name, *driver.registers_and_local_bytes(handle)) for handle, name in loaded.items()]
    if spec.build:
        for kernel in spec.build.kernels:
            known.append((function_name(kernel.name), kernel.registers, kernel.stack_bytes))
    longest = sorted(events, key=lambda event: -event["dur"])
    launches = [_launch(event, known) for event in longest if event["name"] != trace.FLUSH]
    launches = [_with_code(launch, compiled) for launch in launches[:_MOST_LAUNCHES]]
    return Footprint(
        launches=tuple(launches),
        bytes=traffic_of(checker, arguments, returned).touched,
        peak_bytes_per_s=bandwidth.peak_bytes_per_s(),
    )


def _with_code(launch: TracedLaunch, compiled: Sequence[Any]) -> TracedLaunch:
    """Add what Triton compiled for a launch, unless that could be any of several kernels."""
    named = [kernel for kernel in compiled if getattr(kernel, "name", None) == launch.name]
    return launch.replace(triton=code.code_of(named[0])) if len(named) == 1 else launch


def _launch(event: dict[str, Any], known: list[tuple[str, int, int]]) -> TracedLaunch:
    """Describe a traced launch. `known` has kernels' names, registers and local bytes."""
    name, facts = function_name(event["name"]), event["args"]
    blocks, threads = math.prod(facts["grid"]), math.prod(facts["block"])
    registers, shared = facts["registers per thread"], facts["shared memory"]
    local = {size for *kernel, size in known if kernel == [name, registers]}
    percent, limit = driver.max_occupancy(driver.sm_limits(), blocks, threads, registers, shared)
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
