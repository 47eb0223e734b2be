"""Reads pytest's options into frozen settings, and refuses bad values by name."""

import contextlib
import dataclasses
import importlib.util
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_kernopt.backends.nvcc.toolchain import parse_arch
from pytest_kernopt.core import settings
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import typed_path
from pytest_kernopt.plugin import kernel_files, xdist
from pytest_kernopt.plugin.extensions import known_formats
from pytest_kernopt.plugin.options import max_settings, value_of, with_ini_keys
from pytest_kernopt.problems.format import fits_a_format
from pytest_kernopt.problems.shapes import parse_number
from pytest_kernopt.runs.gate.verdicts import parse_limit
from pytest_kernopt.runs.history import run
from pytest_kernopt.runs.history.layout import RUNS, original_of
from pytest_kernopt.runs.traces import problem_to_trace
from pytest_kernopt.runs.tuning.knobs import EXAMPLE
from pytest_kernopt.runs.tuning.space import Space

# In a worker, this holds the sweep's copies that its controller wrote.
SWEPT = pytest.StashKey[dict[str, Path]]()
# This holds a sweep's settings, if the controller has yet to choose which of them to test.
SPACE = pytest.StashKey[Space]()
_SETTINGS = pytest.StashKey[settings.Settings]()


@contextlib.contextmanager
def as_usage_error(config: pytest.Config | None = None) -> Iterator[None]:
    """Turn a SetupError into a usage error, which stops the session with exit code 4."""
    try:
        yield
    except SetupError as error:
        message = with_ini_keys(config, str(error)) if config else error
        raise pytest.UsageError(f"kernopt: {message}") from None


def settings_of(config: pytest.Config) -> settings.Settings:
    """Return the session's settings, which are read on first use."""
    if _SETTINGS not in config.stash:
        config.stash[_SETTINGS] = _read(config)
    return config.stash[_SETTINGS]


def replace_settings(config: pytest.Config, **changes: Any) -> None:
    config.stash[_SETTINGS] = dataclasses.replace(settings_of(config), **changes)


def sweep_over(config: pytest.Config, copies: dict[str, Path]) -> None:
    """Make these copies the session's kernels. It must come before collection."""
    replace_settings(config, kernel=next(iter(copies.values())), kernels=copies)


def every_copy(config: pytest.Config, space: Space) -> dict[str, Path]:
    """Write a copy for every setting, for a sweep that cannot screen."""
    if space.size > (limit := max_settings(config)):
        raise SetupError(
            f"{space.kernel} has {space.size:,} settings; the limit is {limit:,}. A search among "
            "them needs times and workers, and does not go with -n. List fewer values, or raise "
            "--kernopt-max-settings."
        )
    return space.copies(space.points())


def refuse_single_setting(space: Space) -> None:
    if space.size == 1:
        raise SetupError(
            f"{space.kernel} marks nothing to sweep, and launches no `triton.autotune` list of its "
            f"own. List the values, as in {EXAMPLE}."
        )


def display_path(config: pytest.Config, path: Path) -> str:
    """Return a short form of a path that works from where the user typed the command."""
    relative = os.path.relpath(path, config.invocation_params.dir)
    return min(relative, str(path), key=len)


def from_root(config: pytest.Config, relative: str) -> str:
    """Return the absolute form of a path that is relative to pytest's rootdir."""
    return os.path.normpath(config.rootpath / relative)


def _read(config: pytest.Config) -> settings.Settings:
    option = config.option
    needs_this_process = any(
        config.getoption(name, False) for name in ("usepdb", "trace", "setuponly")
    )
    under_ncu = option.kernopt_under_ncu
    kernels, passed_over = _kernels(config)
    several = kernel_files.labelled(kernels) if len(kernels) > 1 else {}
    if option.kernopt_sweep:
        several = config.stash.get(SWEPT, {}) or _swept(config, kernels)
        kernels = list(several.values())
    is_isolated = not (option.kernopt_no_isolation or needs_this_process or under_ncu)
    kernel = kernels[0] if kernels else None
    original = original_of(kernel) if kernel else None
    wants_record = not (
        option.kernopt_no_record or under_ncu or config.getoption("setuponly", False)
    )
    why_not_recorded = _why_not_recorded(config, kernels, original) if wants_record else None
    if under_ncu and (option.kernopt_ncu or option.kernopt_sanitize):
        raise SetupError("--kernopt-under-ncu does not go with --ncu or --kernopt-sanitize.")
    if trace := _output(config, "trace", ".jsonl"):
        problem_to_trace(original or kernel, _path(config, "ref"), trace)
    gpu, baseline = value_of(config, "gpu"), option.kernopt_baseline
    limit, report_file = _limit(config, "max-regression"), os.environ.get(run.REPORT_VARIABLE)
    return settings.Settings(
        kernel=kernel,
        original=original,
        kernels=several,
        passed_over=tuple(display_path(config, path) for path in passed_over),
        ref=_path(config, "ref"),
        dims=dict(map(_dimension, dimensions_given(config))),
        seed=value_of(config, "seed"),
        tolerance=settings.Tolerance.checked(value_of(config, "atol"), value_of(config, "rtol")),
        checks=settings.CheckSwitches().switched(
            value_of(config, "checks-on") or (), value_of(config, "checks-off") or ()
        ),
        hold_values=value_of(config, "hold-values"),
        strict=value_of(config, "strict"),
        sanitize=option.kernopt_sanitize,
        sanitizer_bin=value_of(config, "sanitizer-bin"),
        build=_build_options(config),
        ptr_size=value_of(config, "ptr-size"),
        gpu=xdist.gpu_for(config) if gpu is None else gpu,
        require_gpu=option.kernopt_require_gpu,
        mode=value_of(config, "mode") or "forward",
        compile=value_of(config, "compile"),
        csv=_output(config, "csv", ".csv"),
        plot=_output(config, "plot", ".svg", ".png"),
        trace=trace,
        timer=value_of(config, "timer") or "auto",
        cache=value_of(config, "cache") or "cold",
        warmup=value_of(config, "warmup"),
        repeat=value_of(config, "repeat"),
        isolate=is_isolated or option.kernopt_screening is not None,
        warm=value_of(config, "warm"),
        timeout_s=value_of(config, "timeout"),
        build_timeout_s=value_of(config, "build-timeout") or settings.DEFAULT_BUILD_TIMEOUT_S,
        ncu=option.kernopt_ncu,
        ncu_bin=value_of(config, "ncu-bin"),
        ncu_set=value_of(config, "ncu-set") or "full",
        under_ncu=under_ncu,
        record=wants_record and not why_not_recorded,
        why_not_recorded=why_not_recorded,
        run_dir=_path(config, "run-dir"),
        new_run=option.kernopt_new_run,
        max_iterations=value_of(config, "max-iterations"),
        memory=_path(config, "memory"),
        tags=option.kernopt_tags,
        against=value_of(config, "against") or "best",
        report_file=None if report_file is None else Path(report_file),
        baseline=baseline,
        max_regression=settings.DEFAULT_MAX_REGRESSION if limit is None else limit,
        max_memory_regression=_limit(config, "max-memory-regression"),
    )


def _limit(config: pytest.Config, name: str) -> float | None:
    """Return one of the gate's limits. Its ini key may stand in a session that has no gate."""
    option, text = f"--kernopt-{name}", value_of(config, name)
    if config.getoption(option) is not None and config.option.kernopt_baseline is None:
        raise SetupError(f"{option} gates nothing without --kernopt-baseline. Add it.")
    return None if text is None else parse_limit(text, option)


def _kernels(config: pytest.Config) -> tuple[list[Path], list[Path]]:
    """Return the kernels that `--kernel` names, and the files of a glob that fit no format."""
    if (values := config.option.kernopt_kernel) is None:
        return [], []
    base, test_patterns = config.invocation_params.dir, config.getini("python_files")

    def fits(path: Path) -> bool:
        return fits_a_format(known_formats(config, [path]), path, _path(config, "ref"))

    kernels, passed_over = kernel_files.named_by(values, base, test_patterns, fits)
    if len(kernels) > 1 and (config.option.kernopt_ncu or config.option.kernopt_under_ncu):
        raise SetupError(f"ncu profiles one kernel file, and --kernel names {len(kernels)}.")
    return kernels, passed_over


def _swept(config: pytest.Config, kernels: list[Path]) -> dict[str, Path]:
    """Return a sweep's copies by setting: all under xdist, else one until the others are chosen."""
    option = config.option
    if len(kernels) != 1:
        raise SetupError("--kernopt-sweep varies the constants of one file. Name it with --kernel.")
    if option.kernopt_ncu or option.kernopt_under_ncu or option.kernopt_baseline is not None:
        raise SetupError("--kernopt-sweep does not go with ncu or a baseline. Run it by itself.")
    space = Space(kernels[0])
    if not space.mentions_autotune:
        refuse_single_setting(space)
    if why := space.why_apart:
        raise SetupError(
            f"copies of {space.kernel} might run one another's code, as {why}. "
            "Run one setting at a time."
        )
    if not xdist.is_node(config) and not xdist.is_coordinator(config):
        config.stash[SPACE] = space
        return space.copies([space.own])
    if not space.has_marks:
        raise SetupError(
            f"{space.kernel} marks no constants, and autotune lists cannot be swept under xdist. "
            "Leave out -n: a sweep compiles on all cores by itself."
        )
    return every_copy(config, space)


def _why_not_recorded(
    config: pytest.Config, kernels: list[Path], original: Path | None
) -> str | None:
    if config.option.kernopt_sweep:
        return "a sweep only ranks. Write the best setting into the kernel, and run that"
    if len(kernels) > 1:
        return "several kernels are ranked, and only one at a time becomes an iteration"
    if not kernels or config.option.kernopt_run_dir:
        return None
    runs = (original or kernels[0]).parent / RUNS
    folder = runs if runs.exists() else runs.parent
    if folder.exists() and not os.access(folder, os.W_OK):
        return f"{folder} is read-only. To keep a run, name a --run-dir and a --kernopt-memory"
    return None


def _build_options(config: pytest.Config) -> settings.BuildOptions:
    arch, flags = value_of(config, "arch"), value_of(config, "nvcc-flags") or ""
    try:
        nvcc_flags = tuple(shlex.split(flags))
    except ValueError as error:
        raise SetupError(f"--kernopt-nvcc-flags is {flags!r}: {error}. Correct it.") from None
    return settings.BuildOptions(
        backend=None if (backend := value_of(config, "backend")) == "auto" else backend,
        arch=parse_arch(arch),
        nvcc_bin=value_of(config, "nvcc-bin"),
        nvcc_flags=nvcc_flags,
    )


def _path(config: pytest.Config, name: str) -> Path | None:
    """Return a path option. It starts at rootdir if it comes from the ini file."""
    text = value_of(config, name)
    if text is None:
        return None
    from_ini = config.getoption(f"--kernopt-{name}") is None
    base = config.rootpath if from_ini else config.invocation_params.dir
    return typed_path(text, base)


def _output(config: pytest.Config, name: str, *suffixes: str) -> Path | None:
    """Return the file that an option asks for. What would stop it is refused before any test."""
    if (path := _path(config, name)) is None:
        return None
    # The suffix also keeps a forgotten value from making a test file the output.
    if path.suffix.lower() not in suffixes or os.path.isdir(path):
        raise SetupError(f"--kernopt-{name} is {path}. Name a {' or '.join(suffixes)} file.")
    if name == "plot" and not importlib.util.find_spec("matplotlib"):
        raise SetupError("--kernopt-plot needs matplotlib: pip install 'pytest-kernopt[report]'")
    return path


def dimensions_given(config: pytest.Config) -> list[str]:
    """Return each NAME=VALUE. The dtype is one, so that tests, runs and baselines all tell it."""
    dtype = config.option.kernopt_dtype
    return [*(config.option.kernopt_dim or ()), *([] if dtype is None else [f"dtype={dtype}"])]


def _dimension(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    if not name.isidentifier() or not value:
        raise SetupError(f"--kernopt-dim is {text!r}; it must be NAME=VALUE, as in size=1024.")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", value):
        raise SetupError(
            f"--{name} is {value!r}. Write it with no commas, or as {value.replace(',', '_')}."
        )
    return name, {"true": True, "false": False}.get(value.lower(), parse_number(value))
