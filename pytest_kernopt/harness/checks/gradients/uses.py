"""The further ways in which autograd uses a backward pass, beyond one dense random gradient."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.backends.torch import autograd, memory
from pytest_kernopt.core import errors
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.backward import Step, Tensors
from pytest_kernopt.harness.check import Check, Violation, is_refusal
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.checks.gradients.planning import mask_incoming
from pytest_kernopt.harness.checks.layouts import poisoned
from pytest_kernopt.harness.checks.values.variation import OutOfDomain
from pytest_kernopt.harness.checks.values.verdict import Verdicts
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.spec import Inputs, Staged
from pytest_kernopt.harness.tensors import poison, tolerances
from pytest_kernopt.harness.tensors.bits import same_bits
from pytest_kernopt.harness.tensors.cloning import snapshot
from pytest_kernopt.harness.tensors.compare import agree, count_non_finite, describe
from pytest_kernopt.harness.tensors.pairing import OUTPUT, Gradients, leaves, pair_up

_USE_STRIDES = "call .contiguous() on the incoming gradient, or pass its strides to the kernel"
_MISSING_TERM = "look for a missing term, such as one with the sum of the gradient times the output"
_KEEP_ON_CTX = "keep what the backward needs on ctx, and not in a buffer that calls share"
_ASK_CTX = "ask ctx.needs_input_grad about each gradient's own input"
# These errors of torch's speak of strides or support too, but nobody meant them as a refusal.
_NOT_MEANT = re.compile("view size is not compatible|refers to a single memory location")
# Each may compile the candidate anew.
_MOST_ALONE = 4
# No element of an incoming gradient is larger than those of a random one.
_MOST_DEVIATIONS = 3.0


def try_all(
    check: Check, forward: Checker, checker: Checker, refuse: Callable[[str], None]
) -> None:
    """Make each further call, and raise a Violation for the first that is wrong.

    `refuse` is told of what the candidate refuses.
    """
    uses = _Uses(check, forward, checker, refuse)
    with checker.runner.series():
        uses.note_overwriting()
        uses.try_layouts()
        uses.try_sum()
        uses.try_following_the_output()
        uses.try_two_forward_calls()
        uses.try_some_inputs()


@dataclass
class _Through(Staged):
    """A call that is put together from a step's parts."""

    function: Callable[[Inputs], Any]

    def bound_to(self, inputs: Inputs) -> Callable[[], Any]:
        return lambda: self.function(inputs)


class _Uses:
    """The further calls of one case's backward pass, which run on autograd's own thread."""

    def __init__(
        self, check: Check, forward: Checker, checker: Checker, refuse: Callable[[str], None]
    ) -> None:
        self._check, self._forward, self._checker, self._refuse = check, forward, checker, refuse
        step = checker.runner.spec.candidate
        assert isinstance(step, Step)
        self._step = dataclasses.replace(step, uses_autograds_thread=True)
        self._first = checker.first
        self._incoming: Tensors = checker.first.arguments.inputs.incoming

    def note_overwriting(self) -> None:
        """Say what the backward pass writes to. That saves memory, and so is no fault."""
        checker = self._checker

        def watched(inputs: Inputs) -> Gradients:
            made = self._step.forward_on(inputs)()
            saved = list(
                filter(memory.is_plain, autograd.saved_by_functions(made.outputs.values()))
            )
            copies = [tensor.detach().clone() for tensor in saved]
            gradients = made.backward()
            if not all(map(same_bits, saved, copies)):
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

    def try_layouts(self) -> None:
        for words, lay_out in (("transposed", _transposed), ("sliced", _sliced)):
            with self._trying(f"a {words} incoming gradient", _USE_STRIDES):
                laid_out = {name: lay_out(one) for name, one in self._incoming.items()}
                if not all(tensor.is_contiguous() for tensor in laid_out.values()):
                    self._verify(self._call(self._with(laid_out)))

    def try_sum(self) -> None:
        with self._trying("the expanded incoming gradient of .sum()", _USE_STRIDES):
            ones = {name: one.new_ones(()).expand_as(one) for name, one in self._incoming.items()}
            for name in self._forward.options.dont_care_regions(self._first.arguments):
                if name in ones:
                    ones[name] = ones[name].clone(memory_format=torch.contiguous_format)
            self._try_other_values(ones)

    def try_following_the_output(self) -> None:
        """Try what a squared loss gives. A random gradient makes a norm's terms nearly cancel."""
        if not self._checker.compares_values:
            return
        outputs = leaves(self._forward.accepted(self._forward.first))
        with self._trying("an incoming gradient that follows the output", _MISSING_TERM):
            incoming = {
                name: _following(outputs[name].actual, random)
                if name in outputs
                else random.clone()
                for name, random in self._incoming.items()
            }
            if any(tensor.numel() > 1 for tensor in incoming.values()):
                self._try_other_values(incoming)

    def try_two_forward_calls(self) -> None:
        forward, checker = self._forward, self._checker
        forward.make_other_inputs(self._check, are_needed=False)
        with self._trying("two forward calls before their backward calls", _KEEP_ON_CTX):
            other = (forward.others or [forward.first])[0].arguments.copy().inputs

            def interleaved(inputs: Inputs) -> Gradients:
                one, two = self._step.forward_on(inputs)(), self._step.forward_on(other)()
                # The other call's results are not compared, so any gradient will do.
                other.incoming.update(
                    {n: torch.ones_like(y) for n, y in two.outputs.items() if n in self._incoming}
                )
                gradients = one.backward()
                two.backward()
                return gradients

            self._verify(self._call(checker.first.arguments, _Through(interleaved)))

    def try_some_inputs(self) -> None:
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
                found = self._call(
                    self._first.arguments, dataclasses.replace(self._step, plan=some)
                )
                gradients = Gradients(self._checker.accepted(self._first).get(OUTPUT, {}), **found)
                gradients.missing = found.missing
                self._verify(gradients)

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
            is_torchs = isinstance(error, RuntimeError) and _NOT_MEANT.search(str(error))
            if is_torchs or not is_refusal(error):
                self._check.fail(f"{why}: {errors.describe_error(error)}", remedy)
            self._refuse(f"the candidate refuses {words}")

    def _with(self, incoming: Tensors) -> Arguments:
        arguments = self._first.arguments
        inputs = dataclasses.replace(arguments.inputs, incoming=incoming)
        return Arguments(inputs, arguments.parameters)

    def _call(self, arguments: Arguments, function: Staged | None = None) -> Gradients:
        runner = self._checker.runner
        loaded = runner.static_inputs(arguments).load(arguments)
        call = runner.call(
            loaded, poison.NAN, self._checker.buffers, function=function or self._step
        )
        gradients: Gradients = call.returned
        return gradients

    def _verify(self, gradients: Gradients) -> None:
        checker, first = self._checker, self._first
        if checker.compares_values and (
            violation := checker.verify_extra(self._check, first, gradients, first.arguments)
        ):
            raise violation

    def _try_other_values(self, incoming: Tensors) -> None:
        """Try other incoming gradients. Their terms may cancel, so only a gross error counts."""
        checker, comparer = self._checker, self._checker.comparer
        mask_incoming(self._forward, self._first.arguments, incoming)
        result = {OUTPUT: snapshot(self._call(self._with(incoming)))}
        if not checker.compares_values:
            return
        # The reference may be a fused kernel, which is not to be tried on odd strides.
        inputs = InputSet(self._with({name: one.contiguous() for name, one in incoming.items()}), 0)
        try:
            expected = checker.reference_results.expected(inputs)
        except errors.TooLarge:
            raise
        except errors.SetupError:  # They lie outside its domain.
            if not still_works(checker.runtime.device):
                raise
            return
        pairs = pair_up(result, expected, convert=True).pairs
        checker.options.mask_dont_care(inputs.arguments, pairs, is_whole=False)
        usual = leaves(checker.reference_results.expected(self._first))
        for pair in pairs:
            tolerance = comparer.tolerances.of(self._first, usual[pair.name])
            if count_non_finite(pair):
                raise Violation(None, describe(pair, tolerance))
            if not comparer.is_for_own_check(pair.name) and agree(
                pair.actual, pair.expected, tolerance
            ):
                pair.actual.copy_(pair.expected)
        try:
            with contextlib.suppress(OutOfDomain), checker.reference.on_other_values():
                Verdicts(checker, is_lenient=True).judge(inputs, result, is_enlarged=False)
        finally:
            checker.reference_results.forget_float64()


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


def _following(output: torch.Tensor, random: torch.Tensor) -> torch.Tensor:
    if output.is_complex() or output.shape != random.shape:
        return random.clone()
    scaled = output.detach().float().nan_to_num(0, 0, 0).div_(tolerances.scale_of(output) or 1)
    scaled.clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS).add_(random.float()).mul_(0.5**0.5)
    return scaled.to(random.dtype).contiguous()
