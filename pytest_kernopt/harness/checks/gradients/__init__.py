"""The `gradients` check: the backward pass, under all the checks that the forward call had."""

import copy
import dataclasses
import functools
import math
from typing import Any

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.backends.torch import autograd
from pytest_kernopt.backends.torch.cuda_on_cpu import why_it_needs_a_gpu
from pytest_kernopt.core.errors import KernoptError, NeedsGpu, describe_error
from pytest_kernopt.core.records import BackwardPlan
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness import backward
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.check import Check, Remarks, Violation, is_refusal
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.checks.gradients import declarations
from pytest_kernopt.harness.checks.gradients.planning import NoBackward, NotComparable, Planner
from pytest_kernopt.harness.checks.gradients.uses import Uses
from pytest_kernopt.harness.checks.tolerance import DerivedTolerance
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.spec import as_result

_IF_FORWARD_ONLY = "correct it, or if it is only for inference, give it inputs that require no grad"


class Gradients(Check):
    name = "gradients"
    order = 145
    remedy = "look in the backward pass for a missing term, or a gradient in another's place"
    runs_backward = False

    def make_calls(self, checker: Checker) -> None:
        checker.last = None
        with checker.optional(self, "its backward pass"):
            planner = Planner(self, checker)
            try:
                if plan := planner.plan():
                    # It is on record from now, so that the sanitizer can locate a stray access.
                    checker.remarks.facts["backward"] = plan
                    checker.backward = self._checked(checker, planner, plan)
            except NotComparable as why:
                checker.remarks.facts["backward"] = None
                checker.remarks.not_checked(self.name, str(why))
            except NoBackward as lack:
                checker.remarks.facts["backward"] = None
                planner.report(str(lack), backward.HOW_TO_DIFFERENTIATE)
        if (parent := checker.parent) is not None and parent.backward is not None:
            for line in checker.remarks.warnings.keys() - parent.remarks.warnings.keys():
                if line.startswith(f"NOT CHECKED: {self.name}"):
                    parent.remarks.warn(f"{line}, on a shape that was derived from this one")

    def _checked(self, forward: Checker, planner: Planner, plan: BackwardPlan) -> Checker:
        reference = backward.backward_of(forward.reference, plan, planner.inputs_for)
        checks = [copy.copy(check) for check in forward.checks if check.runs_backward]
        compares = forward.options.gradient_compares
        options = dataclasses.replace(
            forward.options,
            tolerance=Tolerance(),
            in_place=(),
            compare=None,
            gradient_compares={name: compares[name] for name in plan.gradients if name in compares},
        )
        checker = Checker(forward.runner.for_reference(reference, checks), options, Remarks())
        checker.buffers.update(forward.buffers)
        if checker.compares_values:
            planner.inspect_references_gradients(checker)
            checker.comparer.tolerances.declared = declarations.tolerance_of(forward, checker)
        try:
            self._run(checker, is_derived=forward.parent is not None)
            uses = Uses(self, forward, checker)
            uses.try_all()
        except Violation as violation:
            if violation.is_mismatch and violation.check in (None, DerivedTolerance.name):
                self.fail(violation.what, violation.remedy)
            raise violation.in_backward_pass() from None
        finally:
            forward.remarks.take_from_backward_pass(checker.remarks)
        if not uses.overwrites_output:
            checker.verify_more = functools.partial(_verify_output, forward, planner.generated)
        return checker

    def _run(self, checker: Checker, is_derived: bool) -> None:
        """Make the usual calls. An error from the first may show that there is no backward here."""
        try:
            checker.run()
        except (KernoptError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            device = checker.runtime.device
            if checker.quickest_s < math.inf or not still_works(device):
                raise
            if device.kind == "cpu" and (why := why_it_needs_a_gpu(error, None, False)):
                raise NeedsGpu(why) from None
            if autograd.lacks_formula(error) or (is_derived and is_refusal(error)):
                said = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
                raise NoBackward(f"the candidate has no backward ({said:.150})") from None
            self.fail(f"it raises {describe_error(error)}", _IF_FORWARD_ONLY)


def _verify_output(
    forward: Checker,
    generated: dict[int, InputSet],
    inputs: InputSet,
    gradients: Any,
    arguments: Arguments,
) -> None:
    """Verify what the forward call before a timed backward pass returned."""
    own = generated.get(inputs.number)
    if own is not None and gradients.output is not None and forward.compares_values:
        forward.verify(own, as_result(gradients.output()), arguments, is_extra=True)
