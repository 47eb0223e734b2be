"""Which contract a candidate and its reference are written to. Nothing here runs their code.

`reference(**inputs)`, which writes its outputs in place. It serves solve and run_kernel.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_kernopt.backends.nvcc import signature, toolchain
from pytest_kernopt.core import cache, cpp_text
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import BuildOptions
from pytest_kernopt.core.sources import Outline, Sources, read_outline, read_sources
from pytest_kernopt.problems.request import required, takes_any_name
from pytest_kernopt.problems.shapes import Shape

_NAMES_SHOWN = 12

__tracebackhide__ = True


@dataclass(frozen=True)
class Format:
    # The module of this package that turns such files into a CaseSpec.
    module: str
    candidate_names: tuple[str, ...]
    reference_names: tuple[str, ...]
    description: str
    # From the candidate's path and the reference, the dimensions; None where they do not show.
    dimensions: Callable[[Path | None, Outline | None], list[str] | None]

    @property
    def has_model(self) -> bool:
        """Whether the reference is a class, and the dimensions are its file's constants."""
        return "Model" in self.reference_names


@dataclass(frozen=True)
class Detected:
    contract: Format
    dimensions: list[str] | None

    def check_dims(self, dims: Mapping[str, Any], shapes: Iterable[Shape]) -> None:
        """Refuse a dimension that the problem lacks: it may be a mistyped option."""
        known = self.dimensions
        if known is None:
            known = list(dict.fromkeys(name for shape in shapes for name in shape)) or list(dims)
        for name in dims:
            if name not in known:
                raise SetupError(
                    f"--{name} is neither an option nor a dimension of this problem. "
                    f"Its dimensions are: {', '.join(known) or 'none'}."
                )


def _generator_dimensions(candidate: Path | None, reference: Outline | None) -> list[str] | None:
    owner = reference or (read_outline(candidate) if candidate else None)
    return owner.parameters("generate_input") if owner else None


def _setup_dimensions(candidate: Path | None, reference: Outline | None) -> list[str] | None:
    return read_outline(candidate).parameters("setup") if candidate else None


def _model_dimensions(candidate: Path | None, reference: Outline | None) -> list[str] | None:
    owner = reference or (read_outline(candidate) if candidate else None)
    return owner.constants() if owner else []


def _solve_dimensions(candidate: Path | None, reference: Outline | None) -> list[str] | None:
    assert candidate is not None
    definitions = solve_definitions(candidate, read_sources(candidate))
    names = [each.name for declared in definitions for each in declared if each.looks_scalar]
    names += (reference.parameters("buffers") or []) if reference else []
    return list(filter(None, dict.fromkeys(names)))


_SOLVE = Format("solve", (), ("reference",), 'extern "C" void solve(...)', _solve_dimensions)
_PYTHON_CONTRACTS = (
    Format(
        "gpu_mode",
        ("custom_kernel",),
        ("generate_input", "ref_kernel"),
        "custom_kernel(data)",
        _generator_dimensions,
    ),
    Format(
        "run_kernel",
        ("setup", "run_kernel"),
        ("reference",),
        "setup(**dims) with run_kernel(**inputs)",
        _setup_dimensions,
    ),
    Format(
        "kernelbench",
        ("ModelNew",),
        ("Model", "get_inputs", "get_init_inputs"),
        "class ModelNew",
        _model_dimensions,
    ),
)
_LOOKED_FOR = (
    f"Looked for: {'; '.join(each.description for each in _PYTHON_CONTRACTS)}; "
    f"or, in a .cu file, {_SOLVE.description}"
)


def detect(candidate: Path | None, reference: Path | None) -> Detected:
    contracts = _PYTHON_CONTRACTS if candidate is None else candidate_formats(candidate)
    outline = read_outline(reference) if reference else None
    if outline is not None:
        fitting = tuple(each for each in contracts if outline.defines(*each.reference_names))
        if not fitting and not outline.is_open:
            wanted = "; or ".join(", ".join(each.reference_names) for each in contracts)
            whose = f" for {candidate.name}" if candidate else ""
            raise SetupError(
                f"{reference} is no reference{whose}. Looked for: {wanted}. "
                f"Found: {_listed(outline.definitions)}. Define those, or name another with --ref."
            )
        contracts = fitting or contracts
    return Detected(contracts[0], contracts[0].dimensions(candidate, outline))


def candidate_formats(path: Path) -> tuple[Format, ...]:
    """Those that the file may fit. Raises if there is none."""
    if not path.is_file():
        what = "is a folder" if path.is_dir() else "does not exist"
        raise SetupError(f"the kernel {path} {what}. Name a .py or .cu file.")
    if path.suffix == ".cu":
        solve_definitions(path, read_sources(path))
        return (_SOLVE,)
    if path.suffix != ".py":
        raise SetupError(f"the kernel {path} must be a .py or a .cu file. {_LOOKED_FOR}.")
    outline = read_outline(path)
    fitting = tuple(each for each in _PYTHON_CONTRACTS if outline.defines(*each.candidate_names))
    if not fitting and not outline.is_open:
        raise _fits_none(path, _listed(outline.definitions))
    return fitting or _PYTHON_CONTRACTS


def solve_definitions(path: Path, sources: Sources) -> list[tuple[signature.Declared, ...]]:
    code = "\n".join(map(cpp_text.code_of, sources.files.values()))
    definitions = signature.find_definitions(code)
    if not definitions:
        functions = re.findall(r"\b(?:void|int|cudaError_t)\s+(\w+)\s*\(", code)
        names = [f"{name} with no body" if name == "solve" else name for name in functions]
        raise _fits_none(path, _listed(names))
    if not re.search(r'\bextern\s*"C"', code):
        raise _fits_none(path, 'solve, with no extern "C"')
    if re.search(r"\b__global__\s+void\s+solve\b", code):
        raise _fits_none(path, "a __global__ solve, where a host function must launch the kernels")
    return definitions


def backend_of(path: Path, sources: Sources, asked: str | None) -> str:
    if path.suffix == ".cu" and asked == "triton":
        raise SetupError(f"--backend=triton does not fit {path}. Leave out --backend.")
    if asked is not None:
        return asked
    if sources.uses_cutlass:
        return "cutlass"
    if "triton" in sources.imports and path.suffix == ".py":
        return "triton"
    return "cuda" if path.suffix == ".cu" or sources.builds_extension else "torch"


def version_hash(path: Path, sources: Sources, options: BuildOptions) -> str:
    """One .cu file under other flags is another version of the candidate."""
    if path.suffix == ".cu" and (options.nvcc_flags or options.arch):
        linked = toolchain.hash_named_files(options.nvcc_flags)
        return cache.digest(sources.hash, options.nvcc_flags, options.arch, *linked)
    return sources.hash


def _fits_none(path: Path, found: str) -> SetupError:
    return SetupError(f"{path} fits no contract. {_LOOKED_FOR}. Found: {found}.")


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more or "no function or class"


def fits_a_format(path: Path) -> bool:
    try:
        candidate_formats(path)
    except SetupError:
        return False
    return True


def reference_function(module: ModuleType | None, shape: Shape) -> Callable[..., Any] | None:
    return None if module is None else by_name(module, "reference", shape)


def dont_care_function(module: ModuleType | None, shape: Shape) -> Callable[..., Any] | None:
    has_one = module is not None and callable(getattr(module, "dont_care", None))
    return by_name(module, "dont_care", shape) if module and has_one else None


def by_name(module: ModuleType, name: str, shape: Shape) -> Callable[..., Any]:
    """The module's function, given the inputs that it takes, and any dimensions that it names."""
    function = required(module, name)
    signature = inspect.signature(function)
    takes_all, takes = takes_any_name(signature), signature.parameters
    dimensions = {key: value for key, value in shape.items() if key in takes}
    needs = _needs(signature)

    def call(**inputs: Any) -> Any:
        given = {**dimensions, **{key: inputs[key] for key in inputs if takes_all or key in takes}}
        if not needs <= given.keys():
            check_names(module, name, given, inputs)
        return function(**given)

    return call


def check_names(module: ModuleType, name: str, given: Iterable[str], inputs: Iterable[str]) -> None:
    if missing := _needs(inspect.signature(required(module, name))) - set(given):
        raise SetupError(
            f"{name} in {module.__file__} needs {', '.join(sorted(missing))}, and the "
            f"candidate's inputs are {', '.join(inputs) or 'none'}. Use the same names in both."
        )


def _needs(signature: inspect.Signature) -> set[str]:
    return {
        key
        for key, each in signature.parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
