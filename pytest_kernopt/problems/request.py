"""What a contract is asked to make a CaseSpec of, and the steps that all contracts share.

The `reference` fixture.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_kernopt.backends.torch import flags
from pytest_kernopt.core.errors import (
    BuildFailed,
    CandidateError,
    SetupError,
    describe_syntax_error,
    problem_at_fault,
)
from pytest_kernopt.core.settings import DEFAULT_SEED, OtherVersion, Settings, Tolerance
from pytest_kernopt.core.sources import package_root, read_sources
from pytest_kernopt.harness.checks import tampering
from pytest_kernopt.harness.loading import Loaded, Loader
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.harness.spec import CaseSpec
from pytest_kernopt.problems.format import Format, detect
from pytest_kernopt.problems.formats import kernelbench
from pytest_kernopt.problems.problem import Problem
from pytest_kernopt.problems.shapes import Shape

__tracebackhide__ = True

HOW_TO_GIVE_DIMENSIONS = "Give each dimension in task.yml, in a shapes marker, or as --NAME=VALUE."


@dataclass(frozen=True)
class Request:
    runtime: Runtime
    settings: Settings
    candidate: Path
    problem: Problem
    shape: Shape
    _references: list[Loaded] = field(default_factory=list, init=False)

    @property
    def seed(self) -> int:
        seed = self.shape.get("seed", DEFAULT_SEED)
        if not isinstance(seed, int) or abs(seed) >= 2**63:
            raise SetupError(f"the seed is {seed!r}; it must be a whole number below 2**63.")
        return seed

    @property
    def reference_flags(self) -> Mapping[str, Any]:
        return self._references[-1].flags if self._references else {}

    def spec(self, contract: Format) -> CaseSpec:
        module = importlib.import_module(f"{__package__}.formats.{contract.module}")
        spec: CaseSpec = module.load_spec(self)
        problem_places = self.runtime.loader.places_of(self.problem)
        reference = self._references[-1] if self._references else None
        declared = vars(reference.module) if reference else {}
        return dataclasses.replace(
            spec,
            candidate_places=self._candidate_places(),
            problem_places=problem_places or self._candidate_places(),
            in_place=_declared_in_place(declared.get("in_place", ())),
            dont_care=spec.dont_care or declared.get("dont_care"),
            shape=self.shape,
            reshape=lambda shape: dataclasses.replace(self, shape=shape).spec(contract),
            problem_modules=self._problem_modules(),
            problem_flags={**self.reference_flags, **spec.problem_flags},
        )

    def other_version_spec(self, other_version: OtherVersion) -> CaseSpec:
        settings = dataclasses.replace(self.settings, build=other_version.build)
        request = dataclasses.replace(self, settings=settings, candidate=other_version.path)
        return request.spec(detect(other_version.path, self.problem.reference).contract)

    def load_reference(self, constants: Mapping[str, object] | None = None) -> ModuleType | None:
        if self.problem.reference is None:
            return None
        self._references.append(load_reference(self.runtime.loader, self.problem, constants))
        return self._references[-1].module

    def load_candidate(self, constants: Mapping[str, object] | None = None) -> PythonCandidate:
        problem_modules = self._problem_modules()
        if original := self.settings.original:  # A conftest.py may have imported its helpers.
            self.runtime.loader.keep_apart((package_root(original), original.parent))
        self.runtime.loader.enter(self._candidate_places())
        return self.runtime.once(
            self.candidate,
            lambda: self._import_candidate(problem_modules, constants),
            repr(constants or {}),
        )

    def undoing_tampering(
        self, problem_modules: tuple[ModuleType, ...] = ()
    ) -> AbstractContextManager[list[str]]:
        return tampering.undone(problem_modules, "tampering" in self.settings.checks)

    def _import_candidate(
        self, problem_modules: tuple[ModuleType, ...], constants: Mapping[str, object] | None
    ) -> PythonCandidate:
        if read_sources(self.candidate).builds_extension:
            self.runtime.extensions.prepare_for(self.candidate)
        try:
            with self.undoing_tampering(problem_modules) as replaced:
                loaded = self.runtime.loader.load(self.candidate, constants)
        except SyntaxError as error:
            raise BuildFailed(describe_syntax_error(error)) from None
        return PythonCandidate(loaded, tuple(replaced))

    def _problem_modules(self) -> tuple[ModuleType, ...]:
        loaded = [m for each in self._references for m in (each.module, *each.local_modules)]
        listed = (sys.modules.get(name) for name in self.problem.task.modules)
        return (*loaded, *filter(None, listed))

    def _candidate_places(self) -> tuple[Path, ...]:
        own = package_root(self.candidate), self.candidate.parent
        return (*self.runtime.loader.places_of(self.problem), *own)


class PythonCandidate:
    def __init__(self, loaded: Loaded, replaced: tuple[str, ...]) -> None:
        self._replaced = replaced
        self.module = loaded.module
        self.flags = loaded.flags
        self._loaded = loaded

    def required(self, name: str) -> Callable[..., Any]:
        return required(self.module, name, CandidateError)

    def described(self, spec: CaseSpec) -> CaseSpec:
        return dataclasses.replace(
            spec,
            source_hash=self._loaded.source_hash,
            candidate_modules=tuple(self._loaded.local_modules),
            candidate_flags={**self.flags, **spec.candidate_flags},
            replaced=(*self._replaced, *spec.replaced),
        )


def load_reference(
    loader: Loader, problem: Problem, constants: Mapping[str, object] | None = None
) -> Loaded:
    assert problem.reference is not None
    loader.enter(loader.places_of(problem))
    with problem_at_fault(f"loading {problem.reference.name}"):
        return loader.load(problem.reference, constants)


def required(
    module: ModuleType, name: str, error: type[Exception] = SetupError
) -> Callable[..., Any]:
    function: Callable[..., Any] | None = getattr(module, name, None)
    if function is None or not callable(function):
        found = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise error(
            f"{module.__file__} must define {name}. "
            f"Its functions are: {', '.join(found) or 'none'}."
        )
    return function


def declared_tolerance(reference: ModuleType | None) -> Tolerance:
    values = {name: getattr(reference, name, None) for name in ("atol", "rtol")}
    for name, value in values.items():
        if value is not None and not (isinstance(value, (int, float)) and value >= 0):
            raise SetupError(f"the reference's {name} must be a number from 0 up, not {value!r}.")
    return Tolerance(**values)


def _declared_in_place(value: object) -> object:
    """A flag of that name is the file's own business."""
    return value if isinstance(value, (str, list, tuple, set)) else ()


def with_seed_moved(arguments: Shape, by: int) -> Shape:
    has_seed = type(arguments.get("seed")) is int
    return {**arguments, "seed": arguments["seed"] + by} if has_seed else arguments


def takes_any_name(signature: inspect.Signature) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())


def shape_arguments(name: str, function: Callable[..., Any], shape: Shape) -> Shape:
    """The shape as the arguments of a function that makes inputs, with a seed if it takes one."""
    signature = inspect.signature(function)
    arguments = dict(shape)
    if (seed := signature.parameters.get("seed")) is not None:
        has_own = seed.default is not seed.empty and seed.default is not None
        arguments.setdefault("seed", seed.default if has_own else DEFAULT_SEED)
    elif not takes_any_name(signature):
        arguments.pop("seed", None)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise SetupError(
            f"the shape {shape} does not fit {name}({', '.join(signature.parameters)}): "
            f"{error}. {HOW_TO_GIVE_DIMENSIONS}"
        ) from None
    return arguments


class Reference:
    """Calling it calls `ref_kernel`, `reference` or a `Model`. Attributes are its module's."""

    def __init__(self, runtime: Runtime, problem: Problem, contract: Format, shape: Shape) -> None:
        constants = kernelbench.constants_in(problem.reference, shape) if contract.has_model else {}
        self._runtime = runtime
        self._path = problem.reference
        self._contract = contract
        self._seed = shape.get("seed", DEFAULT_SEED)
        self._enter = functools.partial(load_reference, runtime.loader, problem, constants)
        self._function: Callable[..., Any] | None = None
        self._enter()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        loaded = self._enter()
        module = loaded.module
        if self._function is None:
            if self._contract.has_model:
                model = kernelbench.reference_model(self._runtime, module, self._seed)
                self._function = kernelbench.forward(model)
            else:
                self._function = required(module, self._contract.reference_names[-1])
        with flags.set_to({**flags.pinned(), **loaded.flags}):
            return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._enter().module, name)

    def __repr__(self) -> str:
        return f"<reference {self._path}>"
