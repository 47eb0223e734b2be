"""GPU MODE's contract: custom_kernel(data), against generate_input and ref_kernel."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from pytest_kernopt.base.errors import CandidateError, SetupError
from pytest_kernopt.base.settings import DEFAULT_SEED, Tolerance
from pytest_kernopt.device.triton_hooks import defines_kernels
from pytest_kernopt.problems.blame import problem_at_fault
from pytest_kernopt.problems.loading import Loader
from pytest_kernopt.problems.problem import Problem
from pytest_kernopt.problems.shapes import Shape
from pytest_kernopt.problems.subject import Inputs, Subject

__tracebackhide__ = True


class Reference:
    """The `reference` fixture. Calling it calls ref_kernel; attributes are reference.py's."""

    def __init__(self, loader: Loader, path: Path) -> None:
        self._loader = loader
        self._path = path
        _load_reference(loader, path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = _load_reference(self._loader, self._path)
        return _required(module, "ref_kernel", SetupError)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(_load_reference(self._loader, self._path), name)

    def __repr__(self) -> str:
        return f"<reference {self._path}>"


def _load_reference(loader: Loader, path: Path) -> ModuleType:
    loader.enter([path.parent])
    with problem_at_fault(f"loading {path.name}"):
        return loader.load(path).module


def load_subject(loader: Loader, candidate: Path, problem: Problem, shape: Shape) -> Subject:
    reference = _load_reference(loader, problem.reference) if problem.reference else None
    problem_folder = (problem.reference or candidate).parent
    candidate_folders = (problem_folder, candidate.parent)
    loader.enter(candidate_folders)
    loaded = loader.load(candidate)
    custom_kernel = _required(loaded.module, "custom_kernel", CandidateError)
    if reference is None and not hasattr(loaded.module, "generate_input"):
        raise SetupError(
            f"nothing makes inputs for {candidate.name}. Put a reference.py with generate_input "
            "and ref_kernel beside it, or name one with --ref. To time it with no check, define "
            f"generate_input in {candidate.name}."
        )
    generate_input = _required(reference or loaded.module, "generate_input", SetupError)
    arguments = _generator_arguments(generate_input, shape)

    def make_inputs() -> Inputs:
        torch.manual_seed(shape.get("seed", DEFAULT_SEED))
        return (generate_input(**arguments),)

    check = getattr(reference, "check_implementation", None)
    return Subject(
        candidate=custom_kernel,
        reference=_required(reference, "ref_kernel", SetupError) if reference else None,
        make_inputs=make_inputs,
        tolerance=Tolerance(_tolerance(reference, "atol"), _tolerance(reference, "rtol")),
        verify=functools.partial(_complaint, check) if check else None,
        candidate_folders=candidate_folders,
        problem_folders=(problem_folder,),
        source_hash=loaded.source_hash,
        defines_triton_kernels=defines_kernels(loaded.local_modules),
    )


def _required(module: ModuleType, name: str, error: type[Exception]) -> Callable[..., Any]:
    function: Callable[..., Any] | None = getattr(module, name, None)
    if function is None or not callable(function):
        found = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise error(
            f"{module.__file__} must define a function {name}. "
            f"Its functions are: {', '.join(found) or 'none'}."
        )
    return function


def _generator_arguments(generate_input: Callable[..., Any], shape: Shape) -> Shape:
    signature = inspect.signature(generate_input)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    arguments = dict(shape)
    if (seed := signature.parameters.get("seed")) is not None:
        arguments.setdefault("seed", DEFAULT_SEED if seed.default is seed.empty else seed.default)
    elif not takes_any:
        arguments.pop("seed", None)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise SetupError(
            f"the shape {shape} does not fit generate_input({', '.join(signature.parameters)}): "
            f"{error}. Give each dimension in task.yml, in a shapes marker, or as --NAME=VALUE."
        ) from None
    return arguments


def _tolerance(reference: ModuleType | None, name: str) -> float | None:
    value = getattr(reference, name, None)
    if value is not None and not (isinstance(value, (int, float)) and value >= 0):
        raise SetupError(f"the reference's {name} must be a number from 0 up, not {value!r}.")
    return value


def _complaint(check: Callable[..., Any], inputs: Inputs, output: Any) -> str | None:
    """Tasks answer (passed, text), where a pass may have text, or text that is empty for a pass."""
    try:
        answer = check(*inputs, output)
    except AssertionError as failed:
        return str(failed) or "an assertion failed"
    if isinstance(answer, str):
        return answer or None
    passed, text = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, "")
    if getattr(passed, "shape", None) == ():
        passed = passed.item()
    if not isinstance(passed, bool):
        raise SetupError(
            f"check_implementation returned {answer!r:.200}. "
            "It must return (passed, message), or a message that is empty for a pass."
        )
    return None if passed else str(text) or "no reason given"
