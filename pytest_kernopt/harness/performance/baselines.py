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
from pytest_kernopt.core import errors
from pytest_kernopt.core.records import COMPILED, REFERENCE, Baseline, Mode
from pytest_kernopt.core.settings import Sampling
from pytest_kernopt.core.text import one_line
from pytest_kernopt.harness.arguments import StaticInputs
from pytest_kernopt.harness.backward import Step, in_mode
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.spec import CaseSpec, as_result
from pytest_kernopt.harness.timing.measure import Action, interleave

Function = Callable[..., Any]

_MOST, _MAX_NAME, _MAX_REASON = 16, 60, 300


def checked_baselines(baselines: Any) -> dict[str, Function]:
    """Return the baselines that a user gave, or raise SetupError."""
    if not isinstance(baselines, Mapping) or not all(map(callable, baselines.values())):
        raise errors.SetupError(
            'baselines must be a dict of functions, as in {"torch": torch.sum}.'
        )
    if len(baselines) > _MOST:
        raise errors.SetupError(f"there are {len(baselines)} baselines; the limit is {_MOST}.")
    for name in baselines:
        if (
            not isinstance(name, str)
            or name != one_line(name, _MAX_NAME)
            or name in ("", REFERENCE)
        ):
            raise errors.SetupError(
                f"a baseline is named {name!r:.80}. Give one line of up to {_MAX_NAME} characters, "
                f"other than {REFERENCE!r}."
            )
    return dict(baselines)


def compare_with_baselines(
    checker: Checker, mode: Mode, sampling: Sampling, compiles: bool
) -> tuple[Baseline, ...]:
    """Check and time each baseline. `compiles` adds torch.compile of the reference."""
    spec = checker.reference.spec
    functions = {name: _in_place_of(spec, one) for name, one in spec.baselines.items()}
    if compiles and spec.reference is not None:
        functions.setdefault(COMPILED, _compiled(spec.reference))
    if not functions:
        return ()
    with hooks.with_room_to_recompile():
        return tuple(
            _Pairing(checker, mode, function).measure(name, sampling)
            for name, function in functions.items()
        )


def _in_place_of(spec: CaseSpec, baseline: Function) -> Function:
    """Return a baseline as it is called. For a backward pass, that takes the candidate's plan."""
    if not isinstance(candidate := spec.candidate, Step):
        return torch.no_grad()(functools.partial(baseline)) if spec.runs_without_grad else baseline
    module = baseline if isinstance(baseline, torch.nn.Module) else candidate.module
    return dataclasses.replace(candidate, function=baseline, module=module)


def _compiled(reference: Function) -> Function:
    if isinstance(reference, Step):
        return dataclasses.replace(reference, function=_compiled(reference.function))
    return torch.compile(reference, dynamic=False)


class _Pairing:
    """The candidate and one baseline, which take their inputs from the same memory."""

    def __init__(self, checker: Checker, mode: Mode, baseline: Function) -> None:
        self._checker, self._problem, self._mode = checker, checker.reference, mode
        self._baseline = baseline

    def measure(self, name: str, sampling: Sampling) -> Baseline:
        why_wrong = None
        try:
            with memory.shortage_as_too_large("timing a baseline"):
                self._static = StaticInputs(self._checker.first.arguments)
                why_wrong = self._why_wrong()
                candidate_us, own_us = self._time(sampling)
        except (errors.SetupError, errors.NoLaunch, errors.NeedsGpu) as error:
            if not still_works(self._problem.runtime.device):
                raise errors.SetupError(f"the baseline {name} ruined the GPU: {error}") from None
            said = str(error).replace(errors.NOT_JUDGED, "").strip().splitlines()
            return Baseline(name, why_wrong, one_line(said[0], _MAX_REASON))
        return Baseline(name, why_wrong, None, tuple(candidate_us), tuple(own_us))

    def _why_wrong(self) -> str | None:
        """Call the baseline, and hold its result to the tolerance that the candidate has met."""
        checker, runtime = self._checker, self._problem.runtime
        arguments, launches = (
            self._static.load(checker.first.arguments),
            runtime.interpreter.launches,
        )
        # A first call may compile for minutes.
        with self._problem.running("it"), runtime.stage("build"):
            self._problem.seed_call()
            returned = as_result(arguments.inputs.bound_to(self._baseline)())
        if runtime.interpreter.launches > launches:
            raise errors.NeedsGpu("it runs in Triton's interpreter")
        try:
            if checker.compares_values:
                checker.verify(checker.first, returned, arguments, is_extra=True)
        except Violation as violation:
            return one_line(violation.what, _MAX_REASON)
        return None

    def _time(self, sampling: Sampling) -> tuple[list[float], list[float]]:
        checker, runtime = self._checker, self._problem.runtime
        functions = [
            in_mode(one, self._mode) for one in (checker.runner.spec.candidate, self._baseline)
        ]
        returned: list[Any] = []
        with contextlib.ExitStack() as held, contextlib.ExitStack() as turn:

            def prepare(side: int) -> Action:
                turn.close()
                returned.clear()  # It is freed only now, so that this is not timed.
                running = (
                    self._problem.running("it")
                    if side
                    else checker.runner.running(is_watched=False)
                )
                turn.enter_context(running)
                arguments = self._static.load(checker.first.arguments)
                self._problem.seed_call()
                call = arguments.inputs.bound_to(functions[side])
                return lambda: returned.append(call())

            host_s = []
            for side in (0, 1, 0, 1):
                call, began = prepare(side), time.perf_counter()
                call()
                host_s.append(time.perf_counter() - began)
                synchronize(runtime.device)
            turn.close()
            held.enter_context(runtime.access.timing())
            return interleave(runtime.timer, prepare, 1e6 * max(host_s[2:]), sampling.max_time_s)
