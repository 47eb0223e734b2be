"""Turning a session with `--kernel` into an iteration."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from pytest_kernopt.base import cache
from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.profiles import KernelProfile
from pytest_kernopt.base.records import Device, Ranking, TestRecord
from pytest_kernopt.contracts import detect
from pytest_kernopt.isolation.worker import Worker
from pytest_kernopt.loop.announcement import announce
from pytest_kernopt.loop.assessment import NoDuel
from pytest_kernopt.loop.files import write_record
from pytest_kernopt.loop.judge import judge_alone
from pytest_kernopt.loop.receipt import Receipt
from pytest_kernopt.loop.records import Evaluation, Scope, Title, dimensions, shapes_hash
from pytest_kernopt.loop.run import Recorded, Run, Session, Version
from pytest_kernopt.preflight.report import Preflight
from pytest_kernopt.problems import shapes
from pytest_kernopt.problems.problem import problem_hash, problem_title
from pytest_kernopt.problems.sources import read_sources
from pytest_kernopt.pytest_side import markers, replay
from pytest_kernopt.pytest_side.configuration import display_path, settings_of
from pytest_kernopt.pytest_side.duelling import run_duels
from pytest_kernopt.pytest_side.ledger import Ledger, record_name


class Recording:
    """Made before the tests run, so that the snapshot is of the source that they load."""

    def __init__(
        self,
        config: pytest.Config,
        items: Sequence[pytest.Item],
        device: Device,
        preflight: Preflight,
        ledger: Ledger,
    ) -> None:
        self._config = config
        self._settings = settings = settings_of(config)
        self._items = items
        self._device = device
        self._preflight = preflight
        self._ledger = ledger
        self._no_duel = NoDuel()
        assert settings.kernel is not None
        assert settings.home is not None
        sources = read_sources(settings.kernel)
        self._version = Version(
            settings.home,
            sources,
            detect.version_hash(settings.kernel, sources, settings.build),
            detect.backend_of(settings.kernel, sources, settings.build.backend),
        )
        bound = (markers.bind(item).problem for item in items)
        self._problems = list({(each.reference, each.task_file): each for each in bound}.values())
        ranking_by, *others = {problem.task.ranking_by for problem in self._problems}
        self._ranking_by: Ranking = "geom" if others else ranking_by
        if self._ranking_by == "last":  # It must be the same shape in whatever order they run.
            self._items = sorted(items, key=_place_in_task)
        params = {item: markers.shape_param(item) or markers.ShapeParam() for item in items}
        scope = Scope(
            problem=problem_hash(self._problems),
            shapes=shapes_hash(params.values()),
            device=device.name,
            tests=cache.digest(*sorted((record_name(i), dimensions(params[i])) for i in items)),
            tolerance=str(settings.tolerance) or Scope.tolerance,
            ranking_by=self._ranking_by,
            checks_off=tuple(sorted(settings.checks.off)),
            ptr_size=settings.ptr_size,
        )
        title = Title(problem_title(self._problems), shapes.describe(list(params.values())))
        self._run = Run(self._version, scope, title, settings)

    def duel(self, get_worker: Callable[[], Worker], progress: Callable[[str], None]) -> None:
        if judge_alone(self._evaluation(())) is not None:
            return
        try:
            rivals = self._run.rivals()
        except SetupError as error:
            self._no_duel = NoDuel(str(error))
            return
        if rivals:
            numbers = " and ".join(str(rival.iteration) for rival in rivals)
            progress(f"timing it in turns with iteration {numbers} ")
            ours = set(self._items)
            timed = [i for i, test in self._ledger.tests.items() if i in ours and _is_timed(test)]
            no_duel = run_duels(self._ledger, timed, rivals, get_worker) if timed else None
            self._no_duel = no_duel or NoDuel("only a `kernel` case can be timed in turns")

    def finish(
        self, profile: Sequence[KernelProfile], reports: Path | None
    ) -> tuple[Path, list[str]]:
        """Store the iteration. Returns its folder and the lines that announce it."""
        evaluation = self._evaluation(profile)
        hashes = {case.source_hash for test in evaluation.tests for case in test.cases}
        if hashes - {None, self._version.source_hash}:
            raise SetupError("the kernel was edited while its tests ran. Run them again.")
        if not evaluation.failure and len(evaluation.tests) < len(self._items):
            raise SetupError("the session stopped before all of the kernel's tests had run.")
        texts = {
            f"benchmark.{stream}.txt": "".join(
                f"--- {record_name(item)}\n{text}\n"
                for item in self._items
                if (text := self._ledger.printed.get(item, ("", ""))[index])
            )
            for index, stream in enumerate(("stdout", "stderr"))
        }
        profiled = list(filter(markers.wants_profile, self._items)) or self._items[-1:]
        arguments = replay.arguments(self._config, profiled)
        recorded = self._run.add(Session(evaluation, texts, reports, self._no_duel, arguments))
        with contextlib.suppress(OSError):  # The iteration is stored, and must be announced.
            self._preflight.write(recorded.run.folder)
        if self._settings.receipt is not None:
            write_record(self._settings.receipt, self._receipt(recorded))
        lines = announce(recorded, functools.partial(display_path, self._config))
        return recorded.run.folder / recorded.iteration.folder, lines

    def _evaluation(self, profile: Sequence[KernelProfile]) -> Evaluation:
        tests = self._ledger.tests
        return Evaluation(
            source_hash=self._version.source_hash,
            backend=self._version.backend,
            has_reference=all(problem.reference for problem in self._problems),
            device=self._device,
            tests=tuple(tests[item] for item in self._items if item in tests),
            profile=tuple(profile),
            ranking_by=self._ranking_by,
            arch=self._settings.build.arch,
            nvcc_flags=self._settings.build.nvcc_flags,
        )

    def _receipt(self, recorded: Recorded) -> Receipt:
        problem_files = [path for problem in self._problems for path in problem.files()]
        test_files = {item.path for item in self._items}
        test_files |= {path.with_name("conftest.py") for path in (*test_files, self._version.home)}
        return Receipt(
            run=str(recorded.run.folder),
            iteration=recorded.iteration.iteration,
            memory=str(self._run.memory.path),
            topic=self._run.topic,
            problem_files=tuple(dict.fromkeys(map(os.path.normpath, problem_files))),
            test_files=tuple(sorted(map(str, test_files))),
            warnings=tuple(recorded.warnings),
        )


def _is_timed(test: TestRecord) -> bool:
    return test.status == "passed" and any(case.timing and case.source_hash for case in test.cases)


def _place_in_task(item: pytest.Item) -> tuple[bool, int, str]:
    shape = markers.shape_param(item) or markers.ShapeParam()
    return shape.is_benchmark, shape.position, record_name(item)
