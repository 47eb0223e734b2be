"""Importing a solution's Python files, or building its C++ files, for their entry point."""

import importlib
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pytest_kernopt.backends.nvcc import toolchain
from pytest_kernopt.core import cache
from pytest_kernopt.core.errors import BuildFailed, CandidateError, NeedsGpu, SetupError
from pytest_kernopt.core.solutions import BuildSpec, CompileOptions, Solution, read_solution
from pytest_kernopt.core.sources import files_of_solution, read_sources
from pytest_kernopt.problems.definitions.schema import Definition, unpacked
from pytest_kernopt.problems.format import required
from pytest_kernopt.problems.request import Request

_HOST_SUFFIXES = (".cpp", ".cc", ".cxx", ".c")
_LIBRARIES = ("cublas", "cublasLt", "cudnn")


class EntryPoint(NamedTuple):
    """A solution's function, and whether the outputs follow its inputs as arguments."""

    function: Callable[..., Any]
    takes_outputs: bool


def load_entry_point(request: Request, definition: Definition) -> EntryPoint:
    """Load a solution's JSON, or a plain file with `run`, whose parameters show its style."""
    path = request.candidate
    if path.suffix == ".json":
        solution = read_solution(path)
        return EntryPoint(
            _load_solution(request, solution), solution.spec.destination_passing_style
        )
    if path.suffix == ".py":
        function = required(request.load_candidate(), "run", CandidateError)
    else:
        function = _built(request, BuildSpec(f"{path.name}::run"), path.parent, [path])
    count = len(definition.inputs) + len(definition.outputs)
    return EntryPoint(function, _count_parameters(function) == count)


def _load_solution(request: Request, solution: Solution) -> Callable[..., Any]:
    spec, files = solution.spec, files_of_solution(request.candidate, solution)
    if not spec.is_python:
        folder = unpacked(files)
        return _built(request, spec, folder, [folder / name for name in files])
    # FlashInfer-Bench imports the files as a package, and SOL-ExecBench from their folder.
    packages = {str(one / "__init__.py"): b"" for one in Path(spec.file).parents}
    folder = unpacked(packages | files, f"solution_{cache.digest(files)}")
    return required(
        request.load_unpacked(folder / spec.file, folder), spec.function, CandidateError
    )


def _built(
    request: Request, spec: BuildSpec, folder: Path, files: list[Path]
) -> Callable[..., Any]:
    runtime, sources = request.runtime, read_sources(request.candidate)
    host = [str(file) for file in files if file.suffix in _HOST_SUFFIXES]
    cuda = [str(file) for file in files if file.suffix == ".cu"]
    if not host and not cuda:
        raise SetupError(f"{request.candidate} has no .cpp or .cu file in `sources`. Add one.")
    if cuda and runtime.device.kind != "cuda":
        raise NeedsGpu(f"{request.candidate.name} is built only where there is a GPU")
    options = spec.compile_options or CompileOptions((), (), ())
    cuda_flags = [*options.cuda_cflags, *request.settings.build.nvcc_flags]
    if cuda and not any("-gencode" in flag or "-arch" in flag for flag in cuda_flags):
        arch = toolchain.choose_arch(request.settings.build.arch, runtime.device)
        cuda_flags.append(f"-gencode=arch=compute_{arch[3:]},code={arch}")
    includes = [folder, *(toolchain.find_cutlass() if sources.uses_cutlass else ())]
    needed = {name.lower() for name in spec.dependencies}
    libraries = [f"-l{name}" for name in _LIBRARIES if spec.language and name.lower() in needed]
    common: dict[str, Any] = {
        "name": f"solution_{cache.digest(sources.hash, cuda_flags)}",
        "extra_cflags": list(options.cflags),
        "extra_cuda_cflags": cuda_flags,
        "extra_ldflags": [*options.ld_flags, *libraries],
        "extra_include_paths": list(map(str, includes)),
    }

    def build() -> Any:
        if spec.uses_tvm_ffi:
            return _with_tvm_ffi(request, host, cuda, common)
        runtime.extensions.prepare_for(folder / spec.file)
        builder = importlib.import_module("torch.utils.cpp_extension")
        return builder.load(sources=[*host, *cuda], **common)

    module = runtime.load_once(request.candidate, build)
    if (function := getattr(module, spec.function, None)) is None:
        raise BuildFailed(
            f"{request.candidate.name} builds, and exports no {spec.function}. Bind it."
        )
    entry: Callable[..., Any] = function
    return entry


def _with_tvm_ffi(
    request: Request, host: list[str], cuda: list[str], common: dict[str, Any]
) -> Any:
    try:
        builder: ModuleType = importlib.import_module("tvm_ffi.cpp")
    except ImportError:
        raise SetupError(
            f"{request.candidate.name} binds through tvm-ffi: pip install apache-tvm-ffi"
        ) from None
    folder = cache.entry(cache.EXTENSIONS, cache.digest(common, host, cuda))
    try:
        with request.runtime.compiling():
            return builder.load(
                cpp_files=host, cuda_files=cuda, build_directory=os.fspath(folder), **common
            )
    except RuntimeError as error:
        raise BuildFailed(str(error)) from None


def _count_parameters(function: Callable[..., Any]) -> int:
    """Count the parameters that have no default. pybind11 lists them only in a docstring."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return len(re.findall(r"\w: ", (function.__doc__ or "").partition("\n")[0]))
    return sum(
        one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters
    )
