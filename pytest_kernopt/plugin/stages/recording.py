"""Turning a session with `--kernel` into an iteration."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import write_record
from pytest_kernopt.core.profiles import KernelProfile
from pytest_kernopt.core.settings import Rival, Settings
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.plugin.configuration import display_path, from_root, settings_of
from pytest_kernopt.plugin.ledger import Entry, Ledger
from pytest_kernopt.plugin.stages.plan import Plan
from pytest_kernopt.problems import format
from pytest_kernopt.profiling.report import Preflight
from pytest_kernopt.runs.history.announcement import announce
from pytest_kernopt.runs.history.assessment import NoDuel
from pytest_kernopt.runs.history.judge import judge_alone
from pytest_kernopt.runs.history.receipt import Receipt
from pytest_kernopt.runs.history.records import Evaluation
from pytest_kernopt.runs.history.run import Recorded, Run, Session, Version


class Unfinished(SetupError):
    pass


def read_version(settings: Settings) -> Version:
    """Before the tests run, so that the snapshot is of the source that they load."""
    assert settings.kernel is not None
    assert settings.home is not None
    sources = read_sources(settings.kernel)
    return Version(
        settings.home,
        sources,
        format.version_hash(settings.kernel, sources, settings.build),
        format.backend_of(settings.kernel, sources, settings.build.backend),
    )


class Recording:
    def __init__(self, config: pytest.Config, plan: Plan, version: Version, ledger: Ledger) -> None:
        self._plan = plan
        self._config = config
        self._absolute = functools.partial(from_root, config)
        self._settings = settings_of(config)
        self._version = version
        self._ledger = ledger
        self._run = Run(version, plan.scope, plan.title, self._settings)

    def needs_duels(self) -> bool:
        return judge_alone(self._evaluation(())) is None

    def rivals(self) -> list[Rival]:
        return self._run.rivals()

    def finish(
        self,
        preflight: Preflight,
        no_duel: NoDuel,
        profile: Sequence[KernelProfile],
        reports: Path | None,
    ) -> tuple[Path, list[str]]:
        """Store the iteration. Returns its folder and the lines that announce it."""
        evaluation = self._evaluation(profile)
        hashes = {case.source_hash for test in evaluation.tests for case in test.cases}
        if hashes - {None, self._version.source_hash}:
            raise SetupError("the kernel was edited while its tests ran. Run them again.")
        if not evaluation.failure and len(evaluation.tests) < len(self._plan.positions):
            raise Unfinished("the session stopped before all of the kernel's tests had run.")
        texts = {
            f"benchmark.{stream}.txt": "".join(
                f"--- {entry.record.name}\n{text}\n"
                for entry in self._entries()
                if (text := getattr(entry, stream))
            )
            for stream in ("stdout", "stderr")
        }
        arguments = [
            (each.prefix, Path(self._absolute(each.path)) if each.path else None, each.suffix)
            for each in self._plan.arguments
        ]
        recorded = self._run.add(Session(evaluation, texts, reports, no_duel, arguments))
        with contextlib.suppress(OSError):  # The iteration is stored, and must be announced.
            preflight.write(recorded.run.folder)
        if self._settings.receipt is not None:
            write_record(self._settings.receipt, self._receipt(recorded))
        lines = announce(recorded, functools.partial(display_path, self._config))
        return recorded.run.folder / recorded.iteration.folder, lines

    def _entries(self) -> list[Entry]:
        return list(filter(None, map(self._ledger.at, self._plan.positions)))

    def _evaluation(self, profile: Sequence[KernelProfile]) -> Evaluation:
        assert self._ledger.device is not None
        return Evaluation(
            source_hash=self._version.source_hash,
            backend=self._version.backend,
            has_reference=self._plan.has_reference,
            device=self._ledger.device,
            tests=tuple(entry.record for entry in self._entries()),
            profile=tuple(profile),
            ranking_by=self._plan.scope.ranking_by,
            arch=self._settings.build.arch,
            nvcc_flags=self._settings.build.nvcc_flags,
        )

    def _receipt(self, recorded: Recorded) -> Receipt:
        return Receipt(
            run=str(recorded.run.folder),
            iteration=recorded.iteration.iteration,
            memory=str(self._run.memory.path),
            topic=self._run.topic,
            problem_files=tuple(map(self._absolute, self._plan.problem_files)),
            test_files=tuple(map(self._absolute, self._plan.test_files)),
            warnings=tuple(recorded.warnings),
        )
