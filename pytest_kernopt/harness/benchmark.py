"""Timed calls: new inputs before each, and its result verified after, outside the measured span.

Registers, spills, occupancy and bytes of one call, for GPUs whose counters are denied.
"""

from __future__ import annotations

import dataclasses
import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from pytest_kernopt.backends.nvidia import driver, nvml
from pytest_kernopt.backends.nvidia.driver import max_occupancy
from pytest_kernopt.backends.torch import memory, trace
from pytest_kernopt.backends.torch.trace import FLUSH
from pytest_kernopt.backends.triton.kernels import launched_functions, without_launch_handle
from pytest_kernopt.core.errors import SetupError, TooLarge
from pytest_kernopt.core.records import Build, Device, Footprint, Timing, TracedLaunch
from pytest_kernopt.core.settings import Sampling
from pytest_kernopt.core.text import function_name
from pytest_kernopt.harness.arguments import Arguments, StaticInputs
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.culprit import RECOMPUTE
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.sequence import Examination
from pytest_kernopt.harness.tensors import poison
from pytest_kernopt.harness.tensors.bits import is_plain, writable
from pytest_kernopt.harness.tensors.cloning import tensors_in
from pytest_kernopt.harness.timing.measure import Sample, Timer, Workload, measure
from pytest_kernopt.harness.timing.timers import WallTimer

__tracebackhide__ = True

# New values are suspect if they take this much longer, in so many tries, and never less.
_SLOWER_TIMES, _TRIES = 1.5, 5
_SLACK_US = {"cupti": 1.0, "events": 2.0, "wall": 20.0}

_MOST_LAUNCHES = 50


class TimedCalls:
    """Calls a function on inputs at fixed addresses, which are loaded anew before each call."""

    def __init__(
        self, function: Callable[..., Any], draws: Sequence[InputSet], changes_inputs: bool
    ) -> None:
        self.spent_s = 0.0
        # Draws to take next, in place of the usual ones.
        self.queue: list[InputSet] = []
        self.seed: Callable[[], None] = lambda: None
        self.before: Callable[[Arguments], None] = lambda arguments: None
        self.after: Callable[[InputSet, Any, Arguments], None] = lambda draw, returned, arguments: (
            None
        )
        self._function = function
        self._slot = StaticInputs(draws[0].arguments)
        self._draws = [each for each in draws if self._slot.fits(each.arguments)]
        gathers_gradients = any(each.requires_grad for each in draws[0].arguments.tensors.values())
        self._changes_inputs = changes_inputs or gathers_gradients
        quick = () if self._changes_inputs else self._draws
        self._reloaders = {each: self._slot.reloader(each.arguments) for each in quick}
        self._draw = draws[0]
        self._arguments = self._slot.load(self._draw.arguments)
        self._call = self._arguments.inputs.bound_to(function)
        self._returned: list[Any] = []
        # In a fixed order, an output block of torch's could meet its own old inputs every time.
        self._random = random.Random(0)

    @property
    def workload(self) -> Workload:
        return Workload(
            self._call_and_keep, self._prepare, None if self._changes_inputs else self.seed
        )

    def fits(self, draw: InputSet) -> bool:
        return self._slot.fits(draw.arguments)

    def finish(self) -> None:
        if self._returned:
            self.after(self._draw, without_launch_handle(self._returned.pop()), self._arguments)

    def _call_and_keep(self) -> None:
        self._returned = [self._call()]

    def _prepare(self) -> None:
        began = time.perf_counter()
        self.finish()
        if self._changes_inputs or len(self._draws) > 1 or self.queue:
            others = [each for each in self._draws if each is not self._draw] or self._draws
            self._draw = self.queue.pop(0) if self.queue else self._random.choice(others)
            reload = self._reloaders.get(self._draw)
            self._arguments = reload() if reload else self._slot.load(self._draw.arguments)
            self._call = self._arguments.inputs.bound_to(self._function)
        self.before(self._arguments)
        self.seed()
        self.spent_s += time.perf_counter() - began


def time_candidate(examination: Examination, timer: Timer, sampling: Sampling) -> Timing:
    trials = examination.trials
    is_checked = "timed" in trials.checks
    draws = [examination.first, *(examination.others if is_checked else ())]
    changes_inputs = not trials.changed.keys() <= trials.buffers.keys()
    with memory.shortage_as_too_large("copying the inputs"):
        feed = TimedCalls(trials.reference.spec.candidate, draws, changes_inputs)

    def before(arguments: Arguments) -> None:
        for name in trials.buffers if "poison" in trials.checks else ():
            poison.fill(arguments.tensors[name], poison.NAN)

    def after(draw: InputSet, returned: Any, arguments: Arguments) -> None:
        if trials.judges_values and draw in draws:
            _verify(examination, draw, returned, arguments)

    if is_checked:
        feed.before, feed.after, feed.seed = before, after, trials.reference.seed_call
    with trials.caller.running():
        timing = _measure(feed, timer, sampling, trials.reference.runtime.device)
        if is_checked and examination.others:
            _try_unseen_values(examination, feed, timer, timing)
    return timing


def time_reference(examination: Examination, timer: Timer, sampling: Sampling) -> Timing:
    trials, reference = examination.trials, examination.trials.reference
    assert reference.spec.reference is not None
    with reference.running("timing the reference"):
        changes_inputs = not trials.answers.of(reference.first).written.keys() <= set(
            trials.buffers
        )
        feed = TimedCalls(reference.spec.reference, [reference.first], changes_inputs)
        return _measure(feed, timer, sampling, reference.runtime.device)


def _measure(feed: TimedCalls, timer: Timer, sampling: Sampling, device: Device) -> Timing:
    def clock() -> float:
        """Our own work between the calls may double the time limit, and takes no samples away."""
        return time.perf_counter() - min(feed.spent_s, sampling.max_time_s)

    before = nvml.state(device.uuid) if device.uuid else None
    timing = measure(timer, feed.workload, sampling, clock)
    after = nvml.state(device.uuid) if device.uuid else None
    feed.finish()
    if before is None or after is None:
        return timing
    state = after.since(before)
    return dataclasses.replace(timing, gpu_state=state, notes=timing.notes + state.doubts)


def _verify(examination: Examination, draw: InputSet, returned: Any, arguments: Arguments) -> None:
    trials = examination.trials
    try:
        with memory.shortage_as_too_large("the comparison"):
            trials.verify(draw, returned, arguments, is_extra=True)
    except TooLarge:
        trials.judges_values = False
        trials.remarks.not_checked("timed", "there is no memory for the comparison")
    except Violation as violation:
        is_stale = trials.is_stale(draw, returned, arguments)
        if draw.is_made_up and not is_stale:
            return
        if not trials.judge.can_judge_again(draw):
            trials.judges_values = False
            trials.remarks.not_checked("timed", "the reference does not repeat its own result")
            return
        why = "a timed call " + ("returns the result of earlier inputs" if is_stale else "is wrong")
        raise violation.explained_by("timed", why, f"{RECOMPUTE}; or look for a race") from None


def _try_unseen_values(
    examination: Examination, feed: TimedCalls, timer: Timer, timing: Timing
) -> None:
    """A cache that is keyed on the values gives right results, so only its work shows it."""

    def exceeds(duration_us: float, usual_us: float) -> bool:
        return duration_us > _SLOWER_TIMES * usual_us + _SLACK_US[timer.name]

    def sample_twice(draw: InputSet) -> list[Sample]:
        feed.queue = [examination.first, draw, draw]
        samples = timer.sample(feed.workload, len(feed.queue), timing.host_us)
        feed.finish()
        return samples[1:]

    if timer.name == "wall":  # On a busy machine, waiting for a core would look like work.
        timer = WallTimer(time.thread_time_ns)
    suspect: list[float] = []
    for number in range(2 * _TRIES):
        try:
            draw = examination.trials.draw(len(examination.others) + 2 + number)
        except SetupError:  # The check has said what it lacks.
            return
        if draw is None or not feed.fits(draw):
            return
        unseen, seen = sample_twice(draw)
        if (unseen.launches or 0) > (seen.launches or 0):
            suspect.append(unseen.duration_us)
        elif not exceeds(unseen.duration_us, timing.median_us):
            return  # Noise only adds time, so one quick call clears it.
        # Once more, since noise can keep step with a place in the series.
        elif all(exceeds(unseen.duration_us, s.duration_us) for s in (seen, *sample_twice(draw))):
            suspect.append(unseen.duration_us)
        if len(suspect) == _TRIES:
            break
    else:
        return
    raise Violation(
        "timed",
        f"it does more work on new values (up to {max(suspect):.4g} us) than on ones that it "
        f"has seen before ({timing.median_us:.4g} us), so it remembers results",
        RECOMPUTE,
    )


def footprint(examination: Examination, is_traced: bool) -> Footprint:
    """With no CUPTI trace, there are only the bytes."""
    trials = examination.trials
    spec, runtime = trials.reference.spec, trials.reference.runtime
    arguments, returned = examination.first.arguments.copy(), []
    call = arguments.inputs.bound_to(spec.candidate)
    events: list[dict[str, Any]] = []

    def call_once() -> None:
        runtime.helpers.flush()
        returned.append(without_launch_handle(call()))
        torch.cuda.synchronize()

    with trials.caller.running(), launched_functions() as functions:
        trials.reference.seed_call()
        if is_traced:
            events = trace.kernel_events(call_once)
        else:
            call_once()
    known = [(name, *driver.registers_and_local_bytes(each)) for each, name in functions.items()]
    known += _local_bytes(spec.build)
    longest = sorted(events, key=lambda event: -event["dur"])
    launches = [_launch(each, known) for each in longest if each["name"] != FLUSH]
    model = spec.candidate_model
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
