"""What the user asked for, read once from the command line and the ini file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import GRADIENT_OF, Cache, Mode

Names = str | Iterable[str]
# An atol or an rtol is one number for every output, or a dict of numbers by output.
Allowance = float | Mapping[Any, float] | None

ALL_CHECKS = "all"
DEFAULT_SEED = 42
DEFAULT_TIMEOUT_S = 180.0
DEFAULT_BUILD_TIMEOUT_S = 900.0
DEFAULT_MAX_REGRESSION = 0.05


def is_gradient(name: object) -> bool:
    """Return whether this is the name of a gradient, and not of an output."""
    return str(name).startswith(GRADIENT_OF)


@dataclass(frozen=True)
class CheckSwitches:
    """The checks that were switched on or off by name, in order. The last switch holds."""

    switches: tuple[tuple[str, bool], ...] = ()

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.switches if name != ALL_CHECKS]

    @property
    def named_on(self) -> set[str]:
        """The checks that are switched on by their own names."""
        return {name for name, is_on in self.switches if is_on and self.state(name)} - {ALL_CHECKS}

    def state(self, check: str) -> bool | None:
        """Return whether a check was switched on or off, or None if it was left alone."""
        states = (is_on for name, is_on in reversed(self.switches) if name in (check, ALL_CHECKS))
        return next(states, None)

    def switched(self, on: Names = (), off: Names = ()) -> CheckSwitches:
        """Return these switches followed by more. A name in both `on` and `off` is off."""
        added = [(name, True) for name in _names("on", on)]
        added += [(name, False) for name in _names("off", off)]
        return CheckSwitches((*self.switches, *added))

    def refuse_unknown(self, defaults: Mapping[str, bool]) -> None:
        """Raise SetupError for a name that no check has. `defaults` tells which checks are on."""
        for name in self.names:
            if name not in defaults:
                raise SetupError(
                    f"there is no check named {name!r:.60}. "
                    f"On by default: {', '.join(check for check in defaults if defaults[check])}. "
                    f"On request: {', '.join(check for check in defaults if not defaults[check])}."
                )


def _names(argument: str, given: Names) -> list[str]:
    if isinstance(given, str):
        return given.replace(",", " ").split()
    names = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(name, str) for name in names):
        raise SetupError(f'`{argument}` is {given!r:.60}. Name checks, as in {argument}="state".')
    return names


@dataclass(frozen=True)
class Tolerance:
    """An element passes if |candidate - reference| <= atol + rtol * |reference|."""

    atol: float | None = None
    rtol: float | None = None
    # A declared tolerance may have these for single outputs, which `of` applies.
    by_output: tuple[tuple[str, Tolerance], ...] = ()

    @classmethod
    def checked(cls, atol: object, rtol: object, whose: str = "") -> Tolerance:
        """Return a tolerance from a user's values, or raise SetupError if one cannot be right.

        Each is a number, or a dict of numbers by an output's name or position.
        """
        general: dict[str, Any] = {}
        by_output: dict[str, dict[str, Any]] = {}
        for name, given in (("atol", atol), ("rtol", rtol)):
            if not isinstance(given, Mapping):
                general[name] = _from_zero_up(given, f"{whose}{name}")
                continue
            for key, value in given.items():
                output = f"output[{key}]" if type(key) is int else str(key)
                number = _from_zero_up(value, f"{whose}{name} of {output:.60}")
                by_output.setdefault(output, {})[name] = number
        return cls(**general, by_output=tuple((key, cls(**own)) for key, own in by_output.items()))

    @property
    def given(self) -> bool:
        return self.atol is not None or self.rtol is not None or bool(self.by_output)

    def __format__(self, digits: str) -> str:
        values = (("atol", self.atol), ("rtol", self.rtol))
        given = ((name, value) for name, value in values if value is not None)
        return ", ".join(f"{name}={value:{digits or 'g'}}" for name, value in given)

    def __str__(self) -> str:
        return format(self)

    def of(self, output: str) -> Tolerance:
        """Return what is declared for the output of this name."""
        general, own = Tolerance(self.atol, self.rtol), dict(self.by_output).get(output)
        return general if own is None else own.over(general)

    def for_outputs(self) -> Tolerance:
        """Return this tolerance without what it says of single gradients."""
        by_output = tuple((name, own) for name, own in self.by_output if not is_gradient(name))
        return Tolerance(self.atol, self.rtol, by_output)

    def over(self, fallback: Tolerance) -> Tolerance:
        """Return this tolerance with its gaps filled from `fallback`."""
        ours, theirs, none = dict(self.by_output), dict(fallback.by_output), Tolerance()
        # A plain number is for the outputs, and so fills no gap in a gradient's tolerance.
        by_output = {
            name: ours.get(name, none).over(theirs.get(name, none))
            if is_gradient(name)
            else self.of(name).over(fallback.of(name))
            for name in {**ours, **theirs}
        }
        return Tolerance(
            fallback.atol if self.atol is None else self.atol,
            fallback.rtol if self.rtol is None else self.rtol,
            tuple(by_output.items()),
        )


def _from_zero_up(value: object, what: str) -> float | None:
    if value is None:
        return None
    # Through float, which also takes the scalars of numpy and torch.
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(value, str) and (number := float(value)) >= 0:  # type: ignore[arg-type]
            return number
    raise SetupError(f"{what} must be a number from 0 up, not {value!r:.60}.")


@dataclass(frozen=True)
class Sampling:
    """How many samples to take. `warmup` and `repeat` fix counts that are otherwise adaptive."""

    warmup: int | None = None
    repeat: int | None = None
    min_samples: int = 5
    max_time_s: float = 1.0
    # A screening needs only rough times, for which one placement of the tensors is enough.
    is_rough: bool = False


@dataclass(frozen=True)
class Trial:
    """A call that the `values` check makes unasked, so that its outcome must fail nothing."""

    case: str
    # With None, it repeats the first call, to see whether the variations have left a trace.
    variation: str | None
    # It counts as a hang after this long.
    limit_s: float
    is_backward: bool = False


@dataclass
class VariationPlan:
    """What the `values` check is told for one test, besides whether it is on."""

    # If set, it tries every variation, and not only the cheap ones.
    is_thorough: bool = False
    # These are the run's baseline's outcomes, by case and by variation, if there is a baseline.
    baseline: Mapping[str, Mapping[str, str]] | None = None
    # An earlier attempt at the test ended in each of these trials, with this fault.
    lost: Mapping[Trial, str] = field(default_factory=dict)
    may_begin_trials: bool = True
    deadline_s: float = DEFAULT_TIMEOUT_S
    # The test's cases have spent this long on variations so far.
    spent_s: float = 0.0


@dataclass(frozen=True)
class BuildOptions:
    """How to build a candidate. An option that is None is detected."""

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
    # A version that is not an iteration of the run has a name.
    name: str | None = None

    @property
    def title(self) -> str:
        return self.name or f"iteration {self.iteration}"


@dataclass(frozen=True)
class Settings:
    """The options of one session. docs/options.md describes them."""

    kernel: Path | None = None
    # If the kernel is a copy that a run or a sweep made, this is the file that it began with.
    original: Path | None = None
    # If there are several kernels, these are all of them by label, and `kernel` is the first.
    kernels: dict[str, Path] = field(default_factory=dict)
    # A glob found these files, but they are not kernels.
    passed_over: tuple[str, ...] = ()
    ref: Path | None = None
    dims: dict[str, object] = field(default_factory=dict)
    seed: int | None = None
    tolerance: Tolerance = Tolerance()
    checks: CheckSwitches = field(default_factory=CheckSwitches)
    hold_values: bool = False
    strict: bool = False
    sanitize: bool = False
    sanitizer_bin: str | None = None
    build: BuildOptions = BuildOptions()
    ptr_size: int | None = None
    gpu: int | None = None
    require_gpu: bool = False
    mode: Mode = "forward"
    compile: bool = False
    csv: Path | None = None
    plot: Path | None = None
    trace: Path | None = None
    timer: str = "auto"
    cache: Cache = "cold"
    warmup: int | None = None
    repeat: int | None = None
    # A screening sets this, in place of pytest-benchmark's limits.
    sampling: Sampling | None = None
    isolate: bool = True
    warm: bool = False
    timeout_s: float | None = None
    build_timeout_s: float = DEFAULT_BUILD_TIMEOUT_S
    ncu: bool = False
    ncu_bin: str | None = None
    ncu_set: str = "full"
    under_ncu: bool = False
    record: bool = True
    # This is set if recording is off although the user did not switch it off.
    why_not_recorded: str | None = None
    run_dir: Path | None = None
    new_run: bool = False
    max_iterations: int | None = None
    memory: Path | None = None
    tags: str | None = None
    against: str = "best"
    report_file: Path | None = None
    baseline: str | None = None
    max_regression: float = DEFAULT_MAX_REGRESSION
    max_memory_regression: float | None = None

    @property
    def every_kernel(self) -> list[Path]:
        return list(self.kernels.values() or filter(None, [self.kernel]))

    @property
    def home(self) -> Path | None:
        """The file beside which the kernel's problem, tests and runs are."""
        return self.original or self.kernel

    @property
    def users_kernels(self) -> list[Path]:
        """The files that `--kernel` names, or the original if they are copies of one."""
        return [self.original] if self.original else self.every_kernel

    @property
    def tool_timeout_s(self) -> float:
        """A test's deadline under ncu, the sanitizer or paired timing, which take far longer."""
        return max(self.build_timeout_s, self.timeout_s or 0)
