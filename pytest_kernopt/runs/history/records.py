"""The records that a run stores, and how their scopes and strategy tags are spelled.

docs/runs.md describes the files. A change here is a change of their format.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, Literal

from pytest_kernopt.core import cache
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import (
    Cache,
    CaseRecord,
    Device,
    KernelProfile,
    Mode,
    Ranking,
    Record,
    TestRecord,
    Timing,
)
from pytest_kernopt.core.settings import ALL_CHECKS, CheckSwitches
from pytest_kernopt.core.stats import Speedup

Outcome = Literal["positive", "negative", "rejected", "inconclusive"]
Tags = tuple[str, ...]

# Format 1 spells `all` as this list. It must not grow with the checks, or a stored run with every
# check off could not be continued.
_ALL_CHECKS_AS_STORED = (
    "bounds configs decoys flags floor huge-stride inputs offset outputs poison ragged state "
    "streams strided tampering threads timed tolerance"
)
PROBLEMS_TOLERANCE = "the problem's"

TAGS_HEADING = "## Strategy tags"
MAX_PROPOSAL_BYTES = 4 << 20
_MAX_TAGS, _MAX_TAG_LENGTH = 32, 200


class Scope(Record, frozen=True):
    """What iterations must share to be ranked. `problem`, `shapes` and `tests` are hashes."""

    problem: str
    shapes: str
    device: str
    tests: str = ""
    tolerance: str = PROBLEMS_TOLERANCE
    ranking_by: Ranking = "geom"
    checks_off: tuple[str, ...] = ()
    ptr_size: int | None = None
    mode: Mode = "forward"
    cache: Cache = "cold"


class Title(Record, frozen=True):
    """A scope's problem and shapes, in words for people."""

    problem: str
    shapes: str


class Evaluation(Record, frozen=True):
    """All that was measured of one version. It is stored as benchmark_result.json."""

    source_hash: str
    backend: str
    has_reference: bool
    device: Device
    tests: tuple[TestRecord, ...]
    profile: tuple[KernelProfile, ...] = ()
    ranking_by: Ranking = "geom"
    arch: str | None = None
    nvcc_flags: tuple[str, ...] = ()

    @property
    def failure(self) -> TestRecord | None:
        """The first test that failed, if any did."""
        return next((test for test in self.tests if test.status == "failed"), None)

    def ranked_cases(self) -> dict[str, CaseRecord]:
        """Return the timed cases by label, without those that a test times beside the candidate."""
        timed = {
            case.label(test.name): case
            for test in self.tests
            for case in test.cases
            if case.timing and test.status == "passed"
        }
        return {label: case for label, case in timed.items() if case.source_hash} or timed

    def autotune_choices(self) -> dict[str, str]:
        cases = (case for test in self.tests for case in test.cases)
        return {key: choice for case in cases for key, choice in case.autotune_choices.items()}

    def timings(self) -> dict[str, Timing]:
        """Return the ranked cases' timings by label."""
        return {label: case.timing for label, case in self.ranked_cases().items() if case.timing}


class Comparison(Record, frozen=True):
    """A version's speedup over iteration number `against`, overall and for each case."""

    against: int
    speedup: Speedup
    cases: dict[str, Speedup]
    margin: float
    # The speedup of the means settles a tie. It is None unless the two were timed in turns.
    mean_speedup: Speedup | None = None
    # This says why stored times were compared, if the two were not timed in turns.
    why_stored: str | None = None


class Strategy(Record, frozen=True):
    """The tags of an iteration's idea, and the verdict on it."""

    tags: Tags
    outcome: Outcome
    reason: str
    explanation: str


class Iteration(Record, frozen=True):
    """One evaluated version, as the manifest lists it. `iteration` is its number."""

    iteration: int
    created_at: str
    kernel_path: str
    source_hash: str
    has_reference: bool
    median_us: float | None
    strategy: Strategy
    # The first is the one that it was judged by.
    comparisons: tuple[Comparison, ...] = ()
    full_report: str | None = None
    # With --kernel, these arguments make pytest select its profiled tests from the run's folder.
    arguments: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for path in map(PurePosixPath, filter(None, (self.kernel_path, self.full_report))):
            if path.parts[:1] != (self.folder,) or ".." in path.parts:
                raise ValueError(f"{path} is not in {self.folder}")

    @property
    def folder(self) -> str:
        return folder_name(self.iteration)


class RunMemory(Record, frozen=True):
    """Each outcome's strategies, as lists of tags."""

    current_run: dict[str, tuple[Tags, ...]]


class Manifest(Record, frozen=True):
    """The contents of run_manifest.json. Its paths are relative to the run's folder."""

    run_id: str
    title: Title
    scope: Scope
    # This is the user's file, beside which the problem and its tests are.
    source_path: str
    max_iterations: int | None
    best_iteration: int | None
    best_kernel_path: str | None
    strategy_memory: RunMemory
    iterations: tuple[Iteration, ...]

    def __post_init__(self) -> None:
        numbers = range(len(self.iterations))
        if [iteration.iteration for iteration in self.iterations] != list(numbers):
            raise ValueError("its iterations are not numbered from 0 without gaps")
        named = {step.against for iteration in self.iterations for step in iteration.comparisons}
        if not {self.best_iteration, *named} <= {None, *numbers}:
            raise ValueError("it names an iteration that it does not have")

    @property
    def best(self) -> Iteration | None:
        return None if self.best_iteration is None else self.iterations[self.best_iteration]


def folder_name(iteration: int) -> str:
    return f"iter_v{iteration}"


def dimensions(shape: Mapping[str, Any]) -> str:
    """Return a shape as text. The seed is left out, since another seed is the same work."""
    return " ".join(f"{name}={shape[name]!r}" for name in sorted(shape) if name != "seed")


def shapes_hash(shapes: Iterable[Mapping[str, Any]]) -> str:
    return cache.digest(*sorted(set(map(dimensions, shapes))))


def checks_off_in_scope(switches: CheckSwitches) -> tuple[str, ...]:
    """Return the names of the checks that are switched off, as a scope stores them."""
    off = {name for name, is_on in switches.switches if not is_on}
    return tuple(sorted(_ALL_CHECKS_AS_STORED.split() if ALL_CHECKS in off else off))


def parse_tags(text: str) -> Tags:
    """Parse comma-separated tags into one spelling and order, so that a strategy is known again."""
    # Control characters would steer a terminal.
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", unicodedata.normalize("NFKC", text).casefold())
    tags = {"_".join(part.replace("`", "").split()) for part in re.split("[,、]", text)} - {""}
    if len(tags) > _MAX_TAGS or any(len(tag) > _MAX_TAG_LENGTH for tag in tags):
        raise SetupError(
            f"a strategy has at most {_MAX_TAGS} tags of {_MAX_TAG_LENGTH} characters. Name each "
            f"idea in a word or two, in --kernopt-tags or under the proposal's {TAGS_HEADING}."
        )
    return tuple(sorted(tags))
