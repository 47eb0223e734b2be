"""Reads the command line of a `--kernel` session: which files it names, and its short forms.

`--kernel` may be repeated, or given a list or a glob. Short forms such as `--ref` and `--M=4096`
are rewritten and not declared, so that they clash with no conftest.py.
"""

import glob
import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import typed_path
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.plugin.options import KERNEL
from pytest_kernopt.problems.problem import find_problem
from pytest_kernopt.runs.history.layout import RUNS, home_of, registers_operators

# Such a function tells whether a file is a candidate in any known format.
Fits = Callable[[Path], bool]

MAX_KERNELS = 100
_MAX_MATCHES = 10_000
_SUFFIXES = (".py", ".cu", ".json")
_NEVER_KERNELS = ("reference.py", "conftest.py", "__init__.py", "definition.json")

_SHORT_FORM = re.compile(
    "--(ref|seed|atol|rtol|gpu|warmup|repeat|run-dir|max-iterations|ncu-bin"
    "|backend|arch|ptr-size|nvcc-bin)"
)


def named_by(
    values: Sequence[str], base: Path, test_patterns: Sequence[str], fits_a_format: Fits
) -> tuple[list[Path], list[Path]]:
    """Return the kernels that `--kernel` names, and the files of a glob that fit no format."""
    found: list[Path] = []
    passed_over: list[Path] = []
    for value in values:
        is_list = "," in value and not typed_path(value, base).exists()
        texts = filter(None, map(str.strip, value.split(","))) if is_list else [value]
        for text in texts:
            path = typed_path(text, base)
            if glob.escape(text) == text or path.exists():
                found.append(path)
                continue
            for match in _matches(text, base, test_patterns, fits_a_format):
                if fits_a_format(match):
                    found.append(match)
                else:
                    passed_over.append(match)
    if not found:
        raise SetupError("--kernel names no file. Name a .py or .cu file.")
    if len(found := list(dict.fromkeys(found))) > MAX_KERNELS:
        raise SetupError(f"--kernel names {len(found)} files; the limit is {MAX_KERNELS}.")
    return found, passed_over


def labelled(kernels: Sequence[Path]) -> dict[str, Path]:
    """Return the kernels by their paths from the folder that holds them all."""
    common = os.path.commonpath([path.parent for path in kernels])
    return {os.path.relpath(path, common): path for path in kernels}


def check_together(kernels: Sequence[Path], ref: Path | None) -> None:
    """Raise SetupError unless these kernels can be ranked in one session."""
    first, *others = kernels
    problem = find_problem(home_of(first), ref)
    for path in others:
        if find_problem(home_of(path), ref) != problem:
            raise SetupError(
                f"{first} and {path} are of different problems, so they cannot be ranked. "
                "Run them apart, or name one problem with --ref."
            )
    names = [path.name for path in kernels if registers_operators(read_sources(path))]
    if len(names) > 1:
        raise SetupError(
            f"{names[0]} and {names[1]} both register torch operators, whose names one process "
            "cannot keep apart. Run them one at a time."
        )


def could_be_kernel(path: Path, test_patterns: Sequence[str]) -> bool:
    """Return whether the name could be a kernel's. A glob also finds the reference and tests."""
    is_test = path.suffix == ".py" and any(map(path.match, test_patterns))
    return path.suffix in _SUFFIXES and not is_test and path.name not in _NEVER_KERNELS


def _matches(
    pattern: str, base: Path, test_patterns: Sequence[str], fits_a_format: Fits
) -> list[Path]:
    names = glob.iglob(os.path.expanduser(pattern), root_dir=base, recursive=True)
    paths = sorted(typed_path(name, base) for name in itertools.islice(names, _MAX_MATCHES + 1))
    if len(paths) > _MAX_MATCHES:
        raise SetupError(f"--kernel={pattern} matches over {_MAX_MATCHES:,} files. Narrow it.")
    # A run's snapshots are found only by a pattern that asks for them.
    paths = [path for path in paths if RUNS in pattern or not _is_in_a_run(path, base)]
    kernels = [path for path in paths if could_be_kernel(path, test_patterns)]
    # Other JSON files are data, and are left out with no word.
    kernels = [path for path in kernels if path.suffix != ".json" or fits_a_format(path)]
    if not any(map(fits_a_format, kernels)):
        found = f"{len(paths)} files, none of them a kernel" if paths else "no file"
        raise SetupError(f"--kernel={pattern} matches {found}. Check the pattern.")
    return kernels


def _is_in_a_run(path: Path, base: Path) -> bool:
    return RUNS in Path(os.path.relpath(path, base)).parts


def expand_options(args: Sequence[str]) -> list[str]:
    """Rewrite short forms, such as `--ref` into `--kernopt-ref`."""
    options, rest = split_at_separator(args)
    expanded = []
    for arg, following in zip(options, [*options[1:], "--"], strict=False):
        # With no value it is a project's own flag, such as a bare --gpu.
        has_value = "=" in arg or (following.isdigit() if arg == "--gpu" else following[:1] != "-")
        is_ours = _SHORT_FORM.fullmatch(arg.partition("=")[0]) and has_value
        expanded.append(f"--kernopt-{arg[2:]}" if is_ours else arg)
    return expanded + rest


def gather_kernels(
    args: Sequence[str], test_patterns: Sequence[str], fits_a_format: Fits
) -> list[str]:
    """Give each file its own `--kernel`. A shell turns `--kernel conv_*.py` into many paths."""
    options, rest = split_at_separator(args)
    gathered = []
    while options:
        gathered.append(arg := options.pop(0))
        if arg.partition("=")[0] != KERNEL:
            continue
        files = list(itertools.takewhile(_is_source_file, options))
        first = arg.partition("=")[2] or "".join(files[:1])
        kernels = [file for file in files if could_be_kernel(Path(file), test_patterns)]
        if any(file != first and fits_a_format(Path(os.path.abspath(file))) for file in kernels):
            del options[: len(files)]
            if arg == KERNEL:  # Its value is among the files.
                gathered.pop()
            gathered += [f"{KERNEL}={file}" for file in kernels]
            gathered += [file for file in files if any(map(Path(file).match, test_patterns))]
    return gathered + rest


def expand_dimensions(args: Sequence[str], unknown: Sequence[str]) -> list[str]:
    """Rewrite options that pytest does not know, such as `--M=4096`, into `--kernopt-dim`."""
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
    """Return the arguments before a bare `--`, and those from it on."""
    end = args.index("--") if "--" in args else len(args)
    return list(args[:end]), list(args[end:])


def _is_source_file(arg: str) -> bool:
    return arg.endswith(_SUFFIXES) and os.path.isfile(arg)
