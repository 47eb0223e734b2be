"""Finding out which gradients can be compared, from one forward call of each side."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.backends.torch import autograd
from pytest_kernopt.core.errors import (
    NOT_JUDGED,
    KernoptError,
    SetupError,
    TooLarge,
    describe_error,
)
from pytest_kernopt.core.records import GRADIENT_OF, BackwardPlan
from pytest_kernopt.core.text import first_names, plural
from pytest_kernopt.harness import backward
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.backward import Step, Tensors
from pytest_kernopt.harness.check import Check, Violation
from pytest_kernopt.harness.checker import NOT_REPEATABLE, Checker
from pytest_kernopt.harness.checks.gradients import declarations
from pytest_kernopt.harness.reference import InputSet, ReferenceResult
from pytest_kernopt.harness.spec import Inputs, Staged
from pytest_kernopt.harness.tensors import poison
from pytest_kernopt.harness.tensors.bits import filled_like, same_bits
from pytest_kernopt.harness.tensors.cloning import named_tensors
from pytest_kernopt.harness.tensors.pairing import Pair, leaves

_LEAVE_OUT = 'to leave out an input, declare dont_care={"gradient of NAME": ...}'


class NoBackward(Exception):
    """The candidate has no backward pass. The message says how that shows."""


class NotComparable(Exception):
    """The reference gives no gradients to compare with, for the reason in the message."""


class Graph(NamedTuple):
    """What a forward call shows of its backward pass."""

    outputs: tuple[str, ...]
    # No output depends on these inputs and parameters.
    unused: set[str]
    lacks_formula: bool
    # It also reaches this many tensors that require grad and are not in the plan.
    strangers: int


@dataclass
class _Probe(Staged):
    """A forward call as in training, which notes its graph and returns its output."""

    step: Step
    graph: Graph = dataclasses.field(init=False)

    def bound_to(self, inputs: Inputs) -> Callable[[], Any]:
        forward = self.step.forward_on(inputs)

        def call() -> Any:
            made = forward()
            nodes = autograd.nodes_behind(made.outputs.values())
            unused = {name for name, edge in made.edges.items() if edge.node not in nodes}
            strangers = set(filter(autograd.is_leaf, nodes)) - {
                edge.node for edge in made.edges.values()
            }
            has_stub = any(map(autograd.is_stub, nodes))
            self.graph = Graph(tuple(made.outputs), unused, has_stub, len(strangers))
            return made.returned

        return call


class Planner:
    """The planning of one case's backward pass, once its forward call has passed."""

    def __init__(self, check: Check, forward: Checker) -> None:
        self._check, self._forward = check, forward
        self._is_named = check.name in forward.options.named
        self.is_demanded = self._is_named or forward.options.needs_backward
        # The backward pass has got these of the forward call's inputs, by their seeds' numbers.
        self.generated: dict[int, InputSet] = {}

    def report(self, lack: str, remedy: str | None) -> None:
        """Tell of something that the candidate lacks. That fails it if gradients are demanded."""
        if self.is_demanded and self._forward.parent is None:
            self._check.fail(lack, remedy)
        self._forward.lacks_gradients = True
        self._forward.remarks.not_checked(self._check.name, lack)

    def plan(self) -> BackwardPlan | None:
        """Return the plan, or None if the case has nothing to differentiate."""
        forward, spec = self._forward, self._forward.runner.spec
        arguments = forward.first.arguments
        requires_grad = arguments.requires_grad
        if not self.is_demanded and not (requires_grad and spec.reference is not None):
            if declarations.gradients_named(forward):
                raise NotComparable('no input requires grad. Pass on="gradients"')
            if (
                forward.compares_values
                and spec.modules[1] is not None
                and self._is_differentiable()
            ):
                forward.remarks.note(
                    'the parameters\' gradients are checked only with on="gradients"'
                )
            return None
        if spec.reference is not None and not forward.compares_values:
            raise NotComparable(NOT_REPEATABLE)
        if not self.is_demanded and not self._is_differentiable():
            why = "the reference's output is not differentiable"
            why = why if torch.is_grad_enabled() else "the test has switched them off"
            forward.remarks.note(f"no gradients were compared, as {why}")
            return None
        backward.require_autograd()
        if arguments.inputs.libraries:
            raise NotComparable("its inputs are not torch's tensors")
        plan = self._wanted_plan()
        if not plan.inputs and not plan.parameters:
            raise NotComparable("it has no floating input or parameter to differentiate")
        self._plan = self._agreed_plan(plan)
        if declarations.is_another_answer(forward, self._plan):
            raise NotComparable(
                "its output is another right answer than the reference's, and so has other "
                "gradients. Give each a compare of its own"
            )
        return self._plan

    def inputs_for(self, number: int) -> Inputs:
        """Return a seed's inputs with random incoming gradients.

        Those are zero where an output does not matter.
        """
        forward = self._forward
        for inputs in (forward.first, *forward.others):
            if inputs.number == number and not inputs.is_made_up:
                self.generated[number] = inputs
        known = self.generated.get(number)
        arguments = forward.reference.make(number) if known is None else known.arguments
        outputs = self._outputs(arguments)
        outputs = {name: outputs[name] for name in self._plan.outputs if name in outputs}
        incoming = backward.random_incoming(outputs, number)
        mask_incoming(self._forward, arguments, incoming)
        return dataclasses.replace(arguments.inputs, incoming=incoming)

    def inspect_references_gradients(self, checker: Checker) -> None:
        """Raise unless the reference has gradients to compare with, and tell of gaps in them."""
        try:
            pairs = leaves(checker.reference_results.expected(checker.first)).values()
        except SetupError as error:
            self._raise_for_reference(error)
        if all(pair.expected.numel() and not pair.expected.any() for pair in pairs):
            raise NotComparable("the reference's are zero everywhere")
        for pair in pairs:
            if count := int((~pair.expected.isfinite()).count_nonzero()):
                why = f"{plural(count, 'element')} of the reference's {pair.name} are not finite"
                self._forward.remarks.not_checked(self._check.name, why)

    def _is_differentiable(self) -> bool:
        return any(output.requires_grad for output in self._outputs().values())

    def _raise_for_reference(self, error: SetupError) -> NoReturn:
        if isinstance(error, TooLarge) or not still_works(self._forward.runtime.device):
            raise error
        said = str(error).replace(NOT_JUDGED, "").removeprefix("the reference failed: ")
        if self.is_demanded:
            raise SetupError(
                f"the reference cannot be differentiated{NOT_JUDGED}: {said}\nhint: {_LEAVE_OUT}"
            ) from error
        first_line = said.partition("\n")[0]
        raise NotComparable(f"the reference cannot be differentiated ({first_line:.150})") from None

    def _wanted_plan(self) -> BackwardPlan:
        forward, tensors = self._forward, self._forward.first.arguments.tensors
        plan = backward.widest_plan(forward.reference, is_for_all=self._is_named)
        written = {*plan.written, *forward.changed}
        if forward.compares_values:
            written.update(forward.reference_results.of(forward.first).written)
        plan = plan.replace(
            inputs=tuple(name for name in plan.inputs if name not in forward.buffers),
            written=tuple(name for name in tensors if name in written),
        )
        return _without(plan, declarations.left_out(forward, plan))

    def _agreed_plan(self, plan: BackwardPlan) -> BackwardPlan:
        """Return the plan without the outputs and the parameters that either side lacks."""
        forward = self._forward
        candidate, reference = backward.steps_of(forward.runner.spec, plan)
        theirs = self._references_graph(reference) if reference else None
        ours = self._candidates_graph(candidate)
        compared = self._outputs()
        wanted = [name for name in (theirs or ours).outputs if name in compared]
        if theirs and not wanted:
            raise NotComparable("the reference's output is not differentiable")
        if not (outputs := tuple(name for name in wanted if name in ours.outputs)):
            raise NoBackward(backward.NOT_DIFFERENTIABLE)
        if ours.lacks_formula:
            raise NoBackward("the candidate has no backward (it uses an op with none registered)")
        if lacking := [name for name in wanted if name not in outputs]:
            self.report(
                f"{first_names(lacking)} of the candidate is not differentiable, "
                "and the reference's is",
                "take its incoming gradient in backward, or detach it in the reference",
            )
        if theirs and theirs.strangers:
            why = f"the reference also trains {plural(theirs.strangers, 'tensor')} that it only"
            why += " closes over. Make those inputs, or the parameters of one module"
            forward.remarks.not_checked(self._check.name, why)
        unmatched = self._unmatched(plan, ours, theirs) if theirs else []
        return _without(plan, unmatched).replace(outputs=outputs)

    def _references_graph(self, step: Step) -> Graph:
        reference, probe = self._forward.reference, _Probe(step)
        try:
            with reference.running("the reference"):
                reference.seed_call()
                probe(reference.first.arguments.copy().inputs)
        except SetupError as error:
            self._raise_for_reference(error)
        return probe.graph

    def _candidates_graph(self, step: Step) -> Graph:
        """Make checked calls, since a kernel may take another path when gradients are wanted."""
        forward, probe = self._forward, _Probe(step)
        why = "its forward call fails when gradients are wanted"
        others = (one for one in forward.others if forward.static.fits(one.arguments))
        try:
            for inputs in (*(one for one in others if not one.is_made_up), forward.first):
                forward.call(forward.static, inputs, poison.NAN, probe)
        except (KernoptError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if not still_works(forward.runtime.device):
                raise
            self._check.fail(f"{why}: {describe_error(error)}", _LEAVE_OUT)
        except Violation as violation:
            if violation.check is None:
                raise self._check.explained(
                    violation, why, "look at its path for training"
                ) from None
            violation.what = f"{why}\n{violation.what}"
            raise
        forward.last = None
        return probe.graph

    def _unmatched(self, plan: BackwardPlan, ours: Graph, theirs: Graph) -> list[str]:
        """Return the parameters that only one side has, and tell of them."""
        spec, arguments = self._forward.runner.spec, self._forward.first.arguments
        candidates, references = (backward.parameters_of(one, arguments) for one in spec.modules)
        if not references:
            unmatched = [name for name in plan.parameters if name in theirs.unused - ours.unused]
            if unmatched:
                why = f"the reference does not use the candidate's {first_names(unmatched)}"
                self._forward.remarks.not_checked(self._check.name, why)
            return unmatched
        if not candidates:
            unmatched = [name for name in plan.parameters if name in ours.unused]
        else:
            # One that was transposed or folded has other values, and so another gradient.
            alike = (name for name in candidates.keys() & references.keys())
            alike = (name for name in alike if same_bits(candidates[name], references[name]))
            unmatched = sorted(set(plan.parameters) - set(alike), key=plan.parameters.index)
        if needed := [name for name in unmatched if name not in theirs.unused]:
            self.report(
                f"no parameter of the candidate's has the name, dtype and values of the "
                f"reference's {first_names(needed)}",
                "give it the same parameters, or leave each out with "
                f'dont_care={{"{GRADIENT_OF}{needed[0]}": ...}}',
            )
        return unmatched

    def _outputs(self, arguments: Arguments | None = None) -> Tensors:
        """Return tensors of the outputs' forms, for these arguments or the first."""
        forward = self._forward
        first, arguments = forward.first, arguments or forward.first.arguments
        if not forward.compares_values:
            with forward.runner.running():
                copies = arguments.copy()
                returned = copies.inputs.bound_to(forward.runner.spec.candidate)()
            written = {name: copies.by_name[name] for name in arguments.outputs}
            return named_tensors(ReferenceResult(returned, written).whole)
        names = tuple(forward.accepted(first))
        usual = named_tensors(forward.reference_results.expected(first, names))
        if arguments is first.arguments or self._keeps_forms(arguments, usual):
            return usual
        whole = forward.reference.run(arguments).whole
        return named_tensors({name: whole[name] for name in names if name in whole})

    def _keeps_forms(self, arguments: Arguments, usual: Tensors) -> bool:
        """Return whether the outputs' shapes follow from the inputs', on the seeds so far."""
        forward = self._forward
        results = (forward.reference_results.of(inputs).whole for inputs in forward.others)
        shapes = ({name: one.shape for name, one in named_tensors(r).items()} for r in results)
        is_same = all(seen.get(name) == usual[name].shape for seen in shapes for name in usual)
        return is_same and arguments.layout() == forward.first.arguments.layout()


def mask_incoming(forward: Checker, arguments: Arguments, incoming: Tensors) -> None:
    """Put zeros into incoming gradients where their outputs do not matter."""
    pairs = [Pair(name, one, filled_like(one, 0), one.dtype) for name, one in incoming.items()]
    forward.options.mask_dont_care(arguments, pairs, is_whole=False)


def _without(plan: BackwardPlan, names: list[str]) -> BackwardPlan:
    return plan.replace(
        inputs=tuple(name for name in plan.inputs if name not in names),
        parameters=tuple(name for name in plan.parameters if name not in names),
    )
