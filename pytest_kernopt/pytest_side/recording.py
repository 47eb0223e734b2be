"""Turning a session with `--kernel` into an iteration."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_kernopt import tables
from pytest_kernopt.base import cache
from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.profiles import KernelProfile
from pytest_kernopt.base.records import Device, Ranking
from pytest_kernopt.contracts import detect
from pytest_kernopt.loop.documents import describe_iteration
from pytest_kernopt.loop.records import Evaluation, Scope
from pytest_kernopt.loop.run import PROPOSAL, Run
from pytest_kernopt.preflight.report import Preflight
from pytest_kernopt.problems.sources import read_sources
from pytest_kernopt.pytest_side import markers
from pytest_kernopt.pytest_side.configuration import display_path, settings_of
from pytest_kernopt.pytest_side.ledger import Ledger, record_name


class Recording:
    """Made before the tests run, so that the snapshot is of the source that they load."""

    def __init__(
        self,
        config: pytest.Config,
        kernel: Path,
        items: Sequence[pytest.Item],
        device: Device,
        preflight: Preflight,
    ) -> None:
        self._config = config
        self._items = items
        self._device = device
        self._preflight = preflight
        self._sources = read_sources(kernel)
        options = settings_of(config).build
        self._hash = detect.version_hash(kernel, self._sources, options)
        self._backend = detect.backend_of(kernel, self._sources, options.backend)
        bound = (markers.bind(item).problem for item in items)
        problems = {(each.reference, each.task_file): each for each in bound}.values()
        self._has_reference = all(problem.reference for problem in problems)
        ranking_by, *others = {problem.task.ranking_by for problem in problems}
        self._ranking_by: Ranking = "geom" if others else ranking_by
        if self._ranking_by == "last":  # It must be the same shape in whatever order they run.
            self._items = sorted(items, key=_place_in_task)
        shapes = (f"{record_name(item)} {_dimensions(item)}" for item in items)
        scope = Scope(
            problem=cache.digest(*sorted({problem.source_hash() for problem in problems})),
            shapes=cache.digest(*sorted(shapes), settings_of(config).ptr_size),
            device=device.name,
            tolerance=str(settings_of(config).tolerance) or Scope.tolerance,
            ranking_by=self._ranking_by,
            checks_off=tuple(sorted(settings_of(config).checks.off)),
        )
        self._run = Run(kernel, scope, settings_of(config))

    def finish(
        self, ledger: Ledger, profile: Sequence[KernelProfile], reports: Path | None
    ) -> tuple[Path, list[str]]:
        """Store the iteration. Returns its folder and the lines that announce it."""
        ran = [item for item in self._items if item in ledger.tests]
        tests = tuple(ledger.tests[item] for item in ran)
        hashes = {case.source_hash for test in tests for case in test.cases}
        if hashes - {None, self._hash}:
            raise SetupError("the kernel was edited while its tests ran. Run them again.")
        evaluation = Evaluation(
            source_hash=self._hash,
            backend=self._backend,
            has_reference=self._has_reference,
            device=self._device,
            tests=tests,
            profile=tuple(profile),
            ranking_by=self._ranking_by,
        )
        texts = {
            f"benchmark.{stream}.txt": "".join(
                f"--- {record_name(item)}\n{text}\n"
                for item in ran
                if (text := ledger.printed.get(item, ("", ""))[index])
            )
            for index, stream in enumerate(("stdout", "stderr"))
        }
        recorded = self._run.add(evaluation, self._sources, texts, reports)
        self._preflight.write(recorded.folder.parent)

        lines = [*self._run.warnings, describe_iteration(recorded.iteration)]
        if (best := recorded.best) and best.median_us:
            median, ranking = tables.format_us(best.median_us), tables.RANKINGS[self._ranking_by]
            lines.append(f"best so far: iteration {best.iteration}, {median} ({ranking})")
        proposal = display_path(self._config, recorded.folder / PROPOSAL)
        return recorded.folder, [*lines, f"plan the next version in {proposal}"]


def _dimensions(item: pytest.Item) -> list[tuple[str, str]]:
    """Without the seed: another seed is the same work."""
    shape: dict[str, object] = markers.shape_param(item) or {}
    return sorted((name, repr(value)) for name, value in shape.items() if name != "seed")


def _place_in_task(item: pytest.Item) -> tuple[bool, int, str]:
    shape = markers.shape_param(item) or markers.ShapeParam()
    return shape.is_benchmark, shape.position, record_name(item)
