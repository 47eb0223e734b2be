"""KernelBench's contract: ModelNew, against Model, get_inputs and get_init_inputs."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from pytest_kernopt.base.errors import CandidateError, SetupError
from pytest_kernopt.contracts.request import Request, declared_tolerance, required
from pytest_kernopt.device.memory import Guard
from pytest_kernopt.problems.blame import problem_at_fault
from pytest_kernopt.problems.problem import Problem
from pytest_kernopt.problems.shapes import Shape
from pytest_kernopt.problems.sources import read_outline
from pytest_kernopt.problems.subject import Inputs, Subject
from pytest_kernopt.runtime import Runtime

__tracebackhide__ = True

_NAMES_SHOWN = 4


def load_subject(request: Request) -> Subject:
    constants = constants_in(request.problem, request.shape)
    reference = request.load_reference(constants)
    runtime, seed, device = request.runtime, request.seed, request.runtime.device.kind
    model, draws = reference_model(runtime, reference, seed) if reference else (None, None)
    candidate = request.load_candidate()
    problem = reference or candidate.module
    if not hasattr(problem, "get_inputs"):
        raise SetupError(
            f"nothing makes inputs for {request.candidate.name}. "
            "Name its KernelBench problem with --ref."
        )

    with runtime.stage("build"):  # Constructors call load_inline.
        new_model, new_draws = _construct(problem, candidate.required("ModelNew"), seed)
    if not isinstance(new_model, torch.nn.Module):
        raise CandidateError(f"ModelNew in {request.candidate.name} must be a torch.nn.Module.")
    new_model.to(device)
    notes = () if model is None else _equalise_weights(model, new_model, draws == new_draws)

    def make_inputs() -> Inputs:
        return Inputs(tuple(_moved(each, device) for each in _get_inputs(problem, seed, device)))

    subject = Subject(
        candidate=torch.no_grad()(new_model.__call__),
        reference=None if model is None else torch.no_grad()(model.__call__),
        make_inputs=make_inputs,
        tolerance=declared_tolerance(reference),
        call_seed=seed,
        is_for_gpu=not constants,
        notes=notes,
    )
    return candidate.described(subject)


def reference_model(
    runtime: Runtime, reference: ModuleType, seed: int
) -> tuple[torch.nn.Module, bytes]:
    with runtime.stage("problem"), problem_at_fault("making Model"), Guard(runtime.device):
        model, draws = _construct(reference, required(reference, "Model"), seed)
        return model.to(runtime.device.kind), draws


def constants_in(problem: Problem, shape: Shape) -> dict[str, Any]:
    constants = {name: value for name, value in shape.items() if name != "seed"}
    known = read_outline(problem.reference).constants() if problem.reference else []
    for name in constants.keys() - set(known):
        raise SetupError(
            f"the shape sets {name}, and the problem's constants are: "
            f"{', '.join(known) or 'none'}. Correct the shape."
        )
    return constants


def _construct(problem: ModuleType, kind: Callable[..., Any], seed: int) -> tuple[Any, bytes]:
    """The model, made from the seed as KernelBench makes it, and the generator's state after."""
    torch.manual_seed(seed)
    with problem_at_fault("get_init_inputs"):
        arguments = list(required(problem, "get_init_inputs")())
    torch.manual_seed(seed)
    return kind(*arguments), torch.get_rng_state().numpy().tobytes()


def _equalise_weights(
    model: torch.nn.Module, new_model: torch.nn.Module, drew_as_much: bool
) -> tuple[str, ...]:
    """Copy by name where the seed cannot have given equal weights. Returns what to tell the user.

    Where it can have, a weight that differs was transposed or folded on purpose.
    """
    theirs, ours = model.state_dict(), new_model.state_dict()
    shared = [name for name in ours if name in theirs and ours[name].shape == theirs[name].shape]
    differing = [
        name for name in shared if not torch.equal(ours[name], theirs[name].to(ours[name].dtype))
    ]
    same_order = shared == [name for name in theirs if name in shared]
    if drew_as_much and same_order:
        return (f"ModelNew keeps its own values of {_some(differing)}",) if differing else ()
    notes = []
    for name in differing:
        ours[name].copy_(theirs[name])
    if differing:
        notes.append(
            f"the seed gave ModelNew other weights, so Model's were copied: {_some(differing)}. "
            "KernelBench's own runner does not copy"
        )
    if not drew_as_much and (unmatched := [name for name in theirs if name not in shared]):
        notes.append(
            f"ModelNew draws other random numbers than Model, and has no {_some(unmatched)} "
            "to copy to, so its weights may differ"
        )
    return tuple(notes)


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)


def _get_inputs(problem: ModuleType, seed: int, device: str) -> list[Any]:
    """On the GPU if the function allows it: the host takes seconds for gigabytes."""
    get_inputs = required(problem, "get_inputs")
    torch.manual_seed(seed)
    try:
        with torch.device(device):
            inputs = get_inputs()
    except (RuntimeError, TypeError):
        torch.manual_seed(seed)
        inputs = get_inputs()
    if not isinstance(inputs, (list, tuple)):
        raise SetupError(f"get_inputs in {problem.__file__} must return a list of arguments.")
    return list(inputs)


def _moved(value: Any, device: str) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_moved(each, device) for each in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value
