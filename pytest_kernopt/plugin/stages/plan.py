"""What recording an iteration needs to know of the collected tests, as plain data."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_kernopt.core import cache
from pytest_kernopt.core.records import Device, Ranking
from pytest_kernopt.plugin import markers, reproduce
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.results import record_name
from pytest_kernopt.problems import shapes
from pytest_kernopt.problems.problem import problem_hash, problem_title
from pytest_kernopt.runs.history.records import Scope, Title, dimensions, shapes_hash


@dataclass(frozen=True)
class Argument:
    prefix: str
    path: str | None
    suffix: str


@dataclass(frozen=True)
class Plan:
    """Paths are relative to rootdir, which may lie elsewhere on another host."""

    scope: Scope
    title: Title
    # Of the tests that use the candidate, in the order in which they are ranked.
    positions: tuple[int, ...]
    has_reference: bool
    # Those that select the profiled tests.
    arguments: tuple[Argument, ...]
    problem_files: tuple[str, ...]
    test_files: tuple[str, ...]


def make_plan(
    config: pytest.Config,
    items: Sequence[pytest.Item],
    positions: Mapping[pytest.Item, int],
    device: Device,
) -> Plan:
    settings = settings_of(config)
    assert settings.home is not None

    def relative(path: Path) -> str:
        return os.path.relpath(path, config.rootpath)

    bound = (markers.bind(item).problem for item in items)
    problems = list({(each.reference, each.task_file): each for each in bound}.values())
    only, *others = {problem.task.ranking_by for problem in problems}
    ranking_by: Ranking = "geom" if others else only
    params = {item: markers.shape_param(item) or markers.ShapeParam() for item in items}
    scope = Scope(
        problem=problem_hash(problems),
        shapes=shapes_hash(params.values()),
        device=device.name,
        tests=cache.digest(*sorted((record_name(i), dimensions(params[i])) for i in items)),
        tolerance=str(settings.tolerance) or Scope.tolerance,
        ranking_by=ranking_by,
        checks_off=tuple(sorted(settings.checks.off)),
        ptr_size=settings.ptr_size,
    )
    if ranking_by == "last":  # It must be the same shape in whatever order they run.
        items = sorted(items, key=_place_in_task)
    profiled = list(filter(markers.wants_profile, items)) or items[-1:]
    test_files = {item.path for item in items}
    test_files |= {path.with_name("conftest.py") for path in (*test_files, settings.home)}
    return Plan(
        scope=scope,
        title=Title(problem_title(problems), shapes.describe(list(params.values()))),
        positions=tuple(positions[item] for item in items),
        has_reference=all(problem.reference for problem in problems),
        arguments=tuple(
            Argument(prefix, relative(path) if path else None, suffix)
            for prefix, path, suffix in reproduce.arguments(config, profiled)
        ),
        problem_files=tuple(dict.fromkeys(relative(f) for p in problems for f in p.files())),
        test_files=tuple(sorted(map(relative, test_files))),
    )


def _place_in_task(item: pytest.Item) -> tuple[bool, int, str]:
    shape = markers.shape_param(item) or markers.ShapeParam()
    return shape.is_benchmark, shape.position, record_name(item)
