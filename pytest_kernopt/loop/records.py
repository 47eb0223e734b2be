"""What a run stores. docs/runs.md describes the files; a change here is a change of format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_kernopt.base.profiles import KernelProfile
from pytest_kernopt.base.records import Device, Ranking, TestRecord, Timing

Outcome = Literal["positive", "negative", "rejected", "inconclusive"]


@dataclass(frozen=True)
class Scope:
    """What iterations must share to be ranked. `problem` and `shapes` are hashes."""

    problem: str
    shapes: str
    device: str
    tolerance: str = "the problem's"
    ranking_by: Ranking = "geom"
    checks_off: tuple[str, ...] = ()


@dataclass(frozen=True)
class Evaluation:
    """benchmark_result.json: all that was measured of one version."""

    source_hash: str
    backend: str
    has_reference: bool
    device: Device
    tests: tuple[TestRecord, ...]
    profile: tuple[KernelProfile, ...] = ()
    ranking_by: Ranking = "geom"

    def timings(self) -> dict[str, Timing]:
        return {
            case.label(test.name): case.timing
            for test in self.tests
            for case in test.cases
            if case.timing and test.status == "passed"
        }


@dataclass(frozen=True)
class Strategy:
    tags: tuple[str, ...]
    outcome: Outcome
    reason: str
    explanation: str


@dataclass(frozen=True)
class Iteration:
    iteration: int
    created_at: str
    kernel_path: str
    source_hash: str
    has_reference: bool
    median_us: float | None
    strategy: Strategy

    @property
    def folder(self) -> str:
        return folder_name(self.iteration)


@dataclass(frozen=True)
class RunMemory:
    """Each outcome's strategies, as lists of tags."""

    current_run: dict[str, tuple[tuple[str, ...], ...]]


@dataclass(frozen=True)
class Manifest:
    """run_manifest.json. Paths are relative to the run's folder."""

    scope: Scope
    best_iteration: int | None
    best_kernel_path: str | None
    strategy_memory: RunMemory
    iterations: tuple[Iteration, ...]

    @classmethod
    def of(cls, scope: Scope, iterations: tuple[Iteration, ...]) -> Manifest:
        best = _best(iterations)
        latest = {
            each.strategy.tags: each.strategy.outcome
            for each in iterations
            if is_remembered(each.strategy)
        }
        current_run = {
            outcome: tuple(tags for tags in latest if latest[tags] == outcome)
            for outcome in ("positive", "negative", "rejected")
        }
        number, path = (best.iteration, best.kernel_path) if best else (None, None)
        return cls(scope, number, path, RunMemory(current_run), iterations)

    @property
    def best(self) -> Iteration | None:
        return _best(self.iterations)


def folder_name(iteration: int) -> str:
    return f"iter_v{iteration}"


def is_remembered(strategy: Strategy) -> bool:
    return bool(strategy.tags) and strategy.outcome != "inconclusive"


def proved_wrong(iterations: Sequence[Iteration]) -> dict[str, int]:
    """The sources that gave a wrong result, each with an iteration in which it did."""
    wrong = (each for each in iterations if each.strategy.reason == "wrong_result")
    return {each.source_hash: each.iteration for each in wrong}


def _best(iterations: tuple[Iteration, ...]) -> Iteration | None:
    """Each positive iteration beat the one before it."""
    wrong = proved_wrong(iterations)
    positive = (each for each in reversed(iterations) if each.strategy.outcome == "positive")
    return next((each for each in positive if each.source_hash not in wrong), None)
