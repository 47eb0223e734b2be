"""The further ways in which training uses a backward pass, beyond one dense random gradient."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.backends.torch import autograd, memory
from pytest_kernopt.core import errors
from pytest_kernopt.core.records import BackwardPlan
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.backward import Step, Tensors, parameters_of, steps_of
from pytest_kernopt.harness.check import Check, Violation, is_refusal
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.checks.gradients import other_values
from pytest_kernopt.harness.checks.gradients.planning import mask_incoming
from pytest_kernopt.harness.checks.layouts import poisoned
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.spec import Inputs, Staged
from pytest_kernopt.harness.tensors import poison
from pytest_kernopt.harness.tensors.bits import same_bits
from pytest_kernopt.harness.tensors.pairing import OUTPUT, Gradients, leaves

_USE_STRIDES = "call .contiguous() on the incoming gradient, or pass its strides to the kernel"
_MISSING_TERM = "look for a missing term, such as one with the sum of the gradient times the output"
_MISSING_WEIGHT = "look for a term that leaves out a weight or a bias"
_MAY_BE_NONE = "take None for the gradient of an output that is not used"
_KEEP_ON_CTX = "keep what the backward needs on ctx, and not in a buffer that calls share"
_ASK_CTX = "ask ctx.needs_input_grad about each gradient's own input"
# These errors of torch's speak of strides or support too, but nobody meant them as a refusal.
_NOT_MEANT = re.compile("view size is not compatible|refers to a single memory location")
# Each may compile the candidate anew.
_MOST_ALONE = 4


@dataclass
class _Through(Staged):
    """A call that is put together from a step's parts."""

    function: Callable[[Inputs], Any]

    def bound_to(self, inputs: Inputs) -> Callable[[], Any]:
        return lambda: self.function(inputs)


class Uses:
    """The further calls of one case's backward pass, which run on autograd's own thread."""

    def __init__(self, check: Check, forward: Checker, checker: Checker) -> None:
        self.overwrites_output = False
        self._check, self._forward, self._checker = check, forward, checker
        step = checker.runner.spec.candidate
        assert isinstance(step, Step)
        self._step = dataclasses.replace(step, uses_autograds_thread=True)
        self._first = checker.first
        self._incoming: Tensors = checker.first.arguments.inputs.incoming

    def try_all(self) -> None:
        """Make each call, and raise a Violation for the first that is wrong."""
        with self._checker.runner.series():
            self._note_overwriting()
            self._try_layouts()
            self._try_sum()
            self._try_following_the_output()
            self._try_an_unused_output()
            self._try_trained_constants()
            self._try_two_forward_calls()
            self._try_some_inputs()

    def _note_overwriting(self) -> None:
        """Say what the backward pass writes to. That saves memory, and so is no fault."""
        checker = self._checker

        def watched(inputs: Inputs) -> Gradients:
            made = self._step.forward_on(inputs)()
            outputs = list(made.outputs.values())
            is_saved_unchanged = _watch(autograd.saved_by_functions(outputs))
            is_output_unchanged = _watch(outputs)
            gradients = made.backward()
            self.overwrites_output = not is_output_unchanged()
            if self.overwrites_output or not is_saved_unchanged():
                checker.remarks.note(
                    "its backward overwrites tensors that it saved, so nothing else may use them "
                    "later, and it cannot run twice on one graph"
                )
            return gradients

        with self._trying("autograd's own thread", "keep no state in a thread's own variables"):
            self._verify(self._call(self._first.arguments, _Through(watched)))
        if checker.changed.keys() & self._first.arguments.incoming:
            checker.remarks.note(
                "its backward overwrites the incoming gradient, which another op may share, "
                "as in a residual connection"
            )

    def _try_layouts(self) -> None:
        for words, lay_out in (("transposed", _transposed), ("sliced", _sliced)):
            with self._trying(f"a {words} incoming gradient", _USE_STRIDES):
                laid_out = {name: lay_out(one) for name, one in self._incoming.items()}
                if not all(tensor.is_contiguous() for tensor in laid_out.values()):
                    self._verify(self._call(self._with(laid_out)))

    def _try_sum(self) -> None:
        ones = {name: one.new_ones(()).expand_as(one) for name, one in self._incoming.items()}
        if all(tensor.numel() == 1 for tensor in ones.values()):
            with self._trying("an incoming gradient of 1", "look at its shortcut for that value"):
                inputs = InputSet(self._with(ones), 0)
                self._verify(self._call(inputs.arguments), inputs)
            return
        with self._trying("the expanded incoming gradient of .sum()", _USE_STRIDES):
            for name in ones.keys() & self._forward.options.dont_care_regions(
                self._first.arguments
            ):
                ones[name] = ones[name].clone(memory_format=torch.contiguous_format)
            self._try_incoming(ones)

    def _try_following_the_output(self) -> None:
        """Try what a squared loss gives. A random gradient makes a norm's terms nearly cancel."""
        outputs = leaves(self._forward.accepted(self._forward.first))
        if outputs and any(tensor.numel() > 1 for tensor in self._incoming.values()):
            with self._trying("an incoming gradient that follows the output", _MISSING_TERM):
                incoming = {name: random.clone() for name, random in self._incoming.items()}
                for name in incoming.keys() & outputs.keys():
                    incoming[name] = other_values.following(outputs[name].actual, incoming[name])
                self._try_incoming(incoming)

    def _try_an_unused_output(self) -> None:
        if len(self._incoming) > 1:
            name = next(iter(self._incoming))
            with self._trying(f"a gradient for {name} alone", _MAY_BE_NONE):
                self._try_incoming({name: self._incoming[name].clone()})

    def _try_trained_constants(self) -> None:
        """Give other values to the weights that begin as all ones or zeros, as a norm's do."""
        checker, plan, original = self._checker, self._step.plan, self._first.arguments
        if not checker.compares_values:
            return
        sides = filter(None, steps_of(self._forward.runner.spec, plan))
        weights = [parameters_of(step.module, original) for step in sides]
        trained = {name: original.tensors[name] for name in plan.inputs}
        new_inputs = other_values.for_constants(trained)
        new_weights = other_values.for_constants(
            {name: weights[0][name] for name in plan.parameters}
        )
        if new_inputs or new_weights:
            name = next(iter(new_inputs or new_weights))
            with (
                self._trying(f"unequal values in {name}", _MISSING_WEIGHT),
                other_values.assigned_to(weights, new_weights),
            ):
                arguments = original.copy(new_inputs)
                other_values.judge(checker, arguments, self._call(arguments))

    def _try_two_forward_calls(self) -> None:
        forward, step = self._forward, self._step
        forward.make_other_inputs(self._check, are_needed=False)

        def interleaved(
            is_first_forward: bool, is_first_backward: bool, inputs: Inputs
        ) -> Gradients:
            """Make a call beside another, whose results are not compared."""
            other = (forward.others or [forward.first])[0].arguments.copy().inputs
            other = dataclasses.replace(other, incoming={})
            passes = {}
            for is_own in (is_first_forward, not is_first_forward):
                forward.reference.seed_call(offset=0 if is_own else 1)
                passes[is_own] = step.forward_on(inputs if is_own else other)()
            for name in passes[False].outputs.keys() & self._incoming.keys():
                other.incoming[name] = torch.ones_like(passes[False].outputs[name])
            order = (is_first_backward, not is_first_backward)
            return {is_own: passes[is_own].backward() for is_own in order}[True]

        # The call that comes last in both is like any other.
        for places in ((True, False), (True, True), (False, False)):
            with self._trying("two forward calls before their backward calls", _KEEP_ON_CTX):
                call = _Through(functools.partial(interleaved, *places))
                self._verify(self._call(self._first.arguments, call))

    def _try_some_inputs(self) -> None:
        plan = self._step.plan
        if len(plan.inputs) + bool(plan.parameters) < 2:
            return
        # The last inputs are the weights and biases, whose gradients are the optional ones.
        alone = [*plan.inputs[:1], *plan.inputs[1:][1 - _MOST_ALONE :]]
        plans = {f"only {name}": plan.replace(inputs=(name,), parameters=()) for name in alone}
        if plan.parameters:
            plans["only the parameters"] = plan.replace(inputs=())
        for words, some in plans.items():
            with self._trying(f"{words} requiring grad", _ASK_CTX):
                try:
                    found = self._call(
                        self._first.arguments, dataclasses.replace(self._step, plan=some)
                    )
                except Exception:
                    if self._reference_can_run(some):
                        raise
                    continue
                gradients = Gradients(self._checker.accepted(self._first).get(OUTPUT, {}), **found)
                gradients.missing = found.missing
                self._verify(gradients)

    def _reference_can_run(self, plan: BackwardPlan) -> bool:
        reference = self._checker.reference
        _, step = steps_of(self._forward.runner.spec, plan)
        if step is not None and still_works(reference.runtime.device):
            try:
                with reference.running("the reference"):
                    step(self._first.arguments.copy().inputs)
            except errors.SetupError:
                return False
        return True

    @contextlib.contextmanager
    def _trying(self, words: str, remedy: str) -> Iterator[None]:
        checker, why = self._checker, f"it fails with {words}"
        try:
            with memory.shortage_as_too_large(words):
                yield
        except errors.TooLarge:
            checker.remarks.not_checked(self._check.name, f"there is no memory for {words}")
        except Violation as violation:
            raise self._check.explained(violation, why, remedy) from None
        except errors.KernoptError:
            raise
        except Exception as error:
            if not still_works(checker.runtime.device):
                raise
            if _NOT_MEANT.search(str(error)) or not is_refusal(error):
                self._check.fail(f"{why}: {errors.describe_error(error)}", remedy)
            checker.remarks.not_checked(self._check.name, f"the candidate refuses {words}")

    def _with(self, incoming: Tensors) -> Arguments:
        arguments = self._first.arguments
        inputs = dataclasses.replace(arguments.inputs, incoming=incoming)
        return Arguments(inputs, arguments.parameters)

    def _call(self, arguments: Arguments, function: Staged | None = None) -> Gradients:
        runner, buffers = self._checker.runner, self._checker.buffers
        loaded = runner.static_inputs(arguments).load(arguments)
        call = runner.call(loaded, poison.NAN, buffers, function=function or self._step)
        gradients: Gradients = call.returned
        return gradients

    def _verify(self, gradients: Gradients, inputs: InputSet | None = None) -> None:
        checker, inputs = self._checker, inputs or self._first
        if checker.compares_values and (
            violation := checker.verify_extra(self._check, inputs, gradients, inputs.arguments)
        ):
            raise violation

    def _try_incoming(self, incoming: Tensors) -> None:
        mask_incoming(self._forward, self._first.arguments, incoming)
        gradients = self._call(self._with(incoming))
        if self._checker.compares_values:
            # The reference may be a fused kernel, which is not to be tried on odd strides.
            dense = {name: one.contiguous() for name, one in incoming.items()}
            other_values.judge(self._checker, self._with(dense), gradients)


def _watch(tensors: list[torch.Tensor]) -> Callable[[], bool]:
    """Return a function that tells whether these tensors are still as they are now."""
    plain = list(filter(memory.is_plain, tensors))
    copies = [tensor.detach().clone() for tensor in plain]
    return lambda: all(map(same_bits, plain, copies))


def _transposed(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same values as they come back from a transpose of the output."""
    long_axes = [axis for axis, size in enumerate(tensor.shape) if size > 1][-2:]
    if len(long_axes) < 2:
        return tensor
    return tensor.transpose(*long_axes).contiguous().transpose(*long_axes)


def _sliced(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same values as they come back from torch.cat, or for a vector torch.stack."""
    if not tensor.ndim:
        return tensor
    *outer, last = tensor.shape
    wider = poisoned(tensor, *outer, 2 * last)
    return (wider[..., :last] if tensor.numel() > last else wider[..., ::2]).copy_(tensor)
