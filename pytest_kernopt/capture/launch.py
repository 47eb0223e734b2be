"""Runs a user's program with a plan, and gathers what its processes report."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

from pytest_kernopt.capture import plan as plans
from pytest_kernopt.capture.plan import Plan
from pytest_kernopt.core.errors import SetupError

Value = TypeVar("Value")

_STARTUP = Path(__file__).with_name("startup")
# The profiler would otherwise log its start and its end.
_QUIET = {"KINETO_LOG_LEVEL": "6"}
_SIGNALLED = 128


@contextlib.contextmanager
def planned(task: Any, **fields: Any) -> Iterator[Plan]:
    """Yield a plan, with a folder for the reports that lasts as long as the block."""
    with tempfile.TemporaryDirectory(prefix="kernopt-capture-", ignore_cleanup_errors=True) as name:
        yield Plan(task, name, **fields)


def run_program(command: Sequence[str], plan: Plan, **streams: IO[Any] | int | None) -> int:
    """Run the program to its end, and return its exit code as a shell would give it."""
    paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    added = {"PYTHONPATH": os.pathsep.join(paths), plans.VARIABLE: plans.as_line(plan).decode()}
    options: dict[str, Any] = {"env": _QUIET | os.environ | added, "close_fds": False, **streams}
    try:
        program = subprocess.Popen(command, **options)
    except OSError as error:
        raise SetupError(
            f"{command[0]} cannot be run: {error.strerror}. "
            "After -- comes a command, as in -- python train.py."
        ) from None
    # The terminal sends Ctrl-C to the program too, and what it has recorded must still be written.
    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: program.terminate()),
    }
    try:
        status = program.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else _SIGNALLED - status


def gathered(plan: Plan, suffix: str, kind: type[Value]) -> list[Value]:
    """Return the records in this file of every process."""
    return [record for path in plan.files(suffix) for record in plans.read_lines(path, kind)]


def notes_of(plan: Plan) -> list[str]:
    return list(dict.fromkeys(gathered(plan, plans.NOTES, str)))


def why_nothing(plan: Plan, command: Sequence[str], otherwise: str) -> SetupError:
    """Return the error for a program that has reported nothing of use."""
    if not plan.files(plans.STARTED):
        return SetupError(
            f"no Python of `{shlex.join(command)}` loaded pytest-kernopt. Install it for that "
            "Python, and leave out -I, -E and -S."
        )
    return SetupError("\n".join(notes_of(plan)) or otherwise)


def never_called(plan: Plan) -> str:
    return (
        f"the program never called {plan.target} outside torch.compile. Check the name: "
        "`kernopt capture -- COMMAND` lists those that it uses."
    )
