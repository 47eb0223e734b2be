"""Works out what the `kernel`, `shapes` and `ncu` markers and the options mean for one test."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Record
from pytest_kernopt.core.settings import DEFAULT_SEED
from pytest_kernopt.plugin import internals, reports
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.extensions import formats_of
from pytest_kernopt.plugin.options import is_kernel_test
from pytest_kernopt.problems import shapes
from pytest_kernopt.problems.format import Detected, detect, require_kernel
from pytest_kernopt.problems.problem import Problem, Task, find_problem
from pytest_kernopt.problems.shapes import Shape

_PROBLEMS = pytest.StashKey[dict[tuple[Path, Path | None], Problem]]()
_BINDINGS = pytest.StashKey[dict[tuple[Path | None, ...], "Binding"]]()
COLLECTION_ERROR = pytest.StashKey[SetupError]()


class Binding(Record, frozen=True):
    """A test's candidate and problem, with the format that they are written in."""

    candidate: Path | None
    problem: Problem
    detected: Detected


class ShapeParam(dict[str, Any]):
    """A test's `shape` parameter. It is a dict, so that pytest-benchmark can store it."""

    is_benchmark = False
    is_last = False
    position = 0
    timeout_s: float | None = None


class KernelParam(str):
    """The label of a test's kernel among several. It is a str, so pytest-benchmark can store it."""

    place_in_id = 0

    @property
    def label(self) -> str:
        """The label as a plain str, which a record can hold."""
        return "".join(self)


def bind(node: pytest.Item) -> Binding:
    """Return a test's candidate, problem and format.

    `--kernel` swaps the candidate. The problem stays the marker's, if that has a reference.
    """
    settings = settings_of(node.config)
    marked, marked_ref = _kernel_marker(node)
    kernel = settings.kernels[param] if (param := kernel_param(node)) else settings.kernel
    candidate, ref = kernel or marked, settings.ref or marked_ref
    known = node.config.stash.setdefault(_BINDINGS, {})
    if (key := (candidate, ref, marked, node.path)) not in known:
        formats = formats_of(node, settings)
        if candidate is not None:
            require_kernel(candidate)  # A missing kernel must be named first.
        if not marked or not (problem := problem_of(node.config, marked, ref)).reference:
            problem = problem_of(node.config, settings.home or marked or node.path, ref)
        known[key] = Binding(candidate, problem, detect(formats, candidate, problem.reference))
    return known[key]


def problem_of(config: pytest.Config, beside: Path, ref: Path | None) -> Problem:
    """Return the problem beside a file, or that of `ref`. It is looked for once in a session."""
    known = config.stash.setdefault(_PROBLEMS, {})
    if (beside, ref) not in known:
        known[beside, ref] = find_problem(beside, ref)
    return known[beside, ref]


def parametrize_shapes(metafunc: pytest.Metafunc) -> None:
    """Make a test for each shape of the marker or the problem."""
    node = metafunc.definition
    if not _has_shapes(node):
        return
    try:
        params, labels = _shape_params(node)
    except SetupError as error:  # `shape_of` raises it again, when the test is set up.
        metafunc.config.stash.setdefault(COLLECTION_ERROR, error)
    else:
        metafunc.parametrize("shape", params, ids=labels, indirect=True)


def parametrize_kernels(metafunc: pytest.Metafunc) -> None:
    """Make a test for each kernel, if `--kernel` names several."""
    params = list(map(KernelParam, settings_of(metafunc.config).kernels))
    for param in params:
        param.place_in_id = internals.ids_so_far(metafunc)
    if params:
        metafunc.parametrize("kernel", params, indirect=True)


def kernel_param(item: pytest.Item) -> KernelParam | None:
    param = getattr(getattr(item, "callspec", None), "params", {}).get("kernel")
    return param if isinstance(param, KernelParam) else None


def name_without_kernel(item: pytest.Item) -> str:
    """Return the test's name in its file, as it would be if --kernel named one file."""
    name = reports.name_in_file(item)
    if (param := kernel_param(item)) is None:
        return name
    parts = internals.id_parts(item)
    function = name.removesuffix(f"[{'-'.join(parts)}]")
    del parts[param.place_in_id]
    return f"{function}[{'-'.join(parts)}]" if parts else function


def candidate_of(item: pytest.Item) -> Path | None:
    """Return the file behind the test's `kernel` fixture, or None if it has no valid one."""
    with contextlib.suppress(SetupError):
        return bind(item).candidate if internals.uses_our_fixture(item, "kernel") else None
    return None


def shape_of(request: pytest.FixtureRequest) -> Shape:
    """Return the test's shape, or raise the SetupError that says why it has none."""
    if hasattr(request, "param"):
        return dict(request.param)
    if _has_shapes(request.node):
        _shape_params(request.node)  # It raises again what went wrong in collection.
    raise SetupError("the `shape` fixture has no shapes. Add @pytest.mark.shapes to the test.")


def shape_param(item: pytest.Item) -> ShapeParam | None:
    param = getattr(getattr(item, "callspec", None), "params", {}).get("shape")
    return param if isinstance(param, ShapeParam) else None


def place_in_task(item: pytest.Item) -> tuple[bool, int, str, str]:
    """Return a key that sorts tests as their task lists its shapes, in whatever order they run."""
    shape = shape_param(item) or ShapeParam()
    return shape.is_benchmark, shape.position, item.path.name, reports.name_in_file(item)


def wants_profile(item: pytest.Item) -> bool:
    """Return whether the `ncu` marker asks for this test's shape to be profiled."""
    marker = item.get_closest_marker("ncu")
    if marker is None:
        return False
    if marker.args or marker.kwargs not in ({}, {"shapes": "all"}, {"shapes": "last"}):
        raise SetupError(f"{item.nodeid}: the ncu marker takes only shapes='all' or shapes='last'.")
    param = shape_param(item)
    return marker.kwargs.get("shapes") != "last" or param is None or param.is_last


def _has_shapes(node: pytest.Item) -> bool:
    return node.get_closest_marker("shapes") is not None or is_kernel_test(node)


def _kernel_marker(node: pytest.Item) -> tuple[Path | None, Path | None]:
    """Return the absolute paths of the marker's candidate and reference."""
    marker = node.get_closest_marker("kernel")
    if marker is None:
        return None, None

    def absolute(path: Any) -> Path | None:
        return None if path is None else Path(os.path.abspath(node.path.parent / path))

    def resolve(path: Any = None, ref: Any = None) -> tuple[Path | None, Path | None]:
        return absolute(path), absolute(ref)

    try:
        return resolve(*marker.args, **marker.kwargs)
    except TypeError:
        raise SetupError(
            'the kernel marker takes paths, as in kernel("conv.py", ref="reference.py").'
        ) from None


def _shape_params(node: pytest.Item) -> tuple[list[ShapeParam], list[str]]:
    """Return the test's shapes, with the command line's dimensions and seed, and their ids."""
    settings = settings_of(node.config)
    listed = _listed_shapes(node)
    uses_problem = any(internals.uses_our_fixture(node, name) for name in ("kernel", "reference"))
    binding = bind(node) if uses_problem or not isinstance(listed, list) else None
    if isinstance(listed, list):
        groups = [(listed, False)]
    else:
        assert binding is not None
        groups = _problem_shapes(binding.problem, listed)
    every_shape = [shape for group, _ in groups for shape in group]
    dims = settings.dims
    if binding is not None:
        binding.detected.check_dims(dims, every_shape)
    else:
        dims = {name: dims[name] for name in dims if any(name in shape for shape in every_shape)}

    task = binding.problem.task if binding else Task()
    params = []
    for group, is_benchmark in groups:
        for shape in shapes.override(group, dims):
            params.append(param := ShapeParam(shape))
            param.is_benchmark = is_benchmark
            param.timeout_s = task.benchmark_timeout_s if is_benchmark else task.test_timeout_s
    labels = shapes.labels(params)
    for position, param in enumerate(params):
        if binding is not None and "seed" in (binding.detected.dimensions or ()):
            param.setdefault("seed", DEFAULT_SEED)
        if settings.seed is not None and "seed" in param:
            param["seed"] = settings.seed
        param.position, param.is_last = position, param is params[-1]
    return params, labels


def _problem_shapes(problem: Problem, which: str | None) -> list[tuple[list[Shape], bool]]:
    """Return groups of the problem's shapes, each with whether they are for benchmarks."""
    if problem.task_file is None:  # The command line's dimensions are the one shape.
        return [] if which == "tests" else [([{}], False)]
    tests, benchmarks = (list(problem.task.tests), False), (list(problem.task.benchmarks), True)
    return {"tests": [tests], "benchmarks": [benchmarks], None: [tests, benchmarks]}[which]


def _listed_shapes(node: pytest.Item) -> list[Shape] | str | None:
    """Return the marker's own shapes, or which of the problem's it asks for, or None for all."""
    marker = node.get_closest_marker("shapes")
    if marker is None or not (marker.args or marker.kwargs):
        return None
    if not marker.args:
        return shapes.grid(marker.kwargs)
    first, *others = marker.args
    if first in ("tests", "benchmarks") and not others and not marker.kwargs:
        return str(first)
    listed = list(first if isinstance(first, (list, tuple)) and not others else marker.args)
    if marker.kwargs or not all(isinstance(shape, Mapping) for shape in listed):
        raise SetupError(
            "the shapes marker takes dimensions, as in shapes(size=[32, 128], batch=1), "
            "or a list of dicts, or 'tests', or 'benchmarks'."
        )
    shapes.check_count(len(listed))
    return [dict(shape) for shape in listed]
