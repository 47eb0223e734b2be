"""A solution's JSON file, in the dialects of SOL-ExecBench and FlashInfer-Bench."""

from pathlib import Path, PurePath
from typing import Annotated, Literal

import msgspec

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import parse_json, path_within, read_text

MAX_BYTES = 16 << 20


class SourceFile(msgspec.Struct):
    """One file of a solution. With no content, it lies beside the JSON."""

    path: str
    content: str | None = None


class CompileOptions(msgspec.Struct):
    """The flags of a C++ solution. The defaults hold only if it has such an object."""

    cflags: tuple[str, ...] = ()
    cuda_cflags: tuple[str, ...] = ("-O3", "--use_fast_math")
    ld_flags: tuple[str, ...] = ("-lcuda",)


class BuildSpec(msgspec.Struct):
    """How to build and call a solution. Only FlashInfer-Bench has a single `language`."""

    entry_point: str
    language: str | None = None
    dependencies: tuple[str, ...] = ()
    destination_passing_style: bool = True
    binding: Literal["torch", "tvm-ffi"] | None = None
    compile_options: CompileOptions | None = None

    @property
    def file(self) -> str:
        return str(PurePath(self.entry_point.partition("::")[0]))

    @property
    def function(self) -> str:
        return self.entry_point.partition("::")[2]

    @property
    def is_python(self) -> bool:
        return self.file.endswith(".py")

    @property
    def uses_tvm_ffi(self) -> bool:
        return self.binding == "tvm-ffi" or (self.binding is None and self.language is not None)


class Solution(msgspec.Struct):
    """A candidate with all its files. Keys that nothing here needs are passed over."""

    name: str
    definition: str
    spec: BuildSpec
    sources: Annotated[list[SourceFile], msgspec.Meta(min_length=1, max_length=200)]


def read_solution(path: Path) -> Solution:
    """Read a solution. Raise SetupError if it is malformed."""
    solution = parse_json(read_text(path, MAX_BYTES), Solution, path)
    names: set[PurePath] = set()
    for number, source in enumerate(solution.sources):
        where, name = f"{path}, `sources[{number}].path`", PurePath(source.path)
        path_within(path.parent, source.path, where)
        if any(name.is_relative_to(other) or other.is_relative_to(name) for other in names):
            raise SetupError(f"{where}: {source.path} clashes with an earlier path. Rename it.")
        names.add(name)
    if PurePath(solution.spec.file) not in names or not solution.spec.function.isidentifier():
        raise SetupError(
            f"{path}: `spec.entry_point` is {solution.spec.entry_point!r:.200}. Name one of "
            f"its `sources` and a function, as in {solution.sources[0].path}::run."
        )
    return solution
