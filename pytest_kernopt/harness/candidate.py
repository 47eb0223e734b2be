"""The calls of the candidate, with each check watching."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_kernopt.backends import arrays
from pytest_kernopt.backends.device import keeping_the_stream, synchronize
from pytest_kernopt.backends.torch import flags
from pytest_kernopt.core.records import Device
from pytest_kernopt.harness.arguments import Arguments, StaticInputs
from pytest_kernopt.harness.check import Check, Violation
from pytest_kernopt.harness.reference import ReferenceRunner
from pytest_kernopt.harness.spec import as_result
from pytest_kernopt.harness.tensors.arena import Allocations, Arena, Guard


@dataclass
class CheckedCall:
    """One call of the candidate: what was asked for, what the checks add, and what came of it."""

    arguments: Arguments
    device: Device
    # If set, this byte is to fill the memory that the candidate must write before it reads.
    fill: int | None
    # These arguments are such memory.
    buffers: Collection[str]
    guard: Guard | None
    # A check sets this to have all that the call allocates filled.
    new_memory_fill: int | None = None
    returned: Any = None
    # What was returned came as arrays of these libraries.
    libraries: Collection[str] = ()
    # These allocations were given margins.
    allocations: list[str] = field(default_factory=list)
    # The call changed these arguments, and the reference did not.
    changed_inputs: list[str] = field(default_factory=list)
    began: float = 0.0
    seconds: float = 0.0

    def wait(self) -> None:
        """Wait for the device. The first wait ends the call's time."""
        synchronize(self.device)
        self.seconds = self.seconds or time.perf_counter() - self.began


@dataclass(eq=False)
class CandidateRunner:
    """The runner of the candidate's code, with its own imports and precision flags."""

    reference: ReferenceRunner
    checks: Sequence[Check]
    watch_interpreter: Callable[[], contextlib.AbstractContextManager[object]]

    def __post_init__(self) -> None:
        self.spec = self.reference.spec
        self.runtime = self.reference.runtime
        # The candidate set these precision flags. They hold for its calls, and no others.
        self.own_flags = dict(self.spec.candidate_flags)
        self._is_watched = False
        self.use(self.checks)

    def use(self, checks: Sequence[Check]) -> None:
        """Have these checks watch all later calls, in place of any earlier ones."""
        self.checks = checks
        # A check sets this to have margins around the candidate's tensors.
        self.arena: Arena | None = None
        self.reference.base_flags = self.reference.flags_as_found
        for check in checks:
            check.prepare_runner(self)

    def for_reference(self, reference: ReferenceRunner, checks: Sequence[Check]) -> CandidateRunner:
        """Return a runner for other calls of the same case, with the flags that were set so far."""
        other = CandidateRunner(reference, checks, self.watch_interpreter)
        other.own_flags = self.own_flags
        return other

    @contextlib.contextmanager
    def running(self, is_watched: bool = True) -> Iterator[None]:
        """Enter this around any of the candidate's code."""
        self.runtime.loader.enter(self.spec.candidate_places)
        with (
            self.series() if is_watched else contextlib.nullcontext(),
            flags.set_to({**self.reference.flags, **self.own_flags}) as changes,
            self.watch_interpreter(),
        ):
            self.runtime.access.before_call()
            yield
        self.own_flags.update(changes)

    @contextlib.contextmanager
    def series(self) -> Iterator[None]:
        """Have the checks watch several calls as one, as watching costs more than a short call."""
        with contextlib.ExitStack() as watches:
            if not self._is_watched:
                for violation in self.spec.load_violations:
                    if any(check.name == violation.check for check in self.checks):
                        raise Violation(violation.check, violation.what, violation.remedy)
                self._is_watched = True
                watches.callback(setattr, self, "_is_watched", False)
                for check in self.checks:
                    watches.enter_context(check.around_calls(self))
            yield

    def static_inputs(self, like: Arguments, guard: Guard | None = None) -> StaticInputs:
        """Return new memory for arguments of this layout."""
        allocate = functools.partial(self.arena.allocate, guard=guard) if self.arena else None
        return StaticInputs(like, allocate)

    def call(
        self,
        arguments: Arguments,
        fill: int | None,
        buffers: Collection[str] = (),
        guard: Guard | None = None,
        function: Callable[..., Any] | None = None,
    ) -> CheckedCall:
        """Call the candidate once, and wait for the device. Raise the Violation of any check.

        `function` is another way of calling it.
        """
        call = CheckedCall(arguments, self.runtime.device, fill, buffers, guard)
        with self.running(), contextlib.ExitStack() as watches:
            for check in self.checks:
                watches.enter_context(check.around_call(self, call))
            bound = arguments.inputs.bound_to(self.spec.candidate if function is None else function)
            self.reference.seed_call()
            synchronize(call.device)
            with keeping_the_stream(call.device), self._watching_allocations(call):
                call.began = time.perf_counter()
                returned = bound()
            call.libraries = set(filter(None, arrays.libraries_in(returned)))
            call.returned = as_result(returned)
        call.wait()
        return call

    @contextlib.contextmanager
    def _watching_allocations(self, call: CheckedCall) -> Iterator[None]:
        if self.arena is None and call.new_memory_fill is None:
            yield
            return
        watcher = Allocations(self.arena, call.new_memory_fill, call.guard, call.arguments.nbytes)
        call.allocations = watcher.names
        with (
            watcher,
            self.runtime.native.allocating(watcher.allocate_bytes),
            arrays.allocating_for_cupy(functools.partial(watcher.allocate_bytes, how="CuPy")),
        ):
            yield
