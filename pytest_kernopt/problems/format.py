"""What a format is, telling which one two files are in, and the steps that formats share.

The controller imports this module and every format, so none of them imports torch at its top.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import DEFAULT_SEED, Tolerance
from pytest_kernopt.core.sources import Outline, read_outline
from pytest_kernopt.problems.problem import find_problem
from pytest_kernopt.problems.shapes import Shape

HOW_TO_GIVE_DIMENSIONS = "Give each dimension in task.yml, in a shapes marker, or as --NAME=VALUE."
FITS_NONE = "fits no format"
_NAMES_SHOWN = 12


class Format:
    """A way of writing problems and candidates. Return subclasses from `pytest_kernopt_formats`.

    A pair of files is in a format if each defines the format's names at its top level.

    Attributes:
        name: What the format is called.
        candidate_names: What the candidate's file defines.
        reference_names: What the reference's file defines. The `reference` fixture calls the last.
    """

    name: ClassVar[str]
    candidate_names: ClassVar[tuple[str, ...]] = ()
    reference_names: ClassVar[tuple[str, ...]] = ()

    def load(self, request: Any) -> Any:
        """Import the two files and return `request.case(...)`. It runs once for each shape.

        Args:
            request: A `Request`, which has the shape's dimensions and imports the files.
        """
        raise NotImplementedError(f"the format {self.name} must define load")

    # What follows is for the built-in formats, and may change in any release.

    suffix: ClassVar[str] = ".py"
    # Of the formats that fit, the lowest number wins. So another plugin's goes before ours.
    order: ClassVar[int] = 0

    @property
    def description(self) -> str:
        """What a candidate must define, in words for messages."""
        return " with ".join(self.candidate_names)

    def why_not_candidate(self, path: Path) -> str | None:
        """Return what the file holds in place of this format's entry point, or None if it fits."""
        outline = read_outline(path)
        return None if outline.defines(*self.candidate_names) else listed(outline.definitions)

    def dimensions(self, candidate: Path | None, reference: Outline | None) -> list[str] | None:
        """Return the names of the problem's dimensions, or None if its files do not show them."""
        return None

    def reference_constants(self, reference: Path | None, shape: Shape) -> dict[str, Any]:
        """Return the values to give the reference's top-level names as it is imported."""
        return {}

    def reference_function(
        self, runtime: Any, module: ModuleType, shape: Shape
    ) -> Callable[..., Any]:
        """Return what the `reference` fixture calls."""
        return required(module, self.reference_names[-1])


class ProblemsOwnFormat(Format):
    """A format that a problem's file prescribes, along with what its candidates must define."""

    def is_format_of(self, reference: Path) -> bool:
        raise NotImplementedError

    def check_candidate(self, path: Path, reference: Path) -> None:
        """Raise SetupError unless the file is a candidate for this problem."""
        raise NotImplementedError

    def dimensions_of(self, reference: Path) -> list[str]:
        raise NotImplementedError


@dataclass(frozen=True)
class Detected:
    """A problem's format, with the names of its dimensions if its files show them."""

    format: Format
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


def detect(formats: Sequence[Format], candidate: Path | None, reference: Path | None) -> Detected:
    """Return the format of a candidate and its reference, without running either."""
    if reference and (own := _own_format(formats, reference)):
        if candidate:
            candidate_formats(formats, candidate, reference)
        return Detected(own, own.dimensions_of(reference))
    possible = candidate_formats(formats, candidate) if candidate else _for_any_python(formats)
    outline = read_outline(reference) if reference else None
    if outline is not None:
        fitting = [format for format in possible if outline.defines(*format.reference_names)]
        if not fitting and not outline.is_open:
            wanted = "; or ".join(", ".join(format.reference_names) for format in possible)
            whose = f" for {candidate.name}" if candidate else ""
            raise SetupError(
                f"{reference} is no reference{whose}. Looked for: {wanted}. "
                f"Found: {listed(outline.definitions)}. Define those, or name another with --ref."
            )
        possible = fitting or possible
    return Detected(possible[0], possible[0].dimensions(candidate, outline))


def require_kernel(path: Path) -> None:
    """Raise SetupError unless the candidate is a file."""
    if not path.is_file():
        what = "is a folder" if path.is_dir() else "does not exist"
        raise SetupError(f"the kernel {path} {what}. Name a .py or .cu file.")


def candidate_formats(
    formats: Sequence[Format], path: Path, reference: Path | None = None
) -> list[Format]:
    """Return the formats that a candidate may be in. Raise SetupError if there is none."""
    require_kernel(path)
    if reference and (own := _own_format(formats, reference)):
        own.check_candidate(path, reference)
        return [own]
    formats = _told_by_candidates(formats)
    looked_for = "Looked for: " + "; ".join(format.description for format in formats)
    of_suffix = (format for format in formats if format.suffix == path.suffix)
    objections = {format: format.why_not_candidate(path) for format in of_suffix}
    if not objections:
        raise SetupError(f"the kernel {path} must be a .py or a .cu file. {looked_for}.")
    if fitting := [format for format, objection in objections.items() if objection is None]:
        return fitting
    if path.suffix == ".py" and read_outline(path).is_open:
        return _for_any_python(formats)
    raise SetupError(f"{path} {FITS_NONE}. {looked_for}. Found: {next(iter(objections.values()))}.")


def formats_with_problem(
    formats: Sequence[Format], path: Path, ref: Path | None, original: Path | None = None
) -> list[Format]:
    """Return a candidate's formats, and look for its problem if the file alone shows none."""
    try:
        return candidate_formats(formats, path)
    except SetupError:
        require_kernel(path)
        return candidate_formats(formats, path, find_problem(original or path, ref).reference)


def fits_a_format(formats: Sequence[Format], path: Path, ref: Path | None = None) -> bool:
    """Return whether the file could be a candidate in any of these formats."""
    try:
        formats_with_problem(formats, path, ref)
    except SetupError:
        return False
    return True


def _own_format(formats: Sequence[Format], reference: Path) -> ProblemsOwnFormat | None:
    own = (format for format in formats if isinstance(format, ProblemsOwnFormat))
    return next((format for format in own if format.is_format_of(reference)), None)


def _told_by_candidates(formats: Sequence[Format]) -> list[Format]:
    return [format for format in formats if not isinstance(format, ProblemsOwnFormat)]


def _for_any_python(formats: Sequence[Format]) -> list[Format]:
    """Return every Python format, the built-in ones first, for a file whose names are hidden."""
    python = (format for format in _told_by_candidates(formats) if format.suffix == ".py")
    return sorted(python, key=lambda format: not format.order)


def listed(names: list[str]) -> str:
    """Return the first few of a file's definitions, in words for a message."""
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more or "no function or class"


def reference_function(module: ModuleType | None, shape: Shape) -> Callable[..., Any] | None:
    """Return the module's `reference`, to be called by keyword, or None if there is no module."""
    return None if module is None else called_by_keyword(module, "reference", shape)


def dont_care_function(module: ModuleType | None, shape: Shape) -> Callable[..., Any] | None:
    """Return the module's `dont_care`, to be called by keyword, or None if it has none."""
    has_one = callable(getattr(module, "dont_care", None))
    return called_by_keyword(module, "dont_care", shape) if module and has_one else None


def called_by_keyword(module: ModuleType, name: str, shape: Shape) -> Callable[..., Any]:
    """Wrap a module's function so that it gets only the inputs and dimensions that it takes."""
    return _by_keyword(required(module, name), f"{name} in {module.__file__}", shape)


def declared_baselines(
    module: ModuleType | None,
    adapt: Callable[[Any], Callable[..., Any]] = lambda function: function,
) -> dict[str, Callable[[], Callable[..., Any]]]:
    """Return a maker for each function in the module's `baselines`, which may have another use."""
    value = vars(module).get("baselines") if module else None
    found = value.items() if isinstance(value, dict) else ()
    return {name: functools.partial(adapt, one) for name, one in found if callable(one)}


def baselines_by_keyword(module: ModuleType | None, shape: Shape) -> dict[str, Any]:
    """Return the makers of the module's baselines, which are called as its `reference` is."""
    return declared_baselines(module, lambda function: _by_keyword(function, "it", shape))


def _by_keyword(function: Callable[..., Any], title: str, shape: Shape) -> Callable[..., Any]:
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise SetupError(
            f"{title} has no signature. Wrap it in a function of the inputs."
        ) from None
    takes_all, takes = _takes_any_name(signature), signature.parameters
    dimensions = {key: value for key, value in shape.items() if key in takes}
    needs = _required_names(signature)

    def call(**inputs: Any) -> Any:
        given = {**dimensions, **{key: inputs[key] for key in inputs if takes_all or key in takes}}
        if not needs <= given.keys():
            raise _other_names(title, needs - given.keys(), inputs)
        return function(**given)

    return call


def check_names(module: ModuleType, name: str, given: Iterable[str], inputs: Iterable[str]) -> None:
    """Raise SetupError if the module's function needs an argument that is not `given`."""
    if missing := _required_names(inspect.signature(required(module, name))) - set(given):
        raise _other_names(f"{name} in {module.__file__}", missing, inputs)


def _other_names(title: str, missing: Iterable[str], inputs: Iterable[str]) -> SetupError:
    return SetupError(
        f"{title} needs {', '.join(sorted(missing))}, and the "
        f"candidate's inputs are {', '.join(inputs) or 'none'}. Use the same names in both."
    )


def _required_names(signature: inspect.Signature) -> set[str]:
    variadic = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    parameters = signature.parameters.values()
    named = (parameter for parameter in parameters if parameter.kind not in variadic)
    return {parameter.name for parameter in named if parameter.default is parameter.empty}


def required(
    module: ModuleType, name: str, error: type[Exception] = SetupError
) -> Callable[..., Any]:
    """Return the module's function of this name. Raise `error` if it has none."""
    function: Callable[..., Any] | None = getattr(module, name, None)
    if function is None or not callable(function):
        found = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise error(
            f"{module.__file__} must define {name}. "
            f"Its functions are: {', '.join(found) or 'none'}."
        )
    return function


def declared_tolerance(reference: ModuleType | None) -> Tolerance:
    """Return the tolerance that the reference's file sets with `atol` and `rtol`."""
    atol, rtol = (getattr(reference, name, None) for name in ("atol", "rtol"))
    return Tolerance.checked(atol, rtol, "the reference's ")


def with_seed_moved(arguments: Shape, by: int) -> Shape:
    """Return the arguments with `by` added to their seed, if they have one."""
    has_seed = type(arguments.get("seed")) is int
    return {**arguments, "seed": arguments["seed"] + by} if has_seed else arguments


def _takes_any_name(signature: inspect.Signature) -> bool:
    kinds = (parameter.kind for parameter in signature.parameters.values())
    return inspect.Parameter.VAR_KEYWORD in kinds


def shape_arguments(name: str, function: Callable[..., Any], shape: Shape) -> Shape:
    """Return the shape as an input generator's arguments, with a seed if it takes one."""
    signature = inspect.signature(function)
    arguments = dict(shape)
    if (seed := signature.parameters.get("seed")) is not None:
        has_own = seed.default is not seed.empty and seed.default is not None
        arguments.setdefault("seed", seed.default if has_own else DEFAULT_SEED)
    elif not _takes_any_name(signature):
        arguments.pop("seed", None)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise SetupError(
            f"the shape {shape} does not fit {name}({', '.join(signature.parameters)}): "
            f"{error}. {HOW_TO_GIVE_DIMENSIONS}"
        ) from None
    return arguments
