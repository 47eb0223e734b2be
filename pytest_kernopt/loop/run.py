"""A run on disk: finding it, and adding an iteration to it."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.settings import Settings
from pytest_kernopt.loop import documents
from pytest_kernopt.loop.files import lock, read_record, timestamp, write_record, write_text
from pytest_kernopt.loop.judge import judge, overall_median_us
from pytest_kernopt.loop.memory import read_memory, remember
from pytest_kernopt.loop.records import (
    Evaluation,
    Iteration,
    Manifest,
    Scope,
    Strategy,
    folder_name,
)
from pytest_kernopt.loop.tags import parse_tags, proposal_tags
from pytest_kernopt.problems.sources import Sources

RUNS = "optimize_runs"
MANIFEST = "run_manifest.json"
RESULT = "benchmark_result.json"
PROPOSAL = "optimization_proposal.md"


@dataclass(frozen=True)
class Recorded:
    folder: Path
    iteration: Iteration
    best: Iteration | None


class Run:
    """Opening a run writes nothing, and refuses at once what would stop it from being recorded."""

    def __init__(self, kernel: Path, scope: Scope, settings: Settings) -> None:
        self.warnings: list[str] = []
        self._kernel = kernel
        self._scope = scope
        self._root = kernel.parent / RUNS
        self._memory = settings.memory or self._root / "global_strategy_memory.json"
        self._folder = settings.run_dir or (None if settings.new_run else self._latest())
        read_memory(self._memory)

        manifest = self._read_manifest()
        self._read_best(manifest)
        done = manifest.iterations
        if settings.max_iterations is not None and len(done) >= settings.max_iterations:
            raise SetupError(
                f"{self._folder} has reached --max-iterations={settings.max_iterations}. "
                "Raise the limit, or pass --kernopt-new-run."
            )
        self._tags = parse_tags(settings.tags or "")
        if settings.tags is None and self._folder and done:
            self._tags = proposal_tags(self._folder / done[-1].folder / PROPOSAL)

    def add(
        self,
        evaluation: Evaluation,
        sources: Sources,
        texts: Mapping[str, str],
        reports: Path | None,
    ) -> Recorded:
        """Store an iteration, with `texts` as files and a copy of the `reports` folder's."""
        run = self._folder = self._folder or self._create_folder()
        with lock(run / MANIFEST):
            before = self._read_manifest()
            iteration = self._next_iteration(run, before, evaluation)
            folder = run / iteration.folder
            folder.mkdir()
            main, *helpers = sources.files
            (run / iteration.kernel_path).write_bytes(sources.files[main])
            for name in helpers:
                if not name.startswith(".."):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(sources.files[name])
            if reports is not None:
                shutil.copytree(reports, folder, dirs_exist_ok=True)
            for name, text in texts.items():
                write_text(folder / name, text)
            write_record(folder / RESULT, evaluation)
            summary = documents.iteration_summary(iteration, evaluation)
            write_text(folder / "iteration_summary.md", summary)
            # The iteration exists from here on; what follows can be derived from it.
            manifest = Manifest.of(self._scope, (*before.iterations, iteration))
            write_record(run / MANIFEST, manifest)
            write_text(run / "final_summary.md", documents.final_summary(manifest))
            known = remember(self._memory, self._scope, evaluation.backend, run.name, iteration)
            write_text(folder / PROPOSAL, documents.proposal(iteration, evaluation, known))
        return Recorded(folder, iteration, manifest.best)

    def _next_iteration(self, run: Path, before: Manifest, evaluation: Evaluation) -> Iteration:
        first = before.iterations[-1].iteration + 1 if before.iterations else 0
        # A folder that the manifest lacks is left from a killed session.
        number = next(n for n in itertools.count(first) if not (run / folder_name(n)).exists())
        verdict = judge(evaluation, self._read_best(before), before.iterations)
        tags = self._tags
        if not tags and _is_waiting_for_verdict(before.iterations, evaluation):
            tags = before.iterations[-1].strategy.tags
        tags = tags or (("baseline",) if verdict.reason == "baseline" else ())
        return Iteration(
            iteration=number,
            created_at=timestamp(),
            kernel_path=f"{folder_name(number)}/{self._kernel.stem}_v{number}{self._kernel.suffix}",
            source_hash=evaluation.source_hash,
            has_reference=evaluation.has_reference,
            median_us=overall_median_us(evaluation),
            strategy=Strategy(tags, *verdict),
        )

    def _latest(self) -> Path | None:
        for run in runs_newest_first(self._root):
            try:
                if read_record(run / MANIFEST, Manifest).scope == self._scope:
                    return run
            except SetupError as error:
                self.warnings.append(f"passed over a run: {error}")
        return None

    def _create_folder(self) -> Path:
        self._root.mkdir(exist_ok=True)
        name = datetime.now(timezone.utc).strftime("run_%Y%m%d_%H%M%S")
        folder, copy = self._root / name, 1
        while True:
            try:
                folder.mkdir()
            except FileExistsError:
                copy += 1
                folder = self._root / f"{name}_{copy}"
            else:
                return folder

    def _read_manifest(self) -> Manifest:
        if self._folder is None or not (self._folder / MANIFEST).exists():
            return Manifest.of(self._scope, ())
        manifest = read_record(self._folder / MANIFEST, Manifest)
        for part, ours in vars(self._scope).items():
            if (theirs := getattr(manifest.scope, part)) != ours:
                raise SetupError(
                    f"the run in {self._folder} differs in its {part} ({theirs}; now {ours}), "
                    "so the two cannot be ranked. Name another --run-dir."
                )
        return manifest

    def _read_best(self, manifest: Manifest) -> Evaluation | None:
        if self._folder is None or manifest.best is None:
            return None
        try:
            return read_record(self._folder / manifest.best.folder / RESULT, Evaluation)
        except SetupError as error:
            raise SetupError(f"{error} Or start afresh with --kernopt-new-run.") from None


def runs_newest_first(root: Path) -> list[Path]:
    return sorted((path.parent for path in root.glob(f"run_*/{MANIFEST}")), reverse=True)


def latest_iteration(run: Path) -> Path:
    if not (run / MANIFEST).is_file():
        raise SetupError(f"{run} has no {MANIFEST}. Name a run's folder, as in {RUNS}/run_*.")
    if not (iterations := read_record(run / MANIFEST, Manifest).iterations):
        raise SetupError(f"{run} has no iteration yet. Run pytest --kernel=FILE first.")
    return run / iterations[-1].folder


def _is_waiting_for_verdict(iterations: tuple[Iteration, ...], evaluation: Evaluation) -> bool:
    """Whether the last tags were spent on an untimed try of this source, or on the old source."""
    if not iterations or iterations[-1].strategy.outcome != "inconclusive":
        return False
    others = [evaluation.source_hash, *(each.source_hash for each in iterations[-2:-1])]
    return iterations[-1].source_hash in others
