"""`--ref` and `--M=4096`, rewritten rather than declared so that they clash with no conftest.py."""

from __future__ import annotations

from collections.abc import Sequence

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
