"""A run as it lies on disk, for reading."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import read_record
from pytest_kernopt.core.sources import Sources, read_sources
from pytest_kernopt.runs.history import layout, ranking
from pytest_kernopt.runs.history.records import Evaluation, Iteration, Manifest


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    manifest: Manifest
    _evaluations: dict[int, Evaluation] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> StoredRun:
        if not (folder / layout.MANIFEST).is_file():
            raise SetupError(f"{folder} has no {layout.MANIFEST}. Name one of {layout.RUNS}/run_*.")
        manifest = read_record(folder / layout.MANIFEST, Manifest)
        if not manifest.iterations:
            raise SetupError(f"{folder} has no iteration yet. Run pytest --kernel=FILE first.")
        return cls(folder, manifest)

    @property
    def iterations(self) -> tuple[Iteration, ...]:
        return self.manifest.iterations

    @property
    def leader(self) -> Iteration | None:
        """The fastest. It differs from the best only while it lacks its full report."""
        return ranking.fastest(self.iterations, self.iterations)

    @property
    def next_proposal(self) -> Path:
        return self.folder / self.iterations[-1].folder / layout.PROPOSAL

    def evaluation(self, iteration: Iteration) -> Evaluation:
        if iteration.iteration not in self._evaluations:
            path = self.folder / iteration.folder / layout.RESULT
            self._evaluations[iteration.iteration] = read_record(path, Evaluation)
        return self._evaluations[iteration.iteration]

    def sources(self, iteration: Iteration) -> Sources:
        return read_sources(self.folder / iteration.kernel_path)


def autotune_choices_of(kernel: Path | None) -> dict[str, str]:
    """Those that a snapshot was timed with. Any other file has none."""
    for folder in kernel.parents if kernel else ():
        if folder.name.startswith("iter_v") and (folder / layout.RESULT).is_file():
            return read_record(folder / layout.RESULT, Evaluation).autotune_choices()
    return {}
