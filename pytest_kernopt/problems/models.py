"""Making KernelBench's two models with equal weights, and their inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from pytest_kernopt.backends.device import seed_torch, seeding_python_and_numpy
from pytest_kernopt.backends.torch.memory import SizeLimit
from pytest_kernopt.core.errors import SetupError, problem_at_fault
from pytest_kernopt.core.text import first_names
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.harness.tensors.bits import varies
from pytest_kernopt.problems.format import required


@dataclass(frozen=True)
class Seeded:
    """A model that was made from a seed, and the way in which it drew its random numbers."""

    model: torch.nn.Module
    parameters_in_order: list[str]
    generator_after: bytes


def construct(kind: Callable[..., Any], arguments: Sequence[Any], seed: int) -> Seeded:
    """Make a model from the seed, and note the order in which it registers its parameters."""
    made: list[tuple[torch.nn.Module, str]] = []

    def note(owner: torch.nn.Module, name: str, parameter: object) -> None:
        made.append((owner, name))

    seed_torch(seed)
    with register_module_parameter_registration_hook(note):
        model = kind(*arguments)
    if not isinstance(model, torch.nn.Module):
        raise SetupError(f"{type(model).__name__} must be a torch.nn.Module.")
    prefixes = {id(module): name for name, module in model.named_modules()}
    kept = ((prefixes[id(owner)], name) for owner, name in made if id(owner) in prefixes)
    names = (f"{prefix}.{name}".lstrip(".") for prefix, name in kept)
    return Seeded(model, list(dict.fromkeys(names)), torch.get_rng_state().numpy().tobytes())


def equalise(old: Seeded, new: Seeded) -> tuple[str, ...]:
    """Copy weights by name where the seed cannot have made them equal. Return notes for the user.

    Where it can have, a weight that differs was transposed or folded on purpose.
    """
    theirs, ours = _tensors(old.model), _tensors(new.model)
    shared = [name for name in ours if name in theirs and ours[name].shape == theirs[name].shape]
    differing = [
        name for name in shared if not torch.equal(ours[name], theirs[name].to(ours[name]))
    ]
    drew_as_much = old.generator_after == new.generator_after
    old_order = [name for name in old.parameters_in_order if name in shared]
    new_order = [name for name in new.parameters_in_order if name in shared]
    # A model that draws more afterwards, for a workspace say, still got the same weights.
    last = next((name for name in reversed(new_order) if varies(theirs[name])), None)
    is_in_step = drew_as_much or (last is not None and _has_same_values(ours[last], theirs[last]))
    if is_in_step and old_order == new_order:
        return (f"ModelNew keeps its own values of {first_names(differing)}",) if differing else ()
    notes = []
    for name in differing:
        ours[name].copy_(theirs[name])
    if differing:
        notes.append(
            "the seed gave ModelNew other weights, so Model's were copied: "
            f"{first_names(differing)}. KernelBench's own runner does not copy"
        )
    if not drew_as_much and (unmatched := [name for name in theirs if name not in shared]):
        notes.append(
            f"ModelNew draws other random numbers than Model, and has no {first_names(unmatched)} "
            "to copy to, so its weights may differ"
        )
    return tuple(notes)


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return a model's parameters and buffers by name, except those of lazy layers.

    A lazy layer has no values yet. It draws them in its first call, which is seeded.
    """
    state = model.state_dict(keep_vars=True).items()
    tensors = ((name, value) for name, value in state if isinstance(value, torch.Tensor))
    return {name: tensor.detach() for name, tensor in tensors if not is_lazy(tensor)}


def _has_same_values(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Return whether two tensors hold the same values, in whatever order."""
    return torch.equal(ours.flatten().sort().values, theirs.to(ours).flatten().sort().values)


def reference_model(
    runtime: Runtime, reference: ModuleType, seed: int, dtype: torch.dtype | None
) -> Seeded:
    """Make the problem's `Model`. What goes wrong is the problem's fault."""
    size_limit = SizeLimit(runtime.device, runtime.access.before_allocating)
    with runtime.stage("problem"), problem_at_fault("making Model"), size_limit:
        kind = required(reference, "Model")
        return construct_model(reference, kind, seed, runtime.device.kind, dtype)


def forward(seeded: Seeded) -> Callable[..., Any]:
    """Return the model's call without gradients. It stays in training mode, as in KernelBench."""
    return torch.no_grad()(seeded.model.__call__)


def construct_model(
    problem: ModuleType, kind: Callable[..., Any], seed: int, device: str, dtype: torch.dtype | None
) -> Seeded:
    """Make a model from the problem's `get_init_inputs`, and move it to the device.

    It is made on the host, as in KernelBench, since a GPU would draw other numbers from the seed.
    """
    seed_torch(seed)
    with seeding_python_and_numpy(seed):
        with problem_at_fault("get_init_inputs"):
            arguments = list(required(problem, "get_init_inputs")())
        seeded = construct(kind, _moved(arguments, None, dtype) if dtype else arguments, seed)
    seeded.model.to(device=device, dtype=dtype)
    return seeded


def get_inputs(problem: ModuleType, seed: int, device: str, dtype: torch.dtype | None) -> list[Any]:
    """Return the problem's inputs on the device.

    They are made there if the function allows it, since the host takes seconds for gigabytes.
    """
    generate = required(problem, "get_inputs")
    seed_torch(seed)
    try:
        with torch.device(device):
            inputs = generate()
    except (RuntimeError, TypeError):
        seed_torch(seed)
        inputs = generate()
    if not isinstance(inputs, (list, tuple)):
        raise SetupError(f"get_inputs in {problem.__file__} must return a list of arguments.")
    return [_moved(value, device, dtype) for value in inputs]


def _moved(value: Any, device: str | None, dtype: torch.dtype | None) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device, dtype) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(device=device, dtype=dtype if value.is_floating_point() else None)
