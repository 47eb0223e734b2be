"""Runs pytest on one version as the user would, and tells the user what it recorded.

`kernopt optimize` and `kernopt replay` share this, since both run several sessions.
"""

import argparse
import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_kernopt.core import files, servers
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import typed_path
from pytest_kernopt.core.programs import ProcessGroup
from pytest_kernopt.core.records import Record, to_plain
from pytest_kernopt.core.text import printable
from pytest_kernopt.problems.format import FITS_NONE, Format, fits_a_format, formats_with_problem
from pytest_kernopt.problems.formats import built_in_formats
from pytest_kernopt.runs.history import layout, wording
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.run import REPORT_VARIABLE, SessionReport

# This keeps our own sys.path[0]. -m would add the current folder, where a copy.py hides a module.
_PYTEST = "import sys; sys.path[0] = sys.argv.pop(1); import pytest; sys.exit(pytest.main())"
# A project may have a --kernel of its own.
_KERNEL = "--kernopt-kernel"
_NOT_PASSED_ON = (
    _KERNEL,
    "--kernel",
    "--kernopt-no-record",
    "--kernopt-under-ncu",
    "--kernopt-sweep",
    "--",
)
_LINES_SHOWN, _TAIL_BYTES = 15, 4000

Say = Callable[[str], None]


class SessionResult(Record, frozen=True):
    """The exit status of a pytest session, its report and the end of its output."""

    status: int | None
    # This is None if no iteration was recorded.
    report: SessionReport | None
    last_lines: str

    def report_for(self, kernel: Path) -> SessionReport:
        if self.report is None:
            raise SetupError(f"pytest recorded no iteration of {kernel}:\n{self.last_lines}")
        return self.report


@dataclass(frozen=True)
class Sessions:
    """A way to start pytest sessions, each with the user's own arguments."""

    arguments: Sequence[str]
    # If set, the workers come from a server that ends with this process.
    is_warm: bool = False

    def command_line(self, kernel: Path) -> str:
        """Return a shell command that runs such a session from any folder."""
        words = [sys.executable, "-m", "pytest", f"{_KERNEL}={kernel}", *self.arguments]
        return f"(cd {shlex.quote(os.getcwd())} && {shlex.join(words)})"

    def run(
        self, kernel: Path, *options: str, meanwhile: Callable[[], None] = lambda: None
    ) -> SessionResult:
        """Run a session on the kernel. `options` come last, so they override the user's.

        `meanwhile` is called every second.
        """
        with tempfile.TemporaryDirectory(prefix="kernopt-session-") as name:
            output, written = Path(name, "output.txt"), Path(name, "report.json")
            pytest = [*pytest_command(), "-q", "--color=no"]
            environment = {REPORT_VARIABLE: str(written)}
            if self.is_warm:
                pytest.append("--kernopt-warm")
                environment[servers.OWNER_VARIABLE] = str(os.getpid())
            with output.open("wb") as stdout:
                group = ProcessGroup(
                    [*pytest, f"{_KERNEL}={kernel}", *self.arguments, *options],
                    scratch=Path(name),
                    env=os.environ | environment,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=subprocess.STDOUT,
                )
            with contextlib.closing(group):
                while (status := group.wait(1)) is None:
                    meanwhile()
            recorded = files.read_record(written, SessionReport) if written.exists() else None
            return SessionResult(status, recorded, last_lines(output))


def refuse_options(arguments: Sequence[str], command: str, *also: str) -> None:
    """Raise if an argument is one that this command cannot pass on to pytest."""
    for argument in arguments:
        if argument.partition("=")[0] in (*_NOT_PASSED_ON, *also):
            raise SetupError(f"{argument} does not go with `kernopt {command}`. Leave it out.")


def refuse_non_candidate(kernel: Path, arguments: Sequence[str]) -> None:
    """Raise unless the file is a candidate in some format.

    argparse takes the value of an option that it does not know for the kernel, so the message also
    explains the order of the arguments.
    """
    try:
        formats_with_problem(formats_for(kernel, arguments), kernel, _ref_in(arguments))
    except SetupError as error:
        order = " The kernel must come before pytest's options." if arguments else ""
        raise SetupError(f"{error}{order}") from None


def _ref_in(arguments: Sequence[str]) -> Path | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--ref", "--kernopt-ref", nargs="?")
    ref = parser.parse_known_args(arguments)[0].ref
    return None if ref is None else typed_path(ref, Path.cwd())


class _PluginsFormat(Format):
    """A stand-in for a format that only pytest can load. Any Python file fits it."""

    name = "plugin"
    description = "one that a plugin or a conftest.py adds"


def formats_for(kernel: Path | None, arguments: Sequence[str] = ()) -> list[Format]:
    """Return the built-in formats, unless none fits the kernel and pytest knows one that does."""
    formats = [format() for format in built_in_formats()]
    if kernel is None or kernel.suffix != ".py" or not kernel.is_file():
        return formats
    if fits_a_format(formats, kernel, _ref_in(arguments)):
        return formats
    command = [*pytest_command(), "--collect-only", f"{_KERNEL}={kernel}", *arguments]
    said = subprocess.run(command, capture_output=True, text=True, errors="replace").stderr
    return formats if FITS_NONE in said else [_PluginsFormat()]


def pytest_command() -> list[str]:
    return [sys.executable, "-c", _PYTEST, sys.path[0]]


def last_lines(path: Path) -> str:
    """Return the last lines of a file, indented."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        lines = file.read(_TAIL_BYTES).decode("utf-8", "replace").strip().splitlines()
    return "\n".join(f"  {line}" for line in lines[-_LINES_SHOWN:])


def printer(to_stderr: bool) -> Say:
    """Return a function that prints progress, on stderr if stdout is needed for JSON."""

    def say(text: str) -> None:
        lines = map(printable, text.splitlines())
        print(*lines, sep="\n", file=sys.stderr if to_stderr else sys.stdout, flush=True)

    return say


def tell_verdict(report: SessionReport, say: Say) -> StoredRun:
    """Say how the session's iteration was judged, and return its run."""
    run = StoredRun.read(Path(report.run))
    iteration = run.iterations[report.iteration]
    failure = run.evaluation(iteration).failure
    cause = failure.message.splitlines()[:1] if failure else []
    for line in (*report.warnings, *wording.verdict_lines(iteration), *cause):
        say(f"  {line}")
    return run


def tell_best(run: StoredRun, say: Say) -> None:
    """Say which iteration is the best, and where the summary is."""
    if why := run.evaluation(run.iterations[-1]).device.why_no_gpu:
        say(f"NOT RUN ON A GPU: {why}")
    for line in wording.best_lines(run):
        say(line)
    say(f"summary: {os.path.relpath(run.folder / layout.FINAL_SUMMARY)}")


def result_of(run: StoredRun) -> dict[str, object]:
    """Return what --json prints for a run."""
    gain, best = wording.gain_of_best(run), run.manifest.best
    return {
        "run_dir": str(run.folder),
        "best_iteration": run.manifest.best_iteration,
        "best_kernel_path": str(run.folder / best.kernel_path) if best else None,
        "speedup": to_plain(gain.speedup) if gain else None,
        "iterations": [
            {"iteration": entry.iteration, "median_us": entry.median_us, **to_plain(entry.strategy)}
            for entry in run.iterations
        ],
    }
