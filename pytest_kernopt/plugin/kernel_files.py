"""Which files `--kernel` names: it may be repeated, or given a list or a glob.

`--ref` and `--M=4096`, rewritten rather than declared so that they clash with no conftest.py.
"""

import glob
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import typed_path
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.problems.problem import find_problem
from pytest_kernopt.runs.history.layout import RUNS, home_of, registers_operators

# Tells whether a file is a candidate in any known format.
Fits = Callable[[Path], bool]

MAX_KERNELS = 100
_MAX_MATCHES = 10_000
_NEVER_KERNELS = ("reference.py", "conftest.py", "__init__.py")

SHORT_FORMS = (
    *("--ref", "--seed", "--atol", "--rtol", "--gpu", "--warmup", "--repeat"),
    *("--run-dir", "--max-iterations", "--ncu-bin"),
    *("--backend", "--arch", "--ptr-size", "--nvcc-bin"),
)


def named_by(
    values: Sequence[str], base: Path, test_patterns: Sequence[str], fits_a_format: Fits
) -> tuple[list[Path], list[Path]]:
    """The kernels, and what else a glob found that might have been meant as one."""
    found: list[Path] = []
    others: list[Path] = []
    for value in values:
        is_list = "," in value and not typed_path(value, base).exists()
        for text in filter(None, map(str.strip, value.split(","))) if is_list else [value]:
            path = typed_path(text, base)
            is_glob = glob.escape(text) != text and not path.exists()
            for each in _matches(text, base, test_patterns, fits_a_format) if is_glob else [path]:
                (others if is_glob and not fits_a_format(each) else found).append(each)
    if not found:
        raise SetupError("--kernel names no file. Name a .py or .cu file.")
    if len(found := list(dict.fromkeys(found))) > MAX_KERNELS:
        raise SetupError(f"--kernel names {len(found)} files; the limit is {MAX_KERNELS}.")
    return found, others


def labelled(kernels: Sequence[Path]) -> dict[str, Path]:
    """By their paths from the folder that holds them all."""
    common = os.path.commonpath([path.parent for path in kernels])
    return {os.path.relpath(path, common): path for path in kernels}


def check_together(kernels: Sequence[Path], ref: Path | None) -> None:
    first, *others = kernels
    problem = find_problem(home_of(first), ref)
    for path in others:
        if find_problem(home_of(path), ref) != problem:
            raise SetupError(
                f"{first} and {path} are of different problems, so they cannot be ranked. "
                "Run them apart, or name one problem with --ref."
            )
    if len(names := [each.name for each in kernels if registers_operators(read_sources(each))]) > 1:
        raise SetupError(
            f"{names[0]} and {names[1]} both register torch operators, whose names one process "
            "cannot keep apart. Run them one at a time."
        )


def could_be_kernel(path: Path, test_patterns: Sequence[str]) -> bool:
    """By its name, as a shell's glob also finds the reference and the tests."""
    is_test = path.suffix == ".py" and any(map(path.match, test_patterns))
    return path.suffix in (".py", ".cu") and not is_test and path.name not in _NEVER_KERNELS


def _matches(
    pattern: str, base: Path, test_patterns: Sequence[str], fits_a_format: Fits
) -> list[Path]:
    names = glob.iglob(os.path.expanduser(pattern), root_dir=base, recursive=True)
    paths = sorted(typed_path(name, base) for name in itertools.islice(names, _MAX_MATCHES + 1))
    if len(paths) > _MAX_MATCHES:
        raise SetupError(f"--kernel={pattern} matches over {_MAX_MATCHES:,} files. Narrow it.")
    # A run's snapshots are found only by a pattern that asks for them.
    paths = [each for each in paths if RUNS in pattern or not _is_in_a_run(each, base)]
    kernels = [p for p in paths if could_be_kernel(p, test_patterns)]
    if not any(map(fits_a_format, kernels)):
        found = f"{len(paths)} files, none of them a kernel" if paths else "no file"
        raise SetupError(f"--kernel={pattern} matches {found}. Check the pattern.")
    return kernels


def _is_in_a_run(path: Path, base: Path) -> bool:
    return RUNS in Path(os.path.relpath(path, base)).parts


def expand_options(args: Sequence[str]) -> list[str]:
    options, rest = split_at_separator(args)
    expanded = []
    for arg, following in zip(options, [*options[1:], "--"], strict=False):
        # With no value it is a project's own flag, such as a bare --gpu.
        has_value = "=" in arg or (following.isdigit() if arg == "--gpu" else following[:1] != "-")
        is_ours = arg.partition("=")[0] in SHORT_FORMS and has_value
        expanded.append(f"--kernopt-{arg[2:]}" if is_ours else arg)
    return expanded + rest


def gather_kernels(
    args: Sequence[str], test_patterns: Sequence[str], fits_a_format: Fits
) -> list[str]:
    """`--kernel conv_*.py` comes from the shell as one value and then paths."""
    options, rest = split_at_separator(args)
    gathered = []
    while options:
        gathered.append(arg := options.pop(0))
        if arg.partition("=")[0] != "--kernel":
            continue
        files = list(itertools.takewhile(_is_source_file, options))
        first = arg.partition("=")[2] or "".join(files[:1])
        kernels = [file for file in files if could_be_kernel(Path(file), test_patterns)]
        if any(file != first and fits_a_format(Path(os.path.abspath(file))) for file in kernels):
            del options[: len(files)]
            gathered[-1:] = [arg] * (arg != "--kernel") + [f"--kernel={each}" for each in kernels]
            gathered += [each for each in files if any(map(Path(each).match, test_patterns))]
    return gathered + rest


def expand_dimensions(args: Sequence[str], unknown: Sequence[str]) -> list[str]:
    options, rest = split_at_separator(args)
    expanded = []
    while options:
        arg = options.pop(0)
        name, equals, value = arg[2:].partition("=")
        if arg in unknown and arg.startswith("--") and name.isidentifier():
            if not equals and options and options[0][:1].isdigit():
                value = options.pop(0)
            if value:
                arg = f"--kernopt-dim={name}={value}"
        expanded.append(arg)
    return expanded + rest


def split_at_separator(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """The arguments before a bare `--`, and those from it on."""
    end = args.index("--") if "--" in args else len(args)
    return list(args[:end]), list(args[end:])


def _is_source_file(arg: str) -> bool:
    return arg.endswith((".py", ".cu")) and os.path.isfile(arg)
