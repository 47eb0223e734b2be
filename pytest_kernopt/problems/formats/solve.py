"""The format with `extern "C" void solve(...)` in a .cu file, against reference(**inputs)."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from pytest_kernopt.backends.device import seed_torch
from pytest_kernopt.backends.languages import backend_of
from pytest_kernopt.backends.nvcc import signature, toolchain
from pytest_kernopt.backends.nvcc.build import build
from pytest_kernopt.backends.nvcc.library import Solve, check_links
from pytest_kernopt.backends.nvcc.signature import Parameter
from pytest_kernopt.core import cpp_text
from pytest_kernopt.core.errors import NeedsGpu, SetupError
from pytest_kernopt.core.records import Build
from pytest_kernopt.core.sources import Outline, Sources, read_sources
from pytest_kernopt.harness.spec import CaseSpec, Inputs
from pytest_kernopt.problems import format

if TYPE_CHECKING:
    from pytest_kernopt.problems.request import Request


@dataclass(frozen=True)
class _Compiled:
    solve: Callable[..., None]
    parameters: tuple[Parameter, ...]
    build: Build
    source_hash: str


class SolveFormat(format.Format):
    name = "solve"
    order = 40
    suffix = ".cu"
    reference_names = ("reference",)
    description = 'in a .cu file, extern "C" void solve(...)'

    def why_not_candidate(self, path: Path) -> str | None:
        code = _code_of(read_sources(path))
        if not signature.find_definitions(code):
            functions = re.findall(r"\b(?:void|int|cudaError_t)\s+(\w+)\s*\(", code)
            names = [f"{name} with no body" if name == "solve" else name for name in functions]
            return format.listed(names)
        if not re.search(r'\bextern\s*"C"', code):
            return 'solve, with no extern "C"'
        if re.search(r"\b__global__\s+void\s+solve\b", code):
            return "a __global__ solve, where a host function must launch the kernels"
        return None

    def dimensions(self, candidate: Path | None, reference: Outline | None) -> list[str] | None:
        assert candidate is not None
        definitions = signature.find_definitions(_code_of(read_sources(candidate)))
        declared = (parameter for definition in definitions for parameter in definition)
        names = [parameter.name for parameter in declared if parameter.looks_scalar]
        if reference:
            names += reference.parameters("buffers") or []
        return list(filter(None, dict.fromkeys(names)))

    def load(self, request: Request) -> CaseSpec:
        from pytest_kernopt.backends.torch import memory
        from pytest_kernopt.problems import buffers

        reference = request.load_reference()
        compiled = request.runtime.load_once(request.candidate, lambda: _compile(request))
        parameters, device = compiled.parameters, request.runtime.device.kind
        outputs = tuple(parameter.name for parameter in parameters if parameter.is_output)
        if reference is not None and not outputs:
            raise SetupError(
                f"solve in {request.candidate.name} has no output, so nothing would be checked. "
                "An output is a pointer that is not to const."
            )
        scalars = _scalars(request, parameters)
        names = [parameter.name for parameter in parameters if parameter.dtype != signature.STREAM]
        if reference is not None:  # This is checked now, since with no GPU it is never called.
            format.check_names(reference, "reference", [*names, *request.shape], names)
        sizes = (value for name, value in scalars.items() if type(value) is int and name != "seed")
        elements = request.settings.ptr_size or buffers.default_elements(sizes)

        def make_inputs(number: int) -> Inputs:
            seed_torch(request.seed + number)
            declared = {}
            if reference is not None and hasattr(reference, "buffers"):
                dimensions = {**request.shape, "seed": request.seed + number}
                declared = format.called_by_keyword(reference, "buffers", dimensions)(**scalars)
            planned = buffers.plan(parameters, declared, elements)
            nbytes = sum(buffer.nbytes for buffer in planned.values())
            if device != "cuda":
                memory.check_plausible(nbytes)
                compiled.solve()  # This raises the reason to skip.
            memory.check_room(nbytes, device)
            values = scalars | {name: buffer.make(device) for name, buffer in planned.items()}
            return Inputs(kwargs={name: values[name] for name in names}, outputs=outputs)

        return CaseSpec(
            candidate=compiled.solve,
            reference=format.reference_function(reference, request.shape),
            make_inputs=make_inputs,
            tolerance=format.declared_tolerance(reference),
            baselines=format.baselines_by_keyword(reference, request.shape),
            dont_care=format.dont_care_function(reference, request.shape),
            source_hash=compiled.source_hash,
            build=compiled.build,
        )


def _code_of(sources: Sources) -> str:
    return "\n".join(map(cpp_text.code_of, sources.files.values()))


def _compile(request: Request) -> _Compiled:
    path, options, device = request.candidate, request.settings.build, request.runtime.device
    sources = read_sources(path)
    backend_of(path, sources, options.backend)
    definitions = signature.find_definitions(_code_of(sources))
    arch = toolchain.choose_arch(options.arch, device)
    with request.runtime.compiling():
        built = build(path, sources, options, arch)
    parameters = signature.resolve(path.name, definitions, built.solve_type)

    def cannot_run(*args: Any, **kwargs: Any) -> NoReturn:
        raise NeedsGpu(f"{path.name} compiles for {arch}, but only a GPU can run it")

    solve: Callable[..., None] = cannot_run
    if device.kind == "cuda":
        solve = Solve(path.name, built.library, parameters, request.runtime.native)
    else:
        check_links(path.name, built.library)
    return _Compiled(solve, parameters, built.build, toolchain.version_hash(path, sources, options))


def _scalars(request: Request, parameters: Sequence[Parameter]) -> dict[str, Any]:
    shape, where = {**request.shape, "seed": request.seed}, f"solve in {request.candidate.name}"
    scalars = [parameter for parameter in parameters if parameter.is_scalar]
    if missing := [scalar.name for scalar in scalars if scalar.name not in shape]:
        raise SetupError(f"{where} needs {', '.join(missing)}. {format.HOW_TO_GIVE_DIMENSIONS}")
    return {scalar.name: _scalar(where, scalar, shape[scalar.name]) for scalar in scalars}


def _scalar(where: str, parameter: Parameter, value: Any) -> Any:
    """Return a dimension in its parameter's type. ctypes would silently wrap one out of range."""
    import torch

    dtype = getattr(torch, parameter.dtype)
    if dtype == torch.bool:
        kind: type = bool
        least, most = 0.0, 1.0
    else:
        kind = float if dtype.is_floating_point else int
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        least, most = limits.min, limits.max
    is_in_range = isinstance(value, (int, float)) and least <= value <= most
    if is_in_range and (kind is float or kind(value) == value):
        return kind(value)
    raise SetupError(
        f"{parameter.name} is {value!r:.60}, which the {parameter.dtype} parameter of {where} "
        "cannot hold. Correct the value, or the parameter's type."
    )
