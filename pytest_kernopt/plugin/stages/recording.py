"""Turns a session with `--kernel` into an iteration.

A controller describes its collected tests in a `Plan`. That is plain data, so that xdist's
coordinator, which collects nothing, can record too.
"""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_kernopt.backends.languages import backend_of
from pytest_kernopt.backends.nvcc.toolchain import version_hash
from pytest_kernopt.core import cache
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import write_record
from pytest_kernopt.core.records import Device, KernelProfile, Ranking, Record
from pytest_kernopt.core.settings import Settings
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.plugin import markers, results
from pytest_kernopt.plugin.configuration import display_path, from_root, settings_of
from pytest_kernopt.plugin.results import FinishedTest, SessionResults, record_name
from pytest_kernopt.problems import shapes
from pytest_kernopt.problems.problem import problem_hash, problem_title
from pytest_kernopt.profiling.preflight import Preflight
from pytest_kernopt.runs.history import records
from pytest_kernopt.runs.history.assessment import WhyNotPaired
from pytest_kernopt.runs.history.run import (
    Recorded,
    Run,
    SessionReport,
    SessionResult,
    Version,
    announce,
)
from pytest_kernopt.runs.history.verdicts import judge_alone


class Argument(Record, frozen=True):
    """A pytest argument, split around its path so that the path can be moved."""

    prefix: str
    path: str | None
    suffix: str


class Plan(Record, frozen=True):
    """What recording an iteration needs to know of the collected tests.

    Its paths are relative to rootdir, which may lie elsewhere on another host.
    """

    scope: records.Scope
    title: records.Title
    # These are of the tests that use the candidate, in the order in which they are ranked.
    positions: tuple[int, ...]
    has_reference: bool
    # These select the profiled tests.
    arguments: tuple[Argument, ...]
    problem_files: tuple[str, ...]
    test_files: tuple[str, ...]


def make_plan(
    config: pytest.Config,
    items: Sequence[pytest.Item],
    positions: Mapping[pytest.Item, int],
    device: Device,
) -> Plan:
    """Return the plan for these tests, which are those that use the `kernel` fixture."""
    settings = settings_of(config)
    assert settings.home is not None

    def relative(path: Path) -> str:
        return os.path.relpath(path, config.rootpath)

    bound = (markers.bind(item).problem for item in items)
    problems = list({(problem.reference, problem.task_file): problem for problem in bound}.values())
    only, *others = {problem.task.ranking_by for problem in problems}
    ranking_by: Ranking = "geom" if others else only
    params = {item: markers.shape_param(item) or markers.ShapeParam() for item in items}
    tests = sorted((record_name(item), records.dimensions(params[item])) for item in items)
    problem_files = (file for problem in problems for file in problem.files())
    scope = records.Scope(
        problem=problem_hash(problems),
        shapes=records.shapes_hash(params.values()),
        device=device.name,
        tests=cache.digest(*tests),
        tolerance=str(settings.tolerance) or records.PROBLEMS_TOLERANCE,
        ranking_by=ranking_by,
        checks_off=records.checks_off_in_scope(settings.checks),
        ptr_size=settings.ptr_size,
        mode=settings.mode,
        cache=settings.cache,
    )
    if ranking_by == "last":  # It must be the same shape in whatever order they run.
        items = sorted(items, key=markers.place_in_task)
    profiled = list(filter(markers.wants_profile, items)) or items[-1:]
    test_files = {item.path for item in items}
    test_files |= {path.with_name("conftest.py") for path in (*test_files, settings.home)}
    return Plan(
        scope=scope,
        title=records.Title(problem_title(problems), shapes.describe(list(params.values()))),
        positions=tuple(positions[item] for item in items),
        has_reference=all(problem.reference for problem in problems),
        arguments=tuple(
            Argument(prefix, relative(path) if path else None, suffix)
            for prefix, path, suffix in results.selecting_arguments(config, profiled)
        ),
        problem_files=tuple(dict.fromkeys(map(relative, problem_files))),
        test_files=tuple(sorted(map(relative, test_files))),
    )


class Unfinished(SetupError):
    """The session stopped before all of the kernel's tests had run."""


def read_version(settings: Settings) -> Version:
    """Read the kernel before its tests run, so that the snapshot is of the source they load."""
    assert settings.kernel is not None
    assert settings.home is not None
    sources = read_sources(settings.kernel)
    return Version(
        settings.home,
        sources,
        version_hash(settings.kernel, sources, settings.build),
        backend_of(settings.kernel, sources, settings.build.backend),
    )


@dataclass
class Recording:
    """The iteration that a session is about to add to its run."""

    config: pytest.Config
    plan: Plan
    version: Version
    results: SessionResults

    def __post_init__(self) -> None:
        self._absolute = functools.partial(from_root, self.config)
        self._settings = settings_of(self.config)
        self.run = Run(self.version, self.plan.scope, self.plan.title, self._settings)

    def needs_paired_timing(self) -> bool:
        """Return whether the verdict depends on timing this version in turns with others."""
        return judge_alone(self._evaluation(())) is None

    def finish(
        self,
        preflight: Preflight,
        why_not_paired: WhyNotPaired,
        profile: Sequence[KernelProfile],
        reports: Path | None,
    ) -> tuple[Path, list[str]]:
        """Store the iteration, and return its folder and the lines that announce it."""
        evaluation = self._evaluation(profile)
        hashes = {case.source_hash for test in evaluation.tests for case in test.cases}
        if hashes - {None, self.version.source_hash}:
            raise SetupError("the kernel was edited while its tests ran. Run them again.")
        if not evaluation.failure and len(evaluation.tests) < len(self.plan.positions):
            raise Unfinished("the session stopped before all of the kernel's tests had run.")
        texts = {
            f"benchmark.{stream}.txt": "".join(
                f"--- {test.record.name}\n{text}\n"
                for test in self._tests()
                if (text := getattr(test, stream))
            )
            for stream in ("stdout", "stderr")
        }
        arguments = [
            (arg.prefix, Path(self._absolute(arg.path)) if arg.path else None, arg.suffix)
            for arg in self.plan.arguments
        ]
        recorded = self.run.add(
            SessionResult(evaluation, texts, reports, why_not_paired, arguments)
        )
        with contextlib.suppress(OSError):  # The iteration is stored, and must be announced.
            preflight.write(recorded.run.folder)
        if self._settings.report_file is not None:
            write_record(self._settings.report_file, self._session_report(recorded))
        show = functools.partial(display_path, self.config)
        lines = announce(recorded, show, bool(profile), had_ncu=self._settings.ncu)
        return recorded.run.folder / recorded.iteration.folder, lines

    def _tests(self) -> list[FinishedTest]:
        return list(filter(None, map(self.results.at, self.plan.positions)))

    def _evaluation(self, profile: Sequence[KernelProfile]) -> records.Evaluation:
        assert self.results.device is not None
        return records.Evaluation(
            source_hash=self.version.source_hash,
            backend=self.version.backend,
            has_reference=self.plan.has_reference,
            device=self.results.device,
            tests=tuple(test.record for test in self._tests()),
            profile=tuple(profile),
            ranking_by=self.plan.scope.ranking_by,
            arch=self._settings.build.arch,
            nvcc_flags=self._settings.build.nvcc_flags,
        )

    def _session_report(self, recorded: Recorded) -> SessionReport:
        return SessionReport(
            run=str(recorded.run.folder),
            iteration=recorded.iteration.iteration,
            memory=str(self.run.memory.path),
            topic=self.run.topic,
            problem_files=tuple(map(self._absolute, self.plan.problem_files)),
            test_files=tuple(map(self._absolute, self.plan.test_files)),
            warnings=tuple(recorded.warnings),
        )
