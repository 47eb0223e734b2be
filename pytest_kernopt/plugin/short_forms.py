"""`--ref` and `--M=4096`, rewritten rather than declared so that they clash with no conftest.py."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from pytest_kernopt.plugin import kernel_files
from pytest_kernopt.problems.format import fits_a_contract

SHORT_FORMS = (
    *("--ref", "--seed", "--atol", "--rtol", "--gpu", "--warmup", "--repeat"),
    *("--run-dir", "--max-iterations", "--ncu-bin"),
    *("--backend", "--arch", "--ptr-size", "--nvcc-bin"),
)


def expand_options(args: Sequence[str]) -> list[str]:
    options, rest = split_at_separator(args)
    expanded = []
    for arg, following in zip(options, [*options[1:], "--"], strict=False):
        # With no value it is a project's own flag, such as a bare --gpu.
        has_value = "=" in arg or (following.isdigit() if arg == "--gpu" else following[:1] != "-")
        is_ours = arg.partition("=")[0] in SHORT_FORMS and has_value
        expanded.append(f"--kernopt-{arg[2:]}" if is_ours else arg)
    return expanded + rest


def gather_kernels(args: Sequence[str], test_patterns: Sequence[str]) -> list[str]:
    """`--kernel conv_*.py` comes from the shell as one value and then paths."""
    options, rest = split_at_separator(args)
    gathered = []
    while options:
        gathered.append(arg := options.pop(0))
        if arg.partition("=")[0] != "--kernel":
            continue
        files = list(itertools.takewhile(_is_source_file, options))
        first = arg.partition("=")[2] or "".join(files[:1])
        if any(each != first and _is_kernel(each, test_patterns) for each in files):
            kernels = [each for each in files if _may_be_kernel(each, test_patterns)]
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


def _may_be_kernel(arg: str, test_patterns: Sequence[str]) -> bool:
    return kernel_files.could_be_kernel(Path(arg), test_patterns)


def _is_kernel(arg: str, test_patterns: Sequence[str]) -> bool:
    path = Path(os.path.abspath(arg))
    return _may_be_kernel(arg, test_patterns) and fits_a_contract(path)
