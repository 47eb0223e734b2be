"""KernelBench's contract: ModelNew, against Model, get_inputs and get_init_inputs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from pytest_kernopt.backends.device import seed_torch
from pytest_kernopt.backends.torch import flags
from pytest_kernopt.backends.torch.memory import SizeLimit
from pytest_kernopt.core.errors import SetupError, problem_at_fault
from pytest_kernopt.core.sources import read_outline
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.harness.spec import CaseSpec, Inputs
from pytest_kernopt.problems.models import Seeded, construct, equalise
from pytest_kernopt.problems.request import Request, declared_tolerance, required
from pytest_kernopt.problems.shapes import Shape

__tracebackhide__ = True


def load_spec(request: Request) -> CaseSpec:
    constants = constants_in(request.problem.reference or request.candidate, request.shape)
    reference = request.load_reference(constants)
    runtime, seed, device = request.runtime, request.seed, request.runtime.device.kind
    shared_flags = {**flags.pinned(), **request.reference_flags}
    with flags.set_to(shared_flags) as problem_flags:
        old = reference_model(runtime, reference, seed) if reference else None
    own = read_outline(request.candidate).constants()  # It is often an edited copy of the problem.
    candidate = request.load_candidate({name: constants[name] for name in own if name in constants})
    problem = reference or candidate.module
    if not hasattr(problem, "get_inputs"):
        raise SetupError(
            f"nothing makes inputs for {request.candidate.name}. "
            "Name its KernelBench problem with --ref."
        )

    with (
        runtime.stage("build"),  # Constructors call load_inline.
        flags.set_to({**shared_flags, **candidate.flags}) as candidate_flags,
        request.undoing_tampering() as replaced,
    ):
        new = _construct(problem, candidate.required("ModelNew"), seed, device)

    def make_inputs(number: int) -> Inputs:
        made = _get_inputs(problem, seed + number, device)
        return Inputs(tuple(_moved(each, device) for each in made))

    spec = CaseSpec(
        candidate=forward(new),
        reference=forward(old) if old else None,
        make_inputs=make_inputs,
        tolerance=declared_tolerance(reference),
        call_seed=seed,
        candidate_model=new.model,
        problem_flags=problem_flags,
        candidate_flags=candidate_flags,
        replaced=tuple(replaced),
        is_for_gpu=not constants,
        notes=equalise(old, new) if old else (),
    )
    return candidate.described(spec)


def reference_model(runtime: Runtime, reference: ModuleType, seed: int) -> Seeded:
    with runtime.stage("problem"), problem_at_fault("making Model"), SizeLimit(runtime.device):
        return _construct(reference, required(reference, "Model"), seed, runtime.device.kind)


def forward(seeded: Seeded) -> Callable[..., Any]:
    """In training mode, as KernelBench leaves it."""
    return torch.no_grad()(seeded.model.__call__)


def constants_in(file: Path | None, shape: Shape) -> dict[str, Any]:
    constants = {name: value for name, value in shape.items() if name != "seed"}
    known = read_outline(file).constants() if file else []
    for name in constants.keys() - set(known):
        raise SetupError(
            f"the shape sets {name}, and the problem's constants are: "
            f"{', '.join(known) or 'none'}. Correct the shape."
        )
    return constants


def _construct(problem: ModuleType, kind: Callable[..., Any], seed: int, device: str) -> Seeded:
    """On the host, as KernelBench does, since a GPU would draw other numbers from the seed."""
    seed_torch(seed)
    with problem_at_fault("get_init_inputs"):
        arguments = list(required(problem, "get_init_inputs")())
    seeded = construct(kind, arguments, seed)
    seeded.model.to(device)
    return seeded


def _get_inputs(problem: ModuleType, seed: int, device: str) -> list[Any]:
    """On the GPU if the function allows it: the host takes seconds for gigabytes."""
    get_inputs = required(problem, "get_inputs")
    seed_torch(seed)
    try:
        with torch.device(device):
            inputs = get_inputs()
    except (RuntimeError, TypeError):
        seed_torch(seed)
        inputs = get_inputs()
    if not isinstance(inputs, (list, tuple)):
        raise SetupError(f"get_inputs in {problem.__file__} must return a list of arguments.")
    return list(inputs)


def _moved(value: Any, device: str) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_moved(each, device) for each in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value
