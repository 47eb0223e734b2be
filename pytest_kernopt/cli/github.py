"""Run pytest in a GitHub Actions step, then write the job summary and the annotations."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_kernopt.cli.optimizer.sessions import pytest_command
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import read_record
from pytest_kernopt.runs import github
from pytest_kernopt.runs.github import Digest, Remark

_TAIL_BYTES = 3000


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--args", type=_words, default=[], help="more arguments in one text, quoted as for a shell"
    )
    parser.epilog = "All other arguments go to pytest, whose exit code this command has."
    parser.set_defaults(for_pytest=[])


def run(options: argparse.Namespace) -> int:
    arguments = [*options.for_pytest, *options.args]
    with tempfile.TemporaryDirectory(prefix="kernopt-github-") as folder:
        written = Path(folder, "digest.json")
        with github.commands_stopped():
            status, tail = _run([*pytest_command(), f"--kernopt-digest={written}", *arguments])
        try:
            digest = read_record(written, Digest)
        except SetupError:  # pytest ended before it wrote the digest.
            digest = None
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or ".")
    annotations = github.annotations_of(digest, workspace) if digest else []
    if status != 0 and not (digest and digest.failures):
        remark = Remark(f"kernopt {github.describe_status(status)}", tail.strip())
        annotations.insert(0, github.annotation("error", remark, workspace))
    print(*annotations, sep="\n", flush=True)
    if page := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(page, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(github.render_summary(status, digest, tail.strip()))
    return status


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise SetupError(f"--args cannot be split: {error}. Correct its quotes.") from None


def _run(command: list[str]) -> tuple[int, str]:
    """Run the command, pass on its output, and return its status and the output's end.

    Both streams go to stdout, as the runner keeps no order between the two.
    """
    tail = b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as pytest:
        assert pytest.stdout is not None
        while printed := os.read(pytest.stdout.fileno(), 1 << 16):
            sys.stdout.buffer.write(printed)
            sys.stdout.buffer.flush()
            tail = (tail + printed)[-_TAIL_BYTES:]
    status = pytest.returncode
    return status if status >= 0 else 128 - status, tail.decode("utf-8", "replace")
