"""Running pytest on one version, as the user would, and learning what it recorded.

What a command that runs several sessions says of them.
"""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_kernopt.core import files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.programs import ProcessGroup
from pytest_kernopt.core.records import Record, to_plain
from pytest_kernopt.core.text import printable
from pytest_kernopt.problems.format import FITS_NONE, Format, candidate_formats, fits_a_format
from pytest_kernopt.problems.formats import built_in_formats
from pytest_kernopt.runs.history import layout, wording
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.run import RECEIPT_VARIABLE, SessionReport

# With our own sys.path[0]. -m would add the current folder, where a copy.py hides a real module.
_PYTEST = "import sys; sys.path[0] = sys.argv.pop(1); import pytest; sys.exit(pytest.main())"
_NOT_PASSED_ON = ("--kernel", "--kernopt-no-record", "--kernopt-under-ncu", "--kernopt-sweep", "--")
_LINES_SHOWN, _TAIL_BYTES = 15, 4000

Say = Callable[[str], None]


class Ended(Record, frozen=True):
    status: int | None
    # None if no iteration was recorded.
    receipt: SessionReport | None
    last_lines: str

    def receipt_for(self, kernel: Path) -> SessionReport:
        if self.receipt is None:
            raise SetupError(f"pytest recorded no iteration of {kernel}:\n{self.last_lines}")
        return self.receipt


class Sessions:
    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = list(arguments)

    def command_line(self, kernel: Path) -> str:
        words = [sys.executable, "-m", "pytest", f"--kernel={kernel}", *self._arguments]
        return f"(cd {shlex.quote(os.getcwd())} && {shlex.join(words)})"

    def run(self, kernel: Path, *options: str) -> Ended:
        """`options` come last, so they override the user's."""
        with tempfile.TemporaryDirectory(prefix="kernopt-session-") as name:
            output, written = Path(name, "output.txt"), Path(name, "receipt.json")
            pytest = [*pytest_command(), "-q", "--color=no"]
            with output.open("wb") as stdout:
                group = ProcessGroup(
                    [*pytest, f"--kernel={kernel}", *self._arguments, *options],
                    scratch=Path(name),
                    env=os.environ | {RECEIPT_VARIABLE: str(written)},
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=subprocess.STDOUT,
                )
            with contextlib.closing(group):
                status = group.wait(None)
            recorded = files.read_record(written, SessionReport) if written.exists() else None
            return Ended(status, recorded, last_lines(output))


def refuse_unfit(arguments: Sequence[str], command: str, *also: str) -> None:
    for argument in arguments:
        if argument.partition("=")[0] in (*_NOT_PASSED_ON, *also):
            raise SetupError(f"{argument} does not go with `kernopt {command}`. Leave it out.")


def refuse_non_candidate(kernel: Path, arguments: Sequence[str]) -> None:
    """argparse takes the value of an option that it does not know for the kernel."""
    try:
        candidate_formats(formats_for(kernel, arguments), kernel)
    except SetupError as error:
        order = " The kernel must come before pytest's options." * bool(arguments)
        raise SetupError(f"{error}{order}") from None


class _PluginsFormat(Format):
    """Stands for a format that only pytest can load. Any Python file fits it."""

    name = "plugin"
    description = "one that a plugin or a conftest.py adds"


def formats_for(kernel: Path | None, arguments: Sequence[str] = ()) -> list[Format]:
    """Return the built-in formats, unless none fits the kernel and pytest knows one that does."""
    formats = [format() for format in built_in_formats()]
    if kernel is None or kernel.suffix != ".py" or not kernel.is_file():
        return formats
    if fits_a_format(formats, kernel):
        return formats
    command = [*pytest_command(), "--collect-only", f"--kernel={kernel}", *arguments]
    said = subprocess.run(command, capture_output=True, text=True, errors="replace").stderr
    return formats if FITS_NONE in said else [_PluginsFormat()]


def pytest_command() -> list[str]:
    return [sys.executable, "-c", _PYTEST, sys.path[0]]


def last_lines(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        lines = file.read(_TAIL_BYTES).decode("utf-8", "replace").strip().splitlines()
    return "\n".join(f"  {line}" for line in lines[-_LINES_SHOWN:])


def printer(leaves_stdout_free: bool) -> Say:
    def say(text: str) -> None:
        lines = map(printable, text.splitlines())
        print(*lines, sep="\n", file=sys.stderr if leaves_stdout_free else sys.stdout, flush=True)

    return say


def tell_verdict(receipt: SessionReport, say: Say) -> StoredRun:
    run = StoredRun.read(Path(receipt.run))
    iteration = run.iterations[receipt.iteration]
    failure = run.evaluation(iteration).failure
    cause = failure.message.splitlines()[:1] if failure else []
    for line in (*receipt.warnings, *wording.verdict_lines(iteration), *cause):
        say(f"  {line}")
    return run


def tell_best(run: StoredRun, say: Say) -> None:
    if why := run.evaluation(run.iterations[-1]).device.why_no_gpu:
        say(f"NOT RUN ON A GPU: {why}")
    for line in wording.best_lines(run):
        say(line)
    say(f"summary: {os.path.relpath(run.folder / layout.FINAL_SUMMARY)}")


def result_of(run: StoredRun) -> dict[str, object]:
    gain, best = wording.gain_of_best(run), run.manifest.best
    return {
        "run_dir": str(run.folder),
        "best_iteration": run.manifest.best_iteration,
        "best_kernel_path": str(run.folder / best.kernel_path) if best else None,
        "speedup": to_plain(gain.speedup) if gain else None,
        "iterations": [
            {"iteration": each.iteration, "median_us": each.median_us, **to_plain(each.strategy)}
            for each in run.iterations
        ],
    }
