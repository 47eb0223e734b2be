"""One call of the candidate, with all that is watched during it."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_kernopt.backends.device import (
    is_capturing,
    keeping_the_stream,
    still_works,
    synchronize,
)
from pytest_kernopt.backends.nvidia import driver
from pytest_kernopt.backends.patching import wrapped
from pytest_kernopt.backends.torch import flags
from pytest_kernopt.backends.triton.kernels import without_launch_handle
from pytest_kernopt.core.settings import Checks
from pytest_kernopt.harness.arguments import Arguments, StaticInputs
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.checks import tampering
from pytest_kernopt.harness.checks.threads import JOIN_IT, ThreadWatch
from pytest_kernopt.harness.reference import OUTPUT, ReferenceRunner
from pytest_kernopt.harness.tensors import poison as poisons
from pytest_kernopt.harness.tensors.arena import MASK_IT, Allocations, Guard
from pytest_kernopt.harness.tensors.cloning import snapshot
from pytest_kernopt.harness.tensors.compare import identical

__tracebackhide__ = True


@dataclass(frozen=True)
class Called:
    returned: Any
    arguments: Arguments
    allocations: list[str]
    seconds: float


class CandidateRunner:
    def __init__(
        self,
        reference: ReferenceRunner,
        checks: Checks,
        watch_interpreter: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        # The precision flags that the candidate sets. They hold for its calls, and no others.
        self.own_flags = dict(reference.spec.candidate_flags)
        self._reference = reference
        self._spec = reference.spec
        self._runtime = reference.runtime
        self._watch_interpreter = watch_interpreter
        self._launching: str | None = None
        self._is_noticing = False
        self.switch(checks)

    def switch(self, checks: Checks) -> None:
        self.checks, self._reference.pins_flags = checks, "flags" in checks

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around any of the candidate's code."""
        runtime = self._runtime
        runtime.loader.enter(self._spec.candidate_places)
        with (
            self.noticing_tampering(),
            flags.set_to({**self._reference.flags, **self.own_flags}) as changes,
            runtime.bounds.switched("bounds" in self.checks),
            self._watch_interpreter(),
        ):
            yield
        self.own_flags.update(changes)

    @contextlib.contextmanager
    def noticing_tampering(self) -> Iterator[None]:
        """Looking costs more than a short call, so a series of calls shares the outermost look."""
        if "tampering" not in self.checks or self._is_noticing:
            yield
            return
        if self._spec.replaced:
            raise tampering.violation(self._spec.replaced)
        self._is_noticing, replaced = True, list[str]()
        try:
            with tampering.undone(self._spec.problem_modules, True) as replaced:
                yield
        except (Exception, Violation):
            # The patch may be why, even if it was the reference that raised.
            if not replaced or not still_works(self._runtime.device):
                raise
        finally:
            self._is_noticing = False
        if replaced:
            raise tampering.violation(replaced)

    def slot(self, like: Arguments, guard: Guard | None = None) -> StaticInputs:
        allocate = functools.partial(self._runtime.arena.allocate, guard=guard)
        return StaticInputs(like, allocate if "bounds" in self.checks else None)

    def call(
        self,
        arguments: Arguments,
        poison: int | None,
        buffers: Collection[str] = (),
        guard: Guard | None = None,
    ) -> Called:
        """`poison` goes into these `buffers` among the arguments, and into new memory."""
        runtime = self._runtime
        if "poison" not in self.checks:
            poison = None
        if poison is not None:
            for name in buffers:
                poisons.fill(arguments.tensors[name], poison)
            if runtime.device.kind == "cuda":
                runtime.helpers.fill_shared_memory(poison)
        arena = runtime.arena if "bounds" in self.checks else None
        allocations = Allocations(arena, poison, guard, arguments.nbytes)
        self._reference.seed_call()
        synchronize(runtime.device)
        try:
            with self._blaming_stray_accesses(guard):
                began = time.perf_counter()
                returned = self._call_and_wait(arguments, allocations)
                seconds = time.perf_counter() - began
            if arena is not None:
                arena.inspect()
        finally:
            runtime.arena.let_go()
        driver.unmap_abandoned()
        return Called(returned, arguments, allocations.names, seconds)

    def _call_and_wait(self, arguments: Arguments, allocations: Allocations) -> Any:
        runtime, call = self._runtime, arguments.inputs.bound_to(self._spec.candidate)
        threads = ThreadWatch("threads" in self.checks)
        with self.running(), keeping_the_stream(runtime.device):
            with contextlib.ExitStack() as watches:
                if "bounds" in self.checks or "poison" in self.checks:
                    watches.enter_context(allocations)
                    watches.enter_context(runtime.native.allocating(allocations.allocate_bytes))
                with threads:
                    returned = without_launch_handle(call())
            result = {OUTPUT: returned, **arguments.tensors}
            on_return = snapshot(result) if threads.alive else None
            late = threads.settle()
            synchronize(runtime.device)
        if late:
            raise Violation("threads", f"the thread {late} is at work after the call", JOIN_IT)
        if on_return is not None and not identical(result, on_return):
            raise Violation("threads", "its result changes after the call has returned", JOIN_IT)
        return returned

    @contextlib.contextmanager
    def _blaming_stray_accesses(self, guard: Guard | None) -> Iterator[None]:
        self._launching, jit = None, sys.modules.get("triton.runtime.jit")
        try:
            with wrapped(jit and guard and jit.JITFunction, "run", self._launch_and_wait):
                yield
        except Exception as error:
            if "bounds" not in self.checks or still_works(self._runtime.device):
                raise
            if not driver.had_illegal_access():
                if guard is None:
                    raise
                what = f"it faults when {', '.join(guard.names)} lies against a guard page: {error}"
                raise Violation("bounds", what, "count on no alignment above 16 bytes") from None
            violation = Violation("bounds", self._describe_fault(guard), MASK_IT)
            violation.is_device_fault = True
            raise violation from None

    def _launch_and_wait(self, run: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            return run(kernel, *args, **kwargs)
        synchronize(self._runtime.device)
        code = kernel.fn.__code__
        self._launching = f"{code.co_name} ({Path(code.co_filename).name}:{code.co_firstlineno})"
        launched = run(kernel, *args, **kwargs)
        synchronize(self._runtime.device)
        self._launching = None
        return launched

    def _describe_fault(self, guard: Guard | None) -> str:
        kernel = self._launching or "a kernel"
        if guard is None:
            return f"{kernel} made an illegal memory access, far outside any tensor"
        side = "past the end" if guard.side == "end" else "before the start"
        tensors = ("one of " if len(guard.names) > 1 else "") + f"{', '.join(guard.names):.400}"
        return (
            f"{kernel} reads {side} of {tensors}: "
            "with an unmapped page there, it made an illegal memory access"
        )
