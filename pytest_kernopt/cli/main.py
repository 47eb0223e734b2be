"""Reads the command line, and runs a subcommand.

Each subcommand is a module whose docstring is its help. Its `declare` adds its arguments, and its
`run` returns whether it succeeded. Those that run another program return an exit code.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from pytest_kernopt.cli import (
    analyze,
    cache,
    capture,
    docs,
    doctor,
    github,
    init,
    mcp,
    memory,
    optimize,
    replay,
    report,
    serve,
    skills,
    swap,
)
from pytest_kernopt.core import errors
from pytest_kernopt.core.text import printable

_MODULES = (
    *(doctor, init, analyze, docs, optimize, replay, memory, report),
    *(capture, swap, serve, cache, mcp, skills, github),
)
_COMMANDS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise errors.SetupError(message)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand that the arguments name, and return the exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a tag's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(_parse(sys.argv[1:] if arguments is None else arguments))
    except (errors.SetupError, errors.CandidateError, OSError) as error:
        message = f"kernopt: {error}"
        if isinstance(error, OSError):
            message += ". Check the path, its permissions and the free space."
        print(*map(printable, message.splitlines()), sep="\n", file=sys.stderr)
        is_kernels_fault = isinstance(error, errors.CandidateError)
        return errors.KERNEL_FAILED if is_kernels_fault else errors.USAGE_ERROR
    except KeyboardInterrupt:
        return errors.INTERRUPTED


def _run(options: argparse.Namespace) -> int:
    try:
        command = _COMMANDS[options.command]
        if command in (github, capture, swap):
            return int(command.run(options))
        return 0 if command.run(options) else errors.USAGE_ERROR
    except BrokenPipeError:  # This happens under `head`. Python would flush again as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # The commands that run pytest leave work undone.
        return errors.INTERRUPTED if "for_pytest" in options else 0


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="kernopt", description="To run a kernel: pytest --kernel=FILE")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        module.declare(command)
        if module not in (github, mcp):
            command.add_argument("--json", action="store_true", help="print the result as JSON")
    if arguments and _COMMANDS.get(arguments[0]) in (capture, swap):
        return _parse_with_program(parser, list(arguments))
    options, others = parser.parse_known_args(arguments)
    if "for_pytest" in options:
        options.for_pytest = others
    elif others:  # They are an optional positional after an option, or a mistake.
        command = commands.choices[options.command]
        options = command.parse_intermixed_args(arguments[1:], argparse.Namespace())
        options.command = arguments[0]
    return options


def _parse_with_program(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> argparse.Namespace:
    """Parse the arguments before `--`. Those after it are a program's command line."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options, others = parser.parse_known_args(arguments[:end])
    if others or not (program := arguments[end + 1 :]):
        unknown = f"{others[0]} is not understood. " if others else ""
        raise errors.SetupError(f"{unknown}The program comes after --, as in -- python train.py.")
    options.program = program
    return options
