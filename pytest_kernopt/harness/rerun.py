"""Cases that have already run, and now run again for paired timing or under a tool."""

from __future__ import annotations

import abc
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pytest_kernopt.backends.device import synchronize
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.core.errors import NeedsGpu, SetupError
from pytest_kernopt.core.records import CaseRecord, PairedTiming
from pytest_kernopt.core.settings import OtherVersion
from pytest_kernopt.harness.arguments import Arguments, StaticInputs
from pytest_kernopt.harness.candidate import CandidateRunner
from pytest_kernopt.harness.case import Case, Conditions
from pytest_kernopt.harness.check import Check
from pytest_kernopt.harness.reference import ReferenceRunner
from pytest_kernopt.harness.result import Result
from pytest_kernopt.harness.spec import CaseSpec, Inputs
from pytest_kernopt.harness.tensors.cloning import clone
from pytest_kernopt.harness.timing.measure import Action, interleave


class RepeatedCase(Case):
    """A case that has already run, as `earlier` records. Its checks are not repeated."""

    def __init__(
        self, title: str, earlier: CaseRecord, load: Callable[[], CaseSpec], conditions: Conditions
    ) -> None:
        super().__init__(title, earlier, load, conditions)
        self._earlier = earlier

    def check(self, **options: Any) -> None:
        """Do nothing, since the case has been checked."""

    def _earlier_checks(self) -> list[Check]:
        switches = self._conditions.switches.switched(off=self._earlier.checks_off)
        return self._conditions.checks_on(switches)[0]


class PairedCase(RepeatedCase):
    """A case that has passed, and is now timed in turns with other versions of its candidate.

    `other_versions` has a function for each that loads it on this case's shape.
    """

    def __init__(
        self,
        title: str,
        earlier: CaseRecord,
        load: Callable[[], CaseSpec],
        conditions: Conditions,
        other_versions: Mapping[OtherVersion, Callable[[], CaseSpec]],
    ) -> None:
        super().__init__(title, earlier, load, conditions)
        self._other_versions = dict(other_versions) if earlier.timing else {}

    def benchmark(self) -> Result:
        while self._other_versions:
            with self._reporting():
                timing = self._time_against(*self._other_versions.popitem())
            self._note(paired_timings=(*self._record.paired_timings, timing))
        return Result(self._earlier, self._conditions.skip)

    def _time_against(self, version: OtherVersion, load: Callable[[], CaseSpec]) -> PairedTiming:
        runtime, conditions = self._runtime, self._conditions
        with memory.shortage_as_too_large("timing two versions in turns"):
            mine = PairedVersion(self._reference, self._earlier_checks(), None)
            mine.warm_up(self._earlier.autotune_choices)
            with self._blaming(version):
                spec = load()
                if spec.source_hash != version.source_hash:
                    raise SetupError("its snapshot has changed")
                reference = ReferenceRunner(spec, runtime, conditions.on_benchmark_shape)
                theirs = PairedVersion(reference, self._earlier_checks(), mine)
                theirs.warm_up(dict(version.autotune_choices))
            with runtime.access.timing(), contextlib.ExitStack() as turn:

                def prepare(side: int) -> Action:
                    turn.close()
                    return turn.enter_context((mine, theirs)[side].ready())

                host_us = max(mine.host_us, theirs.host_us)
                max_time_s = 2 * conditions.sampling.max_time_s
                times = interleave(runtime.timer, prepare, host_us, max_time_s)
        return PairedTiming(version.iteration, *map(tuple, times))

    @contextlib.contextmanager
    def _blaming(self, version: OtherVersion) -> Iterator[None]:
        """Enter this around the other version, whose errors and hangs are not the candidate's.

        The same holds for its crashes.
        """
        try:
            with self._runtime.stage("problem"):
                yield
        except (Exception, NeedsGpu) as error:
            raise SetupError(f"{version.title} does not run again: {error}") from None


class PairedVersion:
    """One side of a paired timing. It shares the memory of `other`'s inputs where they fit."""

    def __init__(
        self, reference: ReferenceRunner, checks: list[Check], other: PairedVersion | None
    ) -> None:
        self.host_us = 0.0
        self._reference = reference
        self._runner = CandidateRunner(reference, checks, contextlib.nullcontext)
        self._arguments = reference.first.arguments
        self._returned: list[object] = []
        if other is not None:
            self._arguments = Arguments(self._arguments.inputs, other._arguments.parameters)
            self._returned = other._returned
            # Where a tensor lies can move a time by more than the margin.
            if other._static.fits(self._arguments):
                self._static = other._static

    def warm_up(self, autotune_choices: dict[str, str]) -> None:
        """Call the candidate twice with these autotuning choices, and note its host time."""
        runtime = self._reference.runtime
        for _ in range(2):
            with self.ready() as call, runtime.autotuners.choosing(autotune_choices):
                began = time.perf_counter()
                call()
                self.host_us = 1e6 * (time.perf_counter() - began)
            synchronize(runtime.device)

    @contextlib.contextmanager
    def ready(self) -> Iterator[Action]:
        """Load the inputs, and yield a function that makes one call."""
        self._returned.clear()  # It is freed only now, so that this is not timed.
        with self._runner.running(is_watched=False):
            arguments = self._static.load(self._arguments)
            call = arguments.inputs.bound_to(self._reference.spec.candidate)
            self._reference.seed_call()
            yield lambda: self._returned.append(call())

    @functools.cached_property
    def _static(self) -> StaticInputs:
        return StaticInputs(self._arguments)


class ToolCase(RepeatedCase, abc.ABC):
    """A case whose candidate a tool sees once, at the step that `earlier` says it got to."""

    def __init__(
        self,
        title: str,
        earlier: CaseRecord,
        load: Callable[[], CaseSpec],
        conditions: Conditions,
        label: str,
    ) -> None:
        super().__init__(title, earlier, load, conditions)
        self._label: str | None = label

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._prepare()
        if not self._earlier.checked and self._earlier.timing is None:
            self._show(lambda: clone(Inputs(args, kwargs)))
        return super().__call__(*args, **kwargs)

    def check(self, **options: Any) -> None:
        if self._earlier.timing is None:
            self._show(self._fresh_inputs)

    def benchmark(self) -> Result:
        """Return the earlier result. The tool owns CUPTI now, and would distort a time."""
        self._show(self._fresh_inputs)
        return Result(self._earlier, self._conditions.skip)

    @abc.abstractmethod
    def _run(self, fresh_inputs: Callable[[], Inputs], label: str) -> None:
        """Call the candidate for the tool, on inputs from `fresh_inputs`."""

    def _fresh_inputs(self) -> Inputs:
        with self._reference.running("making the inputs"):
            return self._reference.first.arguments.copy().inputs

    def _prepare(self) -> None:
        if self._earlier.source_hash not in (None, self._spec.source_hash):
            raise SetupError(f"{self._title} was edited after it was checked. Run again.")
        self._runtime.autotuners.pin(self._earlier.autotune_choices)
        self._runner.use(self._earlier_checks())

    def _show(self, fresh_inputs: Callable[[], Inputs]) -> None:
        if self._label is not None:
            label, self._label = self._label, None
            self._prepare()
            with self._reporting(), self._runner.running():
                self._run(fresh_inputs, label)
