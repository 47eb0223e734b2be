"""Cases that have already run, and now run again for paired timing or under a tool."""

from __future__ import annotations

import abc
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_kernopt.backends.device import synchronize
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.core.errors import NeedsGpu, SetupError
from pytest_kernopt.core.records import BackwardPlan, CaseRecord, Mode, PairedTiming
from pytest_kernopt.core.settings import OtherVersion
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.backward import in_mode, unchecked_backward_of
from pytest_kernopt.harness.benchmark import peak_bytes
from pytest_kernopt.harness.candidate import CandidateRunner
from pytest_kernopt.harness.case import Case, Conditions
from pytest_kernopt.harness.check import Check
from pytest_kernopt.harness.reference import ReferenceRunner
from pytest_kernopt.harness.result import Result
from pytest_kernopt.harness.spec import CaseSpec, Inputs
from pytest_kernopt.harness.tensors.cloning import clone, modules_behind
from pytest_kernopt.harness.timing.measure import Action, Plan
from pytest_kernopt.harness.timing.placements import Placements
from pytest_kernopt.harness.timing.turns import interleave


class RepeatedCase(Case):
    """A case that has already run. Its checks are not repeated.

    `earlier` has the records of that run, the forward mode's first.
    """

    def __init__(
        self,
        title: str,
        earlier: Sequence[CaseRecord],
        load: Callable[[], CaseSpec],
        conditions: Conditions,
    ) -> None:
        super().__init__(title, earlier[0], load, conditions)
        self._earlier = earlier[0]
        self._other_modes = {record.mode: record for record in earlier[1:]}

    def check(self, **options: Any) -> None:
        """Do nothing, since the case has been checked."""

    def _result_in(self, mode: Mode) -> Result:
        self._note_in(mode, why_not_timed=self._earlier.why_not_timed)
        return Result(self._record_in(mode), self._conditions.skip)

    def _version(
        self, problem: ReferenceRunner, mode: Mode, other: PairedVersion | None = None
    ) -> PairedVersion:
        return PairedVersion(problem, self._earlier_checks(), mode, self._earlier.backward, other)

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
        earlier: Sequence[CaseRecord],
        load: Callable[[], CaseSpec],
        conditions: Conditions,
        other_versions: Mapping[OtherVersion, Callable[[], CaseSpec]],
    ) -> None:
        super().__init__(title, earlier, load, conditions)
        self._other_versions = {one.mode: dict(other_versions) for one in earlier if one.timing}

    def benchmark(self, mode: Mode | None = None) -> Result:
        mode = self._mode(mode)
        while versions := self._other_versions.get(mode):
            with self._reporting():
                timing = self._time_against(mode, *versions.popitem())
            self._note_in(mode, paired_timings=(*self._record_in(mode).paired_timings, timing))
        return self._result_in(mode)

    def _time_against(
        self, mode: Mode, version: OtherVersion, load: Callable[[], CaseSpec]
    ) -> PairedTiming:
        runtime, conditions = self._runtime, self._conditions
        with memory.shortage_as_too_large("timing two versions in turns"):
            mine = self._version(self._reference, mode)
            mine.warm_up(self._earlier.autotune_choices)
            with self._blaming(version):
                spec = load()
                if spec.source_hash != version.source_hash:
                    raise SetupError("its snapshot has changed")
                reference = ReferenceRunner(spec, runtime, conditions.on_benchmark_shape)
                reference.share_inputs_of(self._reference)
                _refuse_copied_classes(reference)
                theirs = self._version(reference, mode, mine)
                theirs.warm_up(dict(version.autotune_choices))
            plan = theirs.planned(mine.planned())
            with runtime.access.timing(), contextlib.ExitStack() as turn:

                def prepare(side: int) -> Action:
                    turn.close()
                    return turn.enter_context((mine, theirs)[side].ready())

                host_us = max(mine.host_us, theirs.host_us)
                max_time_s = 2 * conditions.sampling.max_time_s
                times = interleave(runtime.timer, prepare, host_us, max_time_s, plan=plan)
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


def _refuse_copied_classes(problem: ReferenceRunner) -> None:
    """Raise if a version could fail to know the inputs' classes, and so take another path."""
    spec, arguments = problem.spec, problem.first.arguments
    own = {one.__name__ for one in spec.candidate_modules if one not in spec.problem_modules}
    problems = {one.__name__ for one in spec.problem_modules}
    if copied := own & problems & modules_behind(arguments.by_name):
        raise SetupError(f"the inputs hold objects of {min(copied)}, of which it has its own copy")


@dataclass(eq=False)
class PairedVersion:
    """One side of a paired timing. It shares the memory of `other`'s inputs where they fit."""

    problem: ReferenceRunner
    checks: list[Check]
    mode: Mode
    plan: BackwardPlan | None
    other: PairedVersion | None

    def __post_init__(self) -> None:
        self.host_us = 0.0
        self._runner = CandidateRunner(self.problem, self.checks, contextlib.nullcontext)
        self._running = functools.partial(self._runner.running, is_watched=False)

    def warm_up(self, autotune_choices: dict[str, str]) -> None:
        """Call the candidate twice with these autotuning choices, and note its host time."""
        runtime = self.problem.runtime
        choosing = functools.partial(runtime.autotuners.choosing, autotune_choices)
        if self.mode != "forward":
            with choosing():
                self.problem = unchecked_backward_of(self.problem, self.plan, self._running)
        self._place_inputs()
        for _ in range(2):
            with choosing(), self.ready() as call:
                began = time.perf_counter()
                call()
                self.host_us = 1e6 * (time.perf_counter() - began)
            synchronize(runtime.device)
            self._placements.review(self._arguments)

    def planned(self, plan: Plan | None = None) -> Plan:
        """Follow this plan from now on, or else the timer's, and return it. It must be warmed up.

        One placement is enough, as only the ratio to the other version counts.
        """
        plan = plan or self._placements.plan_of(self.problem.runtime.timer)._replace(placements=1)
        self._placements.use(plan)
        return plan

    @contextlib.contextmanager
    def ready(self) -> Iterator[Action]:
        """Load the inputs, and yield a function that makes a sample's next call."""
        with self._running():
            self._placements.load(self._arguments)
            candidate = in_mode(self.problem.spec.candidate, self.mode)
            yield self._placements.bind(candidate, self.problem.seed_call)

    def peak_bytes(self) -> int | None:
        with self._running():
            return peak_bytes(self.problem, self.problem.spec.candidate, self.mode)

    def _place_inputs(self) -> None:
        self._arguments: Arguments = self.problem.first.arguments
        if (other := self.other) is not None:
            self._arguments = Arguments(self._arguments.inputs, other._arguments.parameters)
        # Where a tensor lies can move a time by more than the margin.
        if other is not None and other._placements.fits(self._arguments):
            self._placements: Placements = other._placements
        else:
            self._placements = Placements(self._arguments)


class ToolCase(RepeatedCase, abc.ABC):
    """A case whose candidate a tool sees once in each mode that `labels` has."""

    def __init__(
        self,
        title: str,
        earlier: Sequence[CaseRecord],
        load: Callable[[], CaseSpec],
        conditions: Conditions,
        labels: Mapping[Mode, str],
    ) -> None:
        super().__init__(title, earlier, load, conditions)
        self._labels = dict(labels)
        self._was_timed = earlier[0].timing is not None or len(earlier) > 1

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._prepare()
        if not self._earlier.checked and not self._was_timed:
            self._show("forward", lambda: clone(Inputs(args, kwargs)))
        return super().__call__(*args, **kwargs)

    def check(self, **options: Any) -> None:
        if not self._was_timed:
            self._show(
                self._conditions.mode if self._conditions.mode in self._labels else "forward"
            )

    def benchmark(self, mode: Mode | None = None) -> Result:
        """Return the earlier result. The tool owns CUPTI now, and would distort a time."""
        self._show(mode := self._mode(mode))
        return self._result_in(mode)

    @abc.abstractmethod
    def _run(
        self, candidate: Callable[..., Any], fresh_inputs: Callable[[], Inputs], label: str
    ) -> None:
        """Call the candidate for the tool, on inputs from `fresh_inputs`."""

    def _prepare(self) -> None:
        if self._earlier.source_hash not in (None, self._spec.source_hash):
            raise SetupError(f"{self._title} was edited after it was checked. Run again.")
        self._runtime.autotuners.pin(self._earlier.autotune_choices)
        self._runner.use(self._earlier_checks())

    def _show(self, mode: Mode, fresh_inputs: Callable[[], Inputs] | None = None) -> None:
        if (label := self._labels.pop(mode, None)) is None:
            return
        self._runtime.access.keep_alone()
        self._prepare()
        problem = self._reference

        def first_inputs() -> Inputs:
            with problem.running("making the inputs"):
                return problem.first.arguments.copy().inputs

        with self._reporting(), self._runner.running():
            if mode != "forward":
                problem = unchecked_backward_of(
                    problem, self._earlier.backward, contextlib.nullcontext
                )
            self._run(in_mode(problem.spec.candidate, mode), fresh_inputs or first_inputs, label)
