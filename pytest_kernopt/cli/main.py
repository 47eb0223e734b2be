"""Reads the command line, and runs a subcommand."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.cli import analyze, docs, doctor, init

# pytest's code for a fault of the command or the machine.
_USAGE_ERROR = 4
_COMMANDS = {"doctor": doctor, "init": init, "analyze": analyze, "docs": docs}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_USAGE_ERROR, f"{self.format_usage()}{self.prog}: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="kernopt", description="To run a kernel: pytest --kernel=FILE")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.declare(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args(arguments)
    try:
        return 0 if _COMMANDS[options.command].run(options) else _USAGE_ERROR
    except SetupError as error:
        print(f"kernopt: {error}", file=sys.stderr)
        return _USAGE_ERROR
    except BrokenPipeError:  # As under `head`. Python would try to flush again as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
