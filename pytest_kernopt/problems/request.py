"""Importing a candidate and its reference for a format, and for the `reference` fixture."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from pytest_kernopt.backends.device import seed_torch, seeding_python_and_numpy
from pytest_kernopt.backends.torch import flags
from pytest_kernopt.core import errors
from pytest_kernopt.core.settings import DEFAULT_SEED, Settings, is_gradient
from pytest_kernopt.core.sources import package_root, read_source, read_sources, unbound_names
from pytest_kernopt.harness.check import Check, Violation
from pytest_kernopt.harness.loading import Loaded, Loader, variant_of
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.harness.spec import CaseSpec, Inputs
from pytest_kernopt.problems.format import Format, declared_baselines, declared_tolerance
from pytest_kernopt.problems.problem import Problem
from pytest_kernopt.problems.shapes import Shape, without_seed


@dataclass
class Request:
    """What `Format.load` gets: a candidate and its problem, on one shape.

    `dimensions`, `device`, `load_candidate`, `load_reference` and `case` are public.
    """

    runtime: Runtime
    settings: Settings
    checks: Sequence[Check]
    candidate: Path
    problem: Problem
    shape: Shape
    _reference: Loaded | None = field(default=None, init=False)
    _candidate: Loaded | None = field(default=None, init=False)
    # These are the file to import and its folder, if the candidate only holds its code.
    _unpacked: tuple[Path, Path] | None = field(default=None, init=False)
    _violations: list[Violation] = field(default_factory=list, init=False)

    @property
    def dimensions(self) -> dict[str, Any]:
        """The shape's dimensions by name, without its seed."""
        return without_seed(self.shape)

    @property
    def device(self) -> torch.device:
        """The device to make tensors on, which is the GPU, or the CPU if there is none."""
        return torch.device(self.runtime.device.kind)

    def load_reference(self, constants: Mapping[str, object] | None = None) -> ModuleType | None:
        """Import the reference's file, before the candidate's. Return None if there is none.

        Args:
            constants: Values that take the place of the file's own top-level names.
        """
        if self.problem.reference is None:
            return None
        self._reference = load_reference(self.runtime.loader, self.problem, constants)
        return self._reference.module

    def load_candidate(self, constants: Mapping[str, object] | None = None) -> ModuleType:
        """Import the candidate's file, and return it as a module.

        Args:
            constants: Values that take the place of the file's own top-level names.
        """
        return self._load_candidate(constants, {})

    def load_inheriting(self, constants: Mapping[str, object]) -> ModuleType:
        """Import the candidate, with the reference's value for each name that it does not bind."""
        theirs = vars(self._reference.module) if self._reference else {}
        wanted = unbound_names(read_source(self.candidate)) & theirs.keys()
        return self._load_candidate(constants, {name: theirs[name] for name in sorted(wanted)})

    def load_unpacked(self, file: Path, folder: Path) -> ModuleType:
        """Import a file that the candidate holds, which lies in a folder with the others."""
        self._unpacked = file, folder
        return self._load_candidate(None, {})

    def _load_candidate(
        self, constants: Mapping[str, object] | None, inherited: Mapping[str, object]
    ) -> ModuleType:
        problem_modules = self._problem_modules()
        if original := self.settings.original:  # A conftest.py may have imported its helpers.
            self.runtime.loader.keep_apart((package_root(original), original.parent))
        self.runtime.loader.pass_over_copies(self.candidate.parent, problem_modules)
        self.runtime.loader.enter(self._candidate_places())
        load = functools.partial(self._import_candidate, problem_modules, constants, inherited)
        variant = variant_of(constants, inherited)
        self._candidate, violations = self.runtime.load_once(self.candidate, load, variant)
        self._violations = list(violations)
        return self._candidate.module

    def case(
        self,
        candidate: Callable[..., Any],
        reference: Callable[..., Any] | None = None,
        *,
        inputs: Callable[[], Any],
    ) -> CaseSpec:
        """Return what `Format.load` must return. The reference's `atol` and `rtol` apply.

        Args:
            candidate: The function under test.
            reference: The trusted function, which takes the same arguments.
            inputs: Returns the arguments: a tuple or a list of them, or a single one. torch is
                seeded before each call, with the shape's seed or another.
        """

        def make_inputs(number: int) -> Inputs:
            seed_torch(self.seed + number)
            return Inputs.of(inputs())

        tolerance = declared_tolerance(self._reference.module if self._reference else None)
        return CaseSpec.of_functions(candidate, reference, make_inputs, tolerance)

    @property
    def seed(self) -> int:
        seed = self.shape.get("seed", DEFAULT_SEED)
        if not isinstance(seed, int) or abs(seed) >= 2**63:
            raise errors.SetupError(f"the seed is {seed!r}; it must be a whole number below 2**63.")
        return seed

    @property
    def reference_flags(self) -> Mapping[str, Any]:
        return self._reference.flags if self._reference else {}

    @property
    def candidate_flags(self) -> Mapping[str, Any]:
        return self._candidate.flags if self._candidate else {}

    def spec(self, format: Format) -> CaseSpec:
        """Have a format load the files, and add to its `CaseSpec` what every format shares."""
        try:
            spec = format.load(self)
        except Exception as error:
            files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
            if format.order or str(self.candidate) in files:
                raise
            # Another package's format has failed outside the candidate's code.
            with errors.problem_at_fault(f"the format {format.name}"):
                raise
        if not isinstance(spec, CaseSpec):
            raise errors.SetupError(
                f"load of the format {format.name} must return request.case(...)."
            )

        def make_inputs(number: int) -> Inputs:
            with seeding_python_and_numpy(self.seed + number):
                return spec.make_inputs(number)

        declared = vars(self._reference.module) if self._reference else {}
        return dataclasses.replace(
            spec,
            make_inputs=make_inputs,
            candidate_places=self._candidate_places(),
            problem_places=_places_of(self.runtime.loader, self.problem)
            or self._candidate_places(),
            source_hash=spec.source_hash
            or (self._candidate.source_hash if self._candidate else None),
            in_place=_declared_in_place(declared.get("in_place", ())),
            dont_care=spec.dont_care or declared.get("dont_care"),
            compare=_declared_compare(declared.get("compare")),
            baselines=spec.baselines
            or declared_baselines(self._reference.module if self._reference else None),
            flops=_declared_count(declared.get("flops")),
            bytes=_declared_count(declared.get("bytes")),
            shape=self.shape,
            reshape=lambda shape: dataclasses.replace(self, shape=shape).spec(format),
            candidate_modules=self._candidate.local_modules if self._candidate else (),
            problem_modules=self._problem_modules(),
            problem_flags={**self.reference_flags, **spec.problem_flags},
            candidate_flags={**self.candidate_flags, **spec.candidate_flags},
            load_violations=tuple(self._violations),
        )

    @contextlib.contextmanager
    def watched(self, problem_modules: tuple[ModuleType, ...] = ()) -> Iterator[None]:
        """Enter this around the candidate's own set-up. What a check finds fails its first call."""
        try:
            with contextlib.ExitStack() as watches:
                for check in self.checks:
                    watches.enter_context(check.around_loading(problem_modules))
                yield
        except Violation as violation:
            # A case keeps it for long, and its traceback would keep the frames.
            self._violations.append(violation.with_traceback(None))

    def _import_candidate(
        self,
        problem_modules: tuple[ModuleType, ...],
        constants: Mapping[str, object] | None,
        inherited: Mapping[str, object],
    ) -> tuple[Loaded, tuple[Violation, ...]]:
        file = self._unpacked[0] if self._unpacked else self.candidate
        if read_sources(self.candidate).builds_extension:
            self.runtime.extensions.prepare_for(file)
        try:
            with self.watched(problem_modules):
                loaded = self.runtime.loader.load(file, constants, inherited)
        except SyntaxError as error:
            raise errors.BuildFailed(errors.describe_syntax_error(error)) from None
        return loaded, tuple(self._violations)

    def _problem_modules(self) -> tuple[ModuleType, ...]:
        loaded = (self._reference.module, *self._reference.local_modules) if self._reference else ()
        listed = (sys.modules.get(name) for name in self.problem.task.modules)
        return (*loaded, *filter(None, listed))

    def _candidate_places(self) -> tuple[Path, ...]:
        own = package_root(self.candidate), self.candidate.parent
        if self._unpacked:
            own = self._unpacked[1].parent, self._unpacked[1]
        return (*_places_of(self.runtime.loader, self.problem), *own)


def load_reference(
    loader: Loader, problem: Problem, constants: Mapping[str, object] | None = None
) -> Loaded:
    """Import a problem's reference. What goes wrong is the problem's fault."""
    assert problem.reference is not None
    loader.enter(_places_of(loader, problem))
    with errors.problem_at_fault(f"loading {problem.reference.name}"):
        return loader.load(problem.reference_code(), constants)


def _places_of(loader: Loader, problem: Problem) -> tuple[Path, ...]:
    """Return where the problem's imports are looked up, and tell the loader of its task."""
    folders = (problem.reference.parent,) if problem.reference else ()
    if problem.task_file is None or not problem.task.modules:
        return folders
    loader.add_task(problem.task_file, problem.task.modules)
    return (*folders, problem.task_file)


def _declared_in_place(value: object) -> object:
    """Return the reference's `in_place` if it lists inputs. A flag of that name is ignored."""
    return value if isinstance(value, (str, list, tuple, set)) else ()


def _declared_count(value: object) -> object:
    """Return the reference's `flops` or `bytes` if it is a function. A variable is ignored."""
    return value if callable(value) and not isinstance(value, type) else None


def _declared_compare(value: object) -> Any:
    """Return the reference's `compare` if it begins as one must. A helper of that name does not."""
    if isinstance(value, dict) and any(map(is_gradient, value)):
        return value
    if not inspect.isfunction(value):
        return None
    names = list(inspect.signature(value).parameters)
    return value if names[:2] == ["actual", "expected"] and len(names) > 2 else None


class Reference:
    """The `reference` fixture.

    Calling it calls `ref_kernel`, `reference` or a `Model`. Its attributes are its module's.
    """

    def __init__(self, runtime: Runtime, problem: Problem, format: Format, shape: Shape) -> None:
        constants = format.reference_constants(problem.reference, shape)
        self._path = problem.reference
        self._function_in = functools.partial(format.reference_function, runtime, shape=shape)
        self._enter = functools.partial(load_reference, runtime.loader, problem, constants)
        self._function: Callable[..., Any] | None = None
        self._enter()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        loaded = self._enter()
        if self._function is None:
            self._function = self._function_in(loaded.module)
        with flags.set_to({**flags.pinned(), **loaded.flags}):
            return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._enter().module, name)

    def __repr__(self) -> str:
        return f"<reference {self._path}>"
