"""What the user asked for, read once from the command line and the ini file.

The checks by name, and which of them are on. docs/checks.md describes each.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from pytest_kernopt.core.errors import SetupError

DefaultCheck = Literal[
    "bounds",
    "poison",
    "inputs",
    "outputs",
    "state",
    "timed",
    "streams",
    "threads",
    "tampering",
    "floor",
    "tolerance",
    "flags",
    "decoys",
]
RequestedCheck = Literal["configs", "strided", "offset", "huge-stride", "ragged"]
Check = DefaultCheck | RequestedCheck
Names = str | Iterable[str]

BY_DEFAULT: tuple[str, ...] = get_args(DefaultCheck)
ON_REQUEST: tuple[str, ...] = get_args(RequestedCheck)


DEFAULT_SEED = 42
DEFAULT_TIMEOUT_S = 180.0
DEFAULT_BUILD_TIMEOUT_S = 900.0
DEFAULT_MAX_REGRESSION = 0.05
BACKENDS = ("cuda", "cutlass", "triton")


@dataclass(frozen=True)
class Checks:
    """What was switched on and off by name. Off wins."""

    on: frozenset[str] = frozenset()
    off: frozenset[str] = frozenset()

    def __contains__(self, check: Check) -> bool:
        return check not in self.off and (check in BY_DEFAULT or check in self.on)

    def switched(self, on: Names = (), off: Names = ()) -> Checks:
        added, removed = _parse(on), _parse(off)
        return Checks(self.on | added, self.off - added | removed)


def _parse(names: Names) -> frozenset[str]:
    words = names.replace(",", " ").split() if isinstance(names, str) else list(names)
    for word in words:
        if word != "all" and word not in (*BY_DEFAULT, *ON_REQUEST):
            raise SetupError(
                f"there is no check named {word!r:.60}. On by default: {', '.join(BY_DEFAULT)}. "
                f"On request: {', '.join(ON_REQUEST)}."
            )
    return frozenset((*BY_DEFAULT, *ON_REQUEST) if "all" in words else words)


@dataclass(frozen=True)
class Tolerance:
    """An element passes if |candidate - reference| <= atol + rtol * |reference|."""

    atol: float | None = None
    rtol: float | None = None

    @property
    def given(self) -> bool:
        return self.atol is not None or self.rtol is not None

    def __format__(self, digits: str) -> str:
        given = ((name, value) for name, value in vars(self).items() if value is not None)
        return ", ".join(f"{name}={value:{digits or 'g'}}" for name, value in given)

    def __str__(self) -> str:
        return format(self)

    def over(self, fallback: Tolerance) -> Tolerance:
        """This tolerance, with its gaps filled from `fallback`."""
        return Tolerance(
            fallback.atol if self.atol is None else self.atol,
            fallback.rtol if self.rtol is None else self.rtol,
        )


@dataclass(frozen=True)
class Sampling:
    """How many samples to take. `warmup` and `repeat` fix counts that are otherwise adaptive."""

    warmup: int | None = None
    repeat: int | None = None
    min_samples: int = 5
    max_time_s: float = 1.0


@dataclass(frozen=True)
class BuildOptions:
    """None stands for: find out."""

    backend: str | None = None
    arch: str | None = None
    nvcc_bin: str | None = None
    nvcc_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class OtherVersion:
    """Another version of the candidate, and how to make it run as it did before."""

    iteration: int
    path: Path
    source_hash: str
    build: BuildOptions
    autotune_choices: tuple[tuple[str, str], ...]
    # If it is not an iteration of the run.
    name: str | None = None

    @property
    def title(self) -> str:
        return self.name or f"iteration {self.iteration}"


@dataclass(frozen=True)
class Settings:
    kernel: Path | None = None
    # If the kernel is a copy that a run or a sweep made, the file that it began with.
    original: Path | None = None
    # By their labels, if there are several. `kernel` is then the first.
    kernels: dict[str, Path] = field(default_factory=dict)
    # The files that a glob found, and that are no kernels.
    passed_over: tuple[str, ...] = ()
    ref: Path | None = None
    dims: dict[str, object] = field(default_factory=dict)
    seed: int | None = None
    tolerance: Tolerance = Tolerance()
    checks: Checks = field(default_factory=Checks)
    sanitize: bool = False
    sanitizer_bin: str | None = None
    build: BuildOptions = BuildOptions()
    ptr_size: int | None = None
    gpu: int | None = None
    require_gpu: bool = False
    timer: str = "auto"
    warmup: int | None = None
    repeat: int | None = None
    isolate: bool = True
    timeout_s: float | None = None
    build_timeout_s: float = DEFAULT_BUILD_TIMEOUT_S
    ncu: bool = False
    ncu_bin: str | None = None
    under_ncu: bool = False
    record: bool = True
    # Where that was not asked for.
    why_not_recorded: str | None = None
    run_dir: Path | None = None
    new_run: bool = False
    max_iterations: int | None = None
    memory: Path | None = None
    tags: str | None = None
    against: str = "best"
    receipt: Path | None = None
    baseline: str | None = None
    max_regression: float = DEFAULT_MAX_REGRESSION

    @property
    def every_kernel(self) -> list[Path]:
        return list(self.kernels.values() or filter(None, [self.kernel]))

    @property
    def home(self) -> Path | None:
        """The file beside which the kernel's problem, tests and runs are."""
        return self.original or self.kernel

    @property
    def tool_timeout_s(self) -> float:
        """A test's deadline under ncu, under the sanitizer or in a duel, which take far longer."""
        return max(self.build_timeout_s, self.timeout_s or 0)
