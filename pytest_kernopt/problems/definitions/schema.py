"""Finding and reading a definition and its workloads. None of their code is run."""

import ast
import collections
import functools
import json
import math
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from pytest_kernopt.core import cache
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import holds, lock, parse_json, read_text, write_bytes
from pytest_kernopt.core.solutions import MAX_BYTES, read_solution
from pytest_kernopt.problems.shapes import Shape, check_count

DEFINITION, WORKLOADS = "definition.json", "workload.jsonl"
# This dimension tells apart the workloads that have the same axes.
POSITION = "workload"
# FlashInfer-Bench keeps its files in these two trees.
_DEFINITIONS, _WORKLOADS = "definitions", "workloads"

_MOST_SIZE = 2**62
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}

Size = Annotated[int, msgspec.Meta(ge=0, le=_MOST_SIZE)]
Allowed = Annotated[float, msgspec.Meta(ge=0)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
DType = Literal[
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float4_e2m1",
    "float4_e2m1fn_x2",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
]


class Constant(msgspec.Struct, tag="const"):
    value: Size


class Variable(msgspec.Struct, tag="var"):
    pass


class Expression(msgspec.Struct, tag="expr"):
    expression: str


Axis = Constant | Variable | Expression


class TensorSpec(msgspec.Struct):
    """An input or an output. With no shape it is a Python scalar."""

    shape: list[str] | None
    dtype: DType
    description: str | None = None


class Definition(msgspec.Struct):
    """An operation's tensors, and the source of its reference."""

    name: str
    axes: dict[str, Axis]
    inputs: dict[str, TensorSpec]
    outputs: Annotated[dict[str, TensorSpec], msgspec.Meta(min_length=1)]
    reference: str
    op_type: str | None = None
    custom_inputs_entrypoint: str | None = None
    tags: list[str] | None = None


class Random(msgspec.Struct, tag="random"):
    pass


class Scalar(msgspec.Struct, tag="scalar"):
    value: bool | int | float


class Stored(msgspec.Struct, tag="safetensors"):
    path: str
    tensor_key: str


class Custom(msgspec.Struct, tag="custom"):
    pass


Source = Random | Scalar | Stored | Custom


class WorkloadTolerance(msgspec.Struct):
    """SOL-ExecBench's tolerance. Its data set has a second spelling of the ratio."""

    max_atol: Allowed = 0.01
    max_rtol: Allowed = 0.01
    required_matched_ratio: Share | None = None
    required_match_ratio: Share = 0.99
    max_error_cap: Allowed | None = None
    allow_negative_inf: bool = False


class Workload(msgspec.Struct):
    """The sizes of the variable axes, and where each input comes from."""

    uuid: str
    axes: dict[str, Size]
    inputs: dict[str, Source]
    tolerance: WorkloadTolerance | None = None


@dataclass(frozen=True)
class DefinedProblem:
    """A definition with its workloads, of which there may be none."""

    path: Path
    definition: Definition
    workloads_path: Path | None
    workloads: tuple[Workload, ...]

    @property
    def is_flashinfers(self) -> bool:
        """Whether FlashInfer-Bench's inputs and tolerance apply, and not SOL-ExecBench's."""
        is_in_tree = self.definition.tags is not None or _tree_of(self.path) is not None
        return is_in_tree and self.path.name != DEFINITION

    @property
    def root(self) -> Path:
        """The folder in which its stored tensors lie."""
        return _tree_of(self.path) or self.path.parent

    @property
    def variables(self) -> list[str]:
        return [name for name, axis in self.definition.axes.items() if isinstance(axis, Variable)]

    @functools.cached_property
    def shapes(self) -> list[Shape]:
        """A shape for each workload."""
        sizes = [tuple(one.axes[name] for name in self.variables) for one in self.workloads]
        counts = collections.Counter(sizes)
        return [
            dict(zip(self.variables, own, strict=True))
            | ({POSITION: position} if counts[own] > 1 else {})
            for position, own in enumerate(sizes, 1)
        ]

    def workload_for(self, shape: Shape) -> Workload:
        """Return a shape's workload. One that is not listed takes its inputs from the first."""
        for name in self.variables:
            if type(shape.get(name)) is not int or shape[name] < 0:
                raise SetupError(
                    f"{self.path} needs a whole number for its axis {name}. "
                    f"List workloads in {WORKLOADS} beside it, or pass --{name}=N."
                )
        axes = {name: shape[name] for name in self.variables}
        for own, workload in zip(self.shapes, self.workloads, strict=True):
            if own.items() <= shape.items():
                return workload
        kind = Custom() if self.definition.custom_inputs_entrypoint else Random()
        plain = Workload("", axes, dict.fromkeys(self.definition.inputs, kind))
        like = self.workloads[0] if self.workloads else plain
        return msgspec.structs.replace(like, uuid=cache.digest(axes), axes=axes)

    def sizes(self, workload: Workload) -> dict[str, int]:
        """Return the size of every axis."""
        axes = self.definition.axes.items()
        sizes = {name: axis.value for name, axis in axes if isinstance(axis, Constant)}
        sizes |= workload.axes
        for name, axis in axes:
            if isinstance(axis, Expression):
                sizes[name] = evaluate(axis.expression, sizes, f"{self.path}, `axes.{name}`")
        return sizes

    def reference_file(self) -> Path:
        """Return the reference as a file, since Triton and tracebacks read a function's source."""
        code = self.definition.reference.encode(errors="replace")
        return unpacked({"definition_reference.py": code}) / "definition_reference.py"


def unpacked(files: dict[str, bytes], package: str = "") -> Path:
    """Write files to the cache, and return their folder."""
    entry = cache.entry(cache.UNPACKED, cache.digest(files))
    try:
        with lock(entry / "files"):
            for name, content in files.items():
                # A new date would have a C++ file built again.
                if not holds(path := entry / package / name, content):
                    write_bytes(path, content)
    except OSError as error:
        raise SetupError(f"{entry} cannot be written: {error}. Set {cache.VARIABLE}.") from None
    return entry / package


def evaluate(expression: str, sizes: dict[str, int], where: str) -> int:
    """Return the value of an arithmetic expression of other axes."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name) if name in sizes:
                return sizes[name]
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](value(operand))
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](value(left), value(right))
        raise ValueError(f"{ast.unparse(node):.60} is no earlier axis, number or arithmetic")

    try:
        result = value(ast.parse(expression.strip(), mode="eval").body)
        if not 0 <= result <= _MOST_SIZE or result != int(result):
            raise ValueError(f"it gives {result}, which is no size")
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError) as error:
        raise SetupError(f"{where}: {error}. Correct {expression!r:.100}.") from None
    return int(result)


def find_definition(candidate: Path) -> Path | None:
    """Return the definition beside a candidate, or the one that a solution names in its tree."""
    beside = candidate.with_name(DEFINITION)
    if candidate.suffix != ".json":
        return beside if beside.is_file() and beside.with_name(WORKLOADS).is_file() else None
    name = read_solution(candidate).definition
    if beside.is_file():
        return beside
    for folder in candidate.parents:
        for path in (folder / _DEFINITIONS).rglob("*.json"):
            if path.stem == name:
                return path
    raise SetupError(
        f"{candidate} solves {name!r:.100}, and there is no {DEFINITION} beside it, nor that "
        f"name in a `{_DEFINITIONS}` folder above it. Name the definition with --ref."
    )


def read_problem(path: Path) -> DefinedProblem:
    """Read a definition and its workloads. Raise SetupError if either is malformed."""
    places = [path.with_suffix(".jsonl"), path.with_name(WORKLOADS)]
    if tree := _tree_of(path):
        places.append(tree / _WORKLOADS / places[0].relative_to(tree / _DEFINITIONS))
    listing = next(filter(Path.is_file, places), None)
    return _parse(
        path, read_text(path, MAX_BYTES), listing, listing and read_text(listing, MAX_BYTES)
    )


@functools.lru_cache(8)
def _parse(path: Path, text: str, listing: Path | None, lines: str | None) -> DefinedProblem:
    definition = _parse_definition(path, text)
    numbered = [pair for pair in enumerate((lines or "").split("\n"), 1) if pair[1].strip()]
    check_count(len(numbered))
    if listing and not numbered:
        raise SetupError(f"{listing} lists no workloads. Add some, or remove the file.")
    alone, workloads = DefinedProblem(path, definition, None, ()), []
    for number, line in numbered:
        where = f"{listing}, line {number}"
        document = parse_json(line, dict[str, Any], where)
        # FlashInfer-Bench's line is a trace, with the workload in it.
        if isinstance(document.get("workload"), dict):
            document = document["workload"]
        _check_entries(document, where, axes=Size, inputs=Source)
        workload = parse_json(json.dumps(document), Workload, where)
        _check_workload(alone, workload, where)
        workloads.append(workload)
    return DefinedProblem(path, definition, listing, tuple(workloads))


def _parse_definition(path: Path, text: str) -> Definition:
    document = parse_json(text, dict[str, Any], path)
    _check_entries(document, path, axes=Axis, inputs=TensorSpec, outputs=TensorSpec)
    definition = parse_json(text, Definition, path)
    for group, tensors in (("inputs", definition.inputs), ("outputs", definition.outputs)):
        for name, tensor in tensors.items():
            if not name.isidentifier() or (group == "outputs" and name in definition.inputs):
                raise SetupError(f"{path}: `{group}` has {name!r:.60}. Give it a name of its own.")
            for axis in tensor.shape or ():
                if axis not in definition.axes and not axis.isdecimal():
                    raise SetupError(
                        f"{path}: `{group}.{name}.shape` has {axis!r:.60}. Add it to `axes`."
                    )
    return definition


def _check_entries(document: dict[str, Any], where: object, **kinds: Any) -> None:
    """Decode each entry of these objects by itself, since msgspec would not name its key."""
    for group, kind in kinds.items():
        entries = document.get(group)
        for name, entry in entries.items() if isinstance(entries, dict) else ():
            try:
                msgspec.convert(entry, kind)
            except msgspec.ValidationError as error:
                raise SetupError(f"{where}, `{group}.{name:.60}`: {error}. Correct it.") from None


def _check_workload(problem: DefinedProblem, workload: Workload, where: str) -> None:
    definition = problem.definition
    for name in problem.variables:
        if name not in workload.axes:
            raise SetupError(f"{where}: `axes` lacks {name}. Give every variable axis a size.")
    for name, source in workload.inputs.items():
        if name not in definition.inputs:
            raise SetupError(
                f"{where}: `inputs` has {name!r:.60}, and the definition's are "
                f"{', '.join(definition.inputs)}. Use those names."
            )
        if isinstance(source, Custom) and not definition.custom_inputs_entrypoint:
            raise SetupError(
                f"{where}: `inputs.{name}` is custom. Give {problem.path.name} a "
                "`custom_inputs_entrypoint`."
            )
    problem.sizes(workload)


def _tree_of(path: Path) -> Path | None:
    """Return the root of the FlashInfer-Bench data set that holds a definition."""
    return next((one.parent for one in path.parents[:2] if one.name == _DEFINITIONS), None)
