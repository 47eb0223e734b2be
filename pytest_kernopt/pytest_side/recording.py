"""Turning a session with `--kernel` into an iteration."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_kernopt import tables
from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.records import Device, KernelProfile
from pytest_kernopt.loop.documents import describe_iteration
from pytest_kernopt.loop.records import Evaluation, Scope
from pytest_kernopt.loop.run import PROPOSAL, Run
from pytest_kernopt.problems.sources import read_sources
from pytest_kernopt.pytest_side import markers
from pytest_kernopt.pytest_side.configuration import display_path, settings_of
from pytest_kernopt.pytest_side.ledger import Ledger, record_name


class Recording:
    """Made before the tests run, so that the snapshot is of the source that they load."""

    def __init__(
        self, config: pytest.Config, kernel: Path, items: Sequence[pytest.Item], device: Device
    ) -> None:
        self._config = config
        self._items = items
        self._device = device
        self._sources = read_sources(kernel)
        references = {markers.bind(item).problem.reference for item in items}
        self._has_reference = None not in references
        shapes = (f"{record_name(item)} {_dimensions(item)}" for item in items)
        scope = Scope(
            problem=_digest(sorted(read_sources(path).hash for path in references if path)),
            shapes=_digest(sorted(shapes)),
            device=device.name,
            tolerance=str(settings_of(config).tolerance) or Scope.tolerance,
        )
        self._run = Run(kernel, scope, settings_of(config))

    def finish(
        self, ledger: Ledger, profile: Sequence[KernelProfile], reports: Path | None
    ) -> tuple[Path, list[str]]:
        """Store the iteration. Returns its folder and the lines that announce it."""
        ran = [item for item in self._items if item in ledger.tests]
        tests = tuple(ledger.tests[item] for item in ran)
        hashes = {case.source_hash for test in tests for case in test.cases}
        if hashes - {None, self._sources.hash}:
            raise SetupError("the kernel was edited while its tests ran. Run them again.")
        evaluation = Evaluation(
            source_hash=self._sources.hash,
            backend="triton" if "triton" in self._sources.imports else "torch",
            has_reference=self._has_reference,
            device=self._device,
            tests=tests,
            profile=tuple(profile),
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

        lines = [*self._run.warnings, describe_iteration(recorded.iteration)]
        if (best := recorded.best) and best.median_us:
            median = tables.format_us(best.median_us)
            lines.append(f"best so far: iteration {best.iteration}, {median} (geometric mean)")
        proposal = display_path(self._config, recorded.folder / PROPOSAL)
        return recorded.folder, [*lines, f"plan the next version in {proposal}"]


def _dimensions(item: pytest.Item) -> list[tuple[str, str]]:
    """Without the seed: another seed is the same work."""
    shape: dict[str, object] = markers.shape_param(item) or {}
    return sorted((name, repr(value)) for name, value in shape.items() if name != "seed")


def _digest(parts: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()[:16]
