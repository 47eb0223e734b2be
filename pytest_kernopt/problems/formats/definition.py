"""The format of SOL-ExecBench and FlashInfer-Bench: a solution, against a definition's JSON."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pytest_kernopt.backends.device import seed_torch
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.core.solutions import read_solution
from pytest_kernopt.core.sources import read_outline, read_source, read_sources
from pytest_kernopt.harness.spec import CaseSpec, Inputs
from pytest_kernopt.problems import format
from pytest_kernopt.problems.definitions.schema import POSITION, Definition, read_problem

if TYPE_CHECKING:
    from pytest_kernopt.problems.request import Request


class Defined(format.ProblemsOwnFormat):
    name = "definition"
    order = 50
    reference_names = ("run",)
    description = "a solution to a definition"

    def is_format_of(self, reference: Path) -> bool:
        return reference.suffix == ".json"

    def check_candidate(self, path: Path, reference: Path) -> None:
        if path.suffix == ".json":
            solved, name = read_solution(path).definition, read_problem(reference).definition.name
            if solved != name:
                raise SetupError(
                    f"{path} has the `definition` {solved!r:.100}, and {reference} is "
                    f"{name!r:.100}. Name its own with --ref."
                )
        elif path.suffix == ".py":
            if not (outline := read_outline(path)).defines("run") and not outline.is_open:
                raise SetupError(
                    f"{path} {format.FITS_NONE}. A solution to {reference.name} defines run. "
                    f"Found: {format.listed(outline.definitions)}."
                )
        elif path.suffix != ".cu" or b"PYBIND11_MODULE" not in read_source(path):
            raise SetupError(
                f"{path} {format.FITS_NONE}. A solution to {reference.name} is a JSON file, a .py "
                "file with run, or a .cu file that binds run in a PYBIND11_MODULE."
            )

    def dimensions_of(self, reference: Path) -> list[str]:
        return [*read_problem(reference).variables, POSITION]

    def load(self, request: Request) -> CaseSpec:
        from pytest_kernopt.problems.definitions.inputs import WorkloadInputs
        from pytest_kernopt.problems.definitions.tolerance import BenchmarksCheck
        from pytest_kernopt.problems.solutions import load_entry_point

        assert request.problem.reference is not None
        problem = read_problem(request.problem.reference)
        definition, workload = problem.definition, problem.workload_for(request.shape)
        module = request.load_reference()
        assert module is not None
        run, generator = _function(module, "run", problem.path), definition.custom_inputs_entrypoint
        custom = _function(module, generator, problem.path) if generator else None
        inputs = WorkloadInputs(problem, workload, request.device, custom)
        entry, count = load_entry_point(request, definition), len(definition.inputs)

        def candidate(*args: Any) -> Any:
            returned = entry.function(*args)
            return _by_name(args[count:] if entry.takes_outputs else returned, definition, request)

        def reference(*args: Any) -> Any:
            return _by_name(run(*args[:count]), definition, request)

        def make_inputs(number: int) -> Inputs:
            seed_torch(request.seed + number)
            outputs = inputs.outputs() if entry.takes_outputs else ()
            return Inputs((*inputs.make(is_first=not number), *outputs))

        _name_parameters(reference, [*definition.inputs, *definition.outputs])
        check = BenchmarksCheck(problem, workload)
        return CaseSpec(
            candidate=candidate,
            reference=reference,
            make_inputs=make_inputs,
            tolerance=Tolerance(),
            verify=check,
            verify_name="the workload's tolerance",
            facts=check.facts,
            warns_of_constant_inputs=custom is not None,
            forbids_new_threads=not problem.is_flashinfers,
            source_hash=read_sources(request.candidate).hash,
            notes=tuple(
                f"SOL-ExecBench fills {name} with one value, and would pass a kernel that ignores "
                "it. Here the other seeds draw it"
                for name in inputs.constant_parameters
            ),
        )


def _function(module: ModuleType, name: str, path: Path) -> Callable[..., Any]:
    if not callable(function := getattr(module, name, None)):
        raise SetupError(f"{path}: `reference` defines no function {name!r:.60}. Add it.")
    found: Callable[..., Any] = function
    return found


def _name_parameters(function: Any, names: Iterable[str]) -> None:
    """Give a function's arguments the names that failures call them."""
    usable = (f"{name}_" if keyword.iskeyword(name) else name for name in names)
    kind = inspect.Parameter.POSITIONAL_ONLY
    function.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in usable])


def _by_name(returned: Any, definition: Definition, request: Request) -> Any:
    """Return a result as one tensor, or a dict of several. Any other form stays as it is."""
    import torch

    from pytest_kernopt.problems.definitions.inputs import dtype_of

    outputs = definition.outputs
    if isinstance(returned, dict) and outputs.keys() <= returned.keys():
        values = [returned[name] for name in outputs]
    else:
        values = list(returned) if isinstance(returned, (tuple, list)) else [returned]
    if len(values) != len(outputs):
        return returned
    named = {
        name: torch.tensor(value, dtype=dtype_of(spec), device=request.device)
        if isinstance(value, (int, float))
        else value
        for (name, spec), value in zip(outputs.items(), values, strict=True)
    }
    return named if len(named) > 1 else named.popitem()[1]
