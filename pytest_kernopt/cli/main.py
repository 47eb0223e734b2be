"""Reads the command line, and runs a subcommand."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from pytest_kernopt.cli import (
    analyze,
    docs,
    doctor,
    github,
    init,
    memory,
    optimize,
    replay,
    report,
    skills,
)
from pytest_kernopt.core.errors import (
    INTERRUPTED,
    KERNEL_FAILED,
    USAGE_ERROR,
    CandidateError,
    SetupError,
)
from pytest_kernopt.core.text import printable

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (doctor, init, analyze, docs, optimize, replay, memory, report, skills, github)
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(USAGE_ERROR, f"{self.format_usage()}{self.prog}: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a tag's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    try:
        if options.command == "github":
            return github.run(options)
        return 0 if _COMMANDS[options.command].run(options) else USAGE_ERROR
    except BrokenPipeError:  # As under `head`. Python would try to flush again as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return INTERRUPTED if "for_pytest" in options else 0  # Those leave work undone.
    except (SetupError, CandidateError, OSError) as error:
        remedy = ". Check the path, its permissions and the free space." * isinstance(
            error, OSError
        )
        lines = map(printable, f"kernopt: {error}{remedy}".splitlines())
        print(*lines, sep="\n", file=sys.stderr)
        return KERNEL_FAILED if isinstance(error, CandidateError) else USAGE_ERROR
    except KeyboardInterrupt:
        return INTERRUPTED


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="kernopt", description="To run a kernel: pytest --kernel=FILE")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        module.declare(command)
        if module is not github:
            command.add_argument("--json", action="store_true", help="print the result as JSON")
    options, others = parser.parse_known_args(arguments)
    if "for_pytest" in options:
        options.for_pytest = others
    elif others:  # An optional positional after an option, or a mistake.
        command = commands.choices[options.command]
        options = command.parse_intermixed_args(arguments[1:], argparse.Namespace())
        options.command = arguments[0]
    return options
