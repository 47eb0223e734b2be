"""Other implementations of a case, which are checked and then timed in turns with the candidate.

A baseline is the problem's code. Whatever is wrong with it is marked, and fails no test.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pytest_kernopt.backends.device import still_works, synchronize
from pytest_kernopt.backends.torch import hooks, memory
from pytest_kernopt.backends.torch.modules import modules_of
from pytest_kernopt.core import errors
from pytest_kernopt.core.figures import CANDIDATE
from pytest_kernopt.core.records import COMPILED, REFERENCE, Baseline, Mode
from pytest_kernopt.core.settings import Sampling
from pytest_kernopt.core.text import one_line
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.backward import Step, in_mode, parameters_of
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.spec import CaseSpec, Inputs, as_result
from pytest_kernopt.harness.timing.measure import Action
from pytest_kernopt.harness.timing.placements import Placements
from pytest_kernopt.harness.timing.turns import Times, interleave

Function = Callable[..., Any]
# A baseline is made only when it is timed, since a model may be large, or may fail to build.
Maker = Callable[[], Function]

_MOST, _MAX_NAME, _MAX_REASON = 16, 60, 300
_NAMING = f"one line of up to {_MAX_NAME} characters, other than {CANDIDATE} and {REFERENCE}"
# A noisy pair of calls gets this many times the usual limit, and at least this long.
_PATIENCE, _LEAST_PATIENCE_S = 4, 1.0
# No verdict rests on these speedups, and they are shown to two decimals.
_TARGET_ERROR = 0.015
# A slower reference is not called again only to be timed in turns.
_QUICK_S = 0.1


def checked_baselines(baselines: Any) -> dict[str, Maker]:
    """Return the baselines that a test gave, or raise SetupError."""
    if not isinstance(baselines, Mapping) or not all(map(callable, baselines.values())):
        raise errors.SetupError(
            'baselines must be a dict of functions, as in {"torch": torch.sum}.'
        )
    if len(baselines) > _MOST:
        raise errors.SetupError(f"there are {len(baselines)} baselines; the limit is {_MOST}.")
    for name in baselines:
        if not _is_a_name(name):
            raise errors.SetupError(f"a baseline is named {name!r:.80}. Give {_NAMING}.")
    return {name: functools.partial(baselines.__getitem__, name) for name in baselines}


def compare_with_baselines(
    checker: Checker, mode: Mode, sampling: Sampling, compiles: bool
) -> tuple[Baseline, ...]:
    """Check and time each baseline, and then the reference. `compiles` adds torch.compile of it."""
    spec, makers = checker.reference.spec, dict[str, Maker]()
    for name, make in spec.baselines.items():
        if _is_a_name(name) and len(makers) < _MOST:
            makers[name] = functools.partial(_in_the_candidates_place, spec, make)
        else:
            limits = f"there are at most {_MOST}, each named by {_NAMING}"
            checker.remarks.note(f"the baseline {name!r:.80} is left out: {limits}")
    if (reference := spec.reference) is not None:
        if compiles:
            makers.setdefault(COMPILED, functools.partial(_compiled, reference))
        if makers and checker.reference.quickest_s < _QUICK_S:
            makers[REFERENCE] = lambda: reference
    return tuple(
        _Pairing(checker, mode, name).measure(make, sampling) for name, make in makers.items()
    )


def _is_a_name(name: object) -> bool:
    is_a_line = isinstance(name, str) and name == one_line(name, _MAX_NAME)
    return is_a_line and name not in ("", CANDIDATE, REFERENCE)


def _in_the_candidates_place(spec: CaseSpec, make: Maker) -> Function:
    """Return a baseline as it is called. For a backward pass, that takes the candidate's plan."""
    baseline = make()
    if not isinstance(step := spec.candidate, Step):
        return torch.no_grad()(functools.partial(baseline)) if spec.runs_without_grad else baseline
    module = next((one for one in modules_of(baseline) if list(one.parameters())), step.module)
    names = parameters_of(module, Arguments(Inputs(), ()))
    if lacking := [
        name for name in step.plan.parameters if name.removeprefix("self.") not in names
    ]:
        raise errors.SetupError(f"it has no parameter named {lacking[0]}, as the candidate has")
    return dataclasses.replace(step, function=baseline, module=module)


def _compiled(reference: Function) -> Function:
    if isinstance(reference, Step):
        return dataclasses.replace(reference, function=_compiled(reference.function))

    def call(*args: Any, **kwargs: Any) -> Any:
        return reference(*args, **kwargs)

    # torch keeps compiled versions on a code object, and allows few. So each case gets its own.
    call.__code__ = call.__code__.replace()
    return torch.compile(call, dynamic=False)


@dataclasses.dataclass
class _Pairing:
    """The candidate and one baseline, which take their inputs from the same memory."""

    checker: Checker
    mode: Mode
    name: str

    def measure(self, make: Maker, sampling: Sampling) -> Baseline:
        problem, why_wrong = self.checker.reference, None
        try:
            with memory.shortage_as_too_large("timing a baseline"):
                with problem.running("making it"):
                    baseline = make()
                self._placements = Placements(self.checker.first.arguments)
                with hooks.with_room_to_recompile():
                    why_wrong = None if self.name == REFERENCE else self._why_wrong(baseline)
                    candidate_us, own_us = self._time(baseline, sampling)
        except (errors.SetupError, errors.NoLaunch, errors.NeedsGpu) as error:
            if not still_works(problem.runtime.device):
                raise errors.SetupError(
                    f"the baseline {self.name} ruined the GPU: {error}"
                ) from None
            said = str(error).replace(errors.NOT_JUDGED, "").strip().partition("\n")[0]
            return Baseline(self.name, why_wrong, one_line(said, _MAX_REASON))
        times = tuple(candidate_us), tuple(own_us)
        return Baseline(self.name, why_wrong, None, *times, self._placements.plan.placements)

    def _why_wrong(self, baseline: Function) -> str | None:
        """Call the baseline, and hold its result to the tolerance that the candidate has met."""
        checker, runtime = self.checker, self.checker.runtime
        self._placements.load(checker.first.arguments)
        (arguments,) = self._placements.arguments
        launches = runtime.interpreter.launches
        # A first call may compile for minutes.
        with checker.reference.running("it"), runtime.stage("build"):
            checker.reference.seed_call()
            returned = as_result(arguments.inputs.bound_to(baseline)())
        if runtime.interpreter.launches > launches:
            raise errors.NeedsGpu("it runs in Triton's interpreter")
        if not checker.compares_values:
            return None
        try:
            checker.verify(checker.first, returned, arguments, is_extra=True)
        except Violation as violation:
            return one_line(violation.what.replace("the candidate", "it"), _MAX_REASON)
        allowed = {*checker.changed, *checker.reference_results.of(checker.first).written}
        changed = (
            name for name in arguments.changed_from(checker.first.arguments) if name not in allowed
        )
        return (
            None if checker.is_backward else next((f"it changes {name}" for name in changed), None)
        )

    def _time(self, baseline: Function, sampling: Sampling) -> Times:
        checker, runtime = self.checker, self.checker.runtime
        functions = [in_mode(one, self.mode) for one in (checker.runner.spec.candidate, baseline)]
        running = (
            functools.partial(checker.runner.running, is_watched=False),
            functools.partial(checker.reference.running, "it"),
        )
        placements = self._placements
        with contextlib.ExitStack() as held, contextlib.ExitStack() as turn:

            def prepare(side: int) -> Action:
                turn.close()
                turn.enter_context(running[side]())
                placements.load(checker.first.arguments)
                return placements.bind(functions[side], checker.reference.seed_call)

            host_us = 0.0
            for side in (0, 1):
                call, began = prepare(side), time.perf_counter()
                call()
                host_us = max(host_us, 1e6 * (time.perf_counter() - began))
                synchronize(runtime.device)
                placements.review(checker.first.arguments)
            turn.close()
            placements.use(placements.plan_of(runtime.timer))
            held.enter_context(runtime.access.timing())
            most_s = max(_LEAST_PATIENCE_S, _PATIENCE * sampling.max_time_s)
            return interleave(
                runtime.timer,
                prepare,
                host_us,
                sampling.max_time_s,
                most_s=most_s,
                plan=placements.plan,
                move_to=placements.move_to,
                target_error=_TARGET_ERROR,
            )
