"""The `gradients` check: the backward pass, under all the checks that the forward call had."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Iterator

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.backends.torch import autograd
from pytest_kernopt.backends.torch.cuda_on_cpu import why_it_needs_a_gpu
from pytest_kernopt.core.errors import KernoptError, NeedsGpu, describe_error
from pytest_kernopt.core.records import BackwardPlan
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness import backward
from pytest_kernopt.harness.check import Check, Remarks, Violation
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.checks.gradients import declarations, uses
from pytest_kernopt.harness.checks.gradients.planning import NoBackward, NotComparable, Planner
from pytest_kernopt.harness.checks.tolerance import DerivedTolerance

_IF_FORWARD_ONLY = "correct it, or if it is only for inference, give it inputs that require no grad"


class Gradients(Check):
    name = "gradients"
    order = 195
    remedy = "look in the backward pass for a missing term, or a gradient in another's place"
    runs_backward = False

    def make_calls(self, checker: Checker) -> None:
        checker.last = None
        with checker.optional(self, "its backward pass"):
            planner = Planner(self, checker)
            try:
                if plan := planner.plan():
                    checker.remarks.facts["backward"] = plan
                    checker.backward = self._checked(checker, planner, plan)
            except NotComparable as why:
                checker.remarks.facts["backward"] = None
                checker.remarks.not_checked(self.name, str(why))
            except NoBackward as lack:
                checker.remarks.facts["backward"] = None
                planner.report(str(lack), backward.HOW_TO_DIFFERENTIATE)

    def _checked(self, forward: Checker, planner: Planner, plan: BackwardPlan) -> Checker:
        reference = backward.backward_of(forward.reference, plan, planner.incoming_for)
        checks = [copy.copy(check) for check in forward.checks if check.runs_backward]
        options = dataclasses.replace(
            forward.options,
            tolerance=Tolerance(),
            gradient_compares={
                name: compare
                for name, compare in forward.options.gradient_compares.items()
                if name in plan.gradients
            },
            in_place=(),
            compare=None,
        )
        runner = forward.runner.for_reference(reference, checks)
        checker = Checker(runner, options, Remarks())
        checker.buffers.update(forward.buffers)
        if checker.compares_values:
            planner.require_references_backward(checker)
            checker.comparer.tolerances.declared = declarations.tolerance_of(forward, checker)
        with self._speaking_of_the_backward_pass(forward, checker):
            self._run(checker)
            uses.try_all(self, forward, checker, functools.partial(planner.report, remedy=None))
        return checker

    def _run(self, checker: Checker) -> None:
        """Make the usual calls. An error from the first may show that there is no backward here."""
        try:
            checker.run()
        except KernoptError:
            raise
        except Exception as error:
            device = checker.runtime.device
            if checker.quickest_s < math.inf or not still_works(device):
                raise
            if autograd.lacks_formula(error):
                said = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
                raise NoBackward(f"the candidate has no backward ({said:.150})") from None
            if device.kind == "cpu" and (why := why_it_needs_a_gpu(error, None, False)):
                raise NeedsGpu(why) from None
            if isinstance(error, torch.OutOfMemoryError):
                raise
            self.fail(f"its backward pass raises {describe_error(error)}", _IF_FORWARD_ONLY)

    @contextlib.contextmanager
    def _speaking_of_the_backward_pass(self, forward: Checker, checker: Checker) -> Iterator[None]:
        try:
            yield
        except Violation as violation:
            if violation.is_mismatch and violation.check in (None, DerivedTolerance.name):
                self.fail(violation.what, violation.remedy)
            raise violation.in_backward_pass() from None
        finally:
            forward.remarks.take_from_backward_pass(checker.remarks)
