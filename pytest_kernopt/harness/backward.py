"""A case's backward pass as a case of its own, which is checked and timed like any other.

Its inputs are the case's and an incoming gradient for each output. Its result is the gradients.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from pytest_kernopt.backends.torch.autograd import without_leaf_status
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core.errors import CandidateError, SetupError
from pytest_kernopt.core.records import GRADIENT_OF, BackwardPlan, Mode
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.reference import ReferenceRunner
from pytest_kernopt.harness.spec import CaseSpec, Inputs, Staged
from pytest_kernopt.harness.tensors.bits import is_inexact
from pytest_kernopt.harness.tensors.cloning import named_tensors
from pytest_kernopt.harness.tensors.pairing import OUTPUT, Gradients

# It is no seed that people give to inputs, or an incoming gradient would repeat their values.
_INCOMING_SEED = 0x5EED_BACC
NOT_DIFFERENTIABLE = "the candidate's output is not differentiable"
HOW_TO_DIFFERENTIATE = (
    "give it a backward, with torch.autograd.Function or torch.library.register_autograd"
)

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Step(Staged):
    """One side's forward call and then its backward pass.

    In the mode "backward", the forward call is made as the inputs are bound, and so is not timed.
    """

    function: Callable[..., Any]
    # The plan's parameters are this module's.
    module: torch.nn.Module | None
    plan: BackwardPlan
    mode: Mode = "both"
    # On the caller's thread, all that watches the forward call sees the backward pass too.
    uses_autograds_thread: bool = False
    is_timed: bool = False

    def bound_to(self, inputs: Inputs) -> Callable[[], Gradients]:
        forward = self.forward_on(inputs)
        return forward().backward if self.mode == "backward" else lambda: forward().backward()

    def forward_on(self, inputs: Inputs) -> Callable[[], ForwardPass]:
        """Return the forward call. Of the inputs, those in the plan now require grad."""
        plan, arguments = self.plan, Arguments(inputs, self.plan.positional)
        for name, tensor in arguments.tensors.items():
            _set_requires_grad(tensor, name in plan.inputs)
        leaves = {name: arguments.tensors[name] for name in plan.inputs}
        with torch.enable_grad():
            if written := leaves.keys() & plan.written:
                aliases = {name: without_leaf_status(leaves[name]) for name in written}
                arguments = arguments.copy({**arguments.tensors, **aliases})
        parameters = parameters_of(self.module, arguments)
        leaves.update({name: parameters[name] for name in plan.parameters if name in parameters})
        call = arguments.inputs.bound_to(self.function)

        def forward() -> ForwardPass:
            with torch.enable_grad(), _training_only(parameters, plan.parameters):
                edges = {name: get_gradient_edge(leaf) for name, leaf in leaves.items()}
                return ForwardPass(self, arguments, call(), parameters, leaves, edges)

        return forward


@dataclass
class ForwardPass:
    """A forward call that has been made, with the graph for its backward pass."""

    step: Step
    arguments: Arguments
    returned: Any
    # These are all the module's, while the leaves are the tensors that get a gradient.
    parameters: Tensors
    leaves: Tensors
    edges: dict[str, GradientEdge]

    @functools.cached_property
    def outputs(self) -> Tensors:
        """The differentiable tensors among what was returned, and what was written in place."""
        written = {name: self.arguments.tensors[name] for name in self.step.plan.written}
        returned = {} if self.arguments.inputs.outputs else named_tensors({OUTPUT: self.returned})
        tensors = {**written, **returned}
        return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}

    def backward(self) -> Gradients:
        """Run the backward pass. Nothing is added to any `.grad`."""
        gradients = _with_zeros_for_none(self.leaves, self._differentiate())
        if self.step.is_timed:
            gradients.output = lambda: self.returned
        return gradients

    def _differentiate(self) -> dict[str, torch.Tensor | None]:
        incoming = self.arguments.inputs.incoming
        if not (names := [name for name in incoming if name in self.outputs]):
            return dict.fromkeys(self.leaves)
        # Given tensors, autograd would run outside the modes that stand in for a GPU or widen.
        with torch.enable_grad():
            roots = [get_gradient_edge(self.outputs[name]) for name in names]
        with (
            torch.autograd.set_multithreading_enabled(self.step.uses_autograds_thread),
            _training_only(self.parameters, self.step.plan.parameters),
            _taking_accumulated(self.leaves) as accumulated,
        ):
            found = torch.autograd.grad(
                roots,
                list(self.edges.values()),
                [incoming[name] for name in names],
                allow_unused=True,
            )
        gradients: dict[str, torch.Tensor | None] = dict(zip(self.edges, found, strict=True))
        for name, own in accumulated.items():
            gradients[name] = own if (returned := gradients[name]) is None else own + returned
        return gradients


def _set_requires_grad(tensor: torch.Tensor, is_required: bool) -> None:
    if tensor.requires_grad != is_required:
        tensor.requires_grad_(is_required)


@contextlib.contextmanager
def _training_only(parameters: Tensors, names: tuple[str, ...]) -> Iterator[None]:
    """Have only the parameters of these names require grad in a block."""
    others = [one for name, one in parameters.items() if one.requires_grad != (name in names)]
    for parameter in others:
        parameter.requires_grad_(not parameter.requires_grad)
    try:
        yield
    finally:
        for parameter in others:
            parameter.requires_grad_(not parameter.requires_grad)


@contextlib.contextmanager
def _taking_accumulated(leaves: Tensors) -> Iterator[Tensors]:
    """Collect what a backward pass itself adds to `.grad`, as a tiled one does for its weights."""
    before = {name: leaf.grad for name, leaf in leaves.items() if leaf.is_leaf}
    accumulated: Tensors = {}
    for name in before:
        leaves[name].grad = None
    try:
        yield accumulated
    finally:
        for name, gradient in before.items():
            if (own := leaves[name].grad) is not None:
                accumulated[name] = own
            leaves[name].grad = gradient


def _with_zeros_for_none(leaves: Tensors, found: Mapping[str, torch.Tensor | None]) -> Gradients:
    gradients = Gradients()
    for name, gradient in found.items():
        if gradient is None:
            gradients.missing += (f"{GRADIENT_OF}{name}",)
            gradient = _zero(leaves[name].dtype, leaves[name].device).expand(leaves[name].shape)
        gradients[f"{GRADIENT_OF}{name}"] = gradient
    return gradients


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a zero that is made once, so that a timed call launches nothing for it."""
    return torch.zeros((), dtype=dtype, device=device)


def require_autograd() -> None:
    """Raise SetupError under torch.inference_mode, which no enable_grad can leave."""
    if torch.is_inference_mode_enabled():
        raise SetupError(
            "there are no gradients under torch.inference_mode. Call the case outside it."
        )


def can_have_gradient(tensor: torch.Tensor) -> bool:
    """Return whether this is a floating input. fp8 holds codes, which are not trained."""
    return is_plain(tensor) and is_inexact(tensor) and tensor.itemsize > 1


def parameters_of(module: torch.nn.Module | None, arguments: Arguments) -> Tensors:
    """Return a module's floating parameters, under names that no argument has."""
    named = module.named_parameters() if module is not None else ()
    # torch.compile's wrapper holds the module itself under this name.
    plain = ((name.replace("_orig_mod.", ""), one) for name, one in named if is_inexact(one))
    return {f"self.{name}" if name in arguments.tensors else name: one for name, one in plain}


def steps_of(spec: CaseSpec, plan: BackwardPlan) -> tuple[Step, Step | None]:
    """Return the candidate's step and the reference's. A side may use the other's module."""
    ours, theirs = spec.modules
    # A format may call its models under no_grad, so those are called themselves.
    candidate = _first_of(spec.candidate_model, spec.candidate)
    reference = _first_of(spec.reference_model, spec.reference)
    return (
        Step(candidate, _first_of(ours, theirs), plan),
        None if reference is None else Step(reference, _first_of(theirs, ours), plan),
    )


def _first_of(one: Any, other: Any) -> Any:
    """Return the first that is not None. `or` would pass over an empty Sequential."""
    return other if one is None else one


def in_mode(function: Callable[..., Any], mode: Mode) -> Callable[..., Any]:
    """Return a side's function as it is timed in this mode."""
    return (
        function
        if not isinstance(function, Step)
        else dataclasses.replace(function, mode=mode, is_timed=True)
    )


def widest_plan(forward: ReferenceRunner, is_for_all: bool) -> BackwardPlan:
    """Plan the gradients of the inputs that require grad, or else of all the floating ones.

    With `is_for_all` it is all of them in any case. The plan has no outputs yet.
    """
    arguments = forward.first.arguments
    tensors, results = arguments.tensors, arguments.inputs.outputs
    required = [name for name, tensor in tensors.items() if tensor.requires_grad]
    takes_all = is_for_all or not required
    inputs = [
        name
        for name, tensor in tensors.items()
        if name in required or (takes_all and can_have_gradient(tensor) and name not in results)
    ]
    ours, theirs = (parameters_of(module, arguments) for module in forward.spec.modules)
    trained = [
        name
        for name, one in (theirs or ours).items()
        if takes_all or one.requires_grad or ours.get(name, one).requires_grad
    ]
    return BackwardPlan(forward.parameters, tuple(inputs), tuple(trained), (), results)


def random_incoming(outputs: Mapping[str, torch.Tensor], number: int) -> Tensors:
    """Return a gradient for each of these outputs, from the seed of this number."""
    incoming = {}
    for position, (name, output) in enumerate(outputs.items()):
        seed = _INCOMING_SEED + 1000 * number + position
        generator = torch.Generator(output.device).manual_seed(seed)
        dtype = output.dtype if output.itemsize > 1 else torch.float32
        values = torch.randn(output.shape, generator=generator, dtype=dtype, device=output.device)
        if output.numel() == 1:  # A loss's is kept from 0 and 1, which would both hide faults.
            values = values.sgn() * (values.abs() + 1.25)
        incoming[name] = values.to(output.dtype)
    return incoming


def backward_of(
    forward: ReferenceRunner, plan: BackwardPlan, make_inputs: Callable[[int], Inputs]
) -> ReferenceRunner:
    """Return the problem's side of the backward pass, whose inputs have incoming gradients."""
    candidate, reference = steps_of(forward.spec, plan)
    spec = dataclasses.replace(
        forward.spec,
        candidate=candidate,
        reference=reference,
        make_inputs=make_inputs,
        tolerance=Tolerance(),
        verify=None,
        may_share_inputs=False,
        forward=forward.spec,
    )
    return forward.for_spec(spec)


def unchecked_backward_of(
    forward: ReferenceRunner,
    plan: BackwardPlan | None,
    running: Callable[[], contextlib.AbstractContextManager[None]],
) -> ReferenceRunner:
    """Return the backward pass with no help from the reference, for timing and for the tools.

    `plan` is that of an earlier check, if there was one. The candidate runs inside `running`.
    """
    chosen, arguments = plan or widest_plan(forward, is_for_all=False), forward.first.arguments
    if not chosen.gradients:
        raise SetupError("the case has no floating input or parameter, and so no backward pass.")
    require_autograd()
    with running():
        outputs = steps_of(forward.spec, chosen)[0].forward_on(arguments.copy().inputs)().outputs
    names = chosen.outputs or tuple(outputs)
    if not names or not outputs.keys() >= set(names):
        raise CandidateError(
            f"{NOT_DIFFERENTIABLE}. To time its backward pass, {HOW_TO_DIFFERENTIATE}."
        )
    incoming = random_incoming({name: outputs[name] for name in names}, 0)
    inputs = dataclasses.replace(arguments.inputs, incoming=incoming)
    return backward_of(forward, chosen.replace(outputs=names), lambda number: inputs)
