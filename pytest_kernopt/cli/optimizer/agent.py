"""An author that hands each step to a coding agent's command line.

What an agent is told at each step.
"""

import contextlib
import itertools
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_kernopt.cli.optimizer import workspace
from pytest_kernopt.cli.optimizer.loop import Draft, StepFailed
from pytest_kernopt.cli.optimizer.sessions import Say, Sessions, last_lines
from pytest_kernopt.cli.optimizer.workspace import BRIEF, STEPS, Guard
from pytest_kernopt.core import files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import read_text
from pytest_kernopt.core.markdown import block, bullets, code, document, section
from pytest_kernopt.core.programs import ProcessGroup
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.runs.history import layout
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.records import MAX_PROPOSAL_BYTES, TAGS_HEADING, proposal_tags
from pytest_kernopt.runs.history.run import SessionReport
from pytest_kernopt.runs.history.web_log import MAX_SEARCHES
from pytest_kernopt.runs.history.wording import label

_MAX_QUOTED = 20_000

_OUTPUT = "output.txt"
# Written when the agent is done, so that an interruption does not cost its work.
_READY = ".ready"
_PYTEST_SETTINGS = (
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
    "pyproject.toml",
    "setup.cfg",
    "tox.ini",
)
_PROBLEM_FILES_QUOTED = 4
_NOT_FOUND = 127


def brief_text(
    kernel: Path, proposal: Path, problem: Sequence[Path], try_command: str, setback: str | None
) -> str:
    rules = [
        f"Edit {code(kernel)}, a copy of the fastest version so far, and its helpers in this "
        "folder. Keep its entry point and its results.",
        "Change no file outside this folder. A step that changes the reference, the tests or the "
        "run is undone.",
        "Make one change, aimed at the main finding of the last full profile. Do not stack tricks.",
        "Do not repeat a blocked strategy unless the evidence has changed.",
        f"Search only from the evidence: `kernopt docs FINDING`, then official documentation, "
        f"{MAX_SEARCHES} searches at most. Take parameters from a source, not concepts.",
        f"In {code(proposal)}, write the plan, and the sources adopted and not adopted with the "
        f"reason. Under `{TAGS_HEADING}`, name the idea in a bullet such as `- wider_loads`.",
        "Then exit. The loop checks, times and records your version.",
    ]
    blocks = [
        "# Make this kernel faster",
        bullets(rules),
        *("To try a version first, which records nothing:", block([try_command], "sh")),
        *section("Your last step did not count", [setback] if setback else []),
        "## The problem, which is not to be changed",
    ]
    for path in problem:
        text = read_text(path, files.MAX_BYTES)
        cut = ["[cut]"] * (len(text) > _MAX_QUOTED)
        blocks += [code(path), block([text[:_MAX_QUOTED].rstrip(), *cut])]
    return document(*blocks, read_text(proposal, MAX_PROPOSAL_BYTES).rstrip())


class Agent:
    patience = 3

    def __init__(
        self,
        command: str,
        timeout_s: float,
        kernel: Path,
        sessions: Sessions,
        say: Say,
    ) -> None:
        self._command = command
        self._timeout_s = timeout_s
        self._home = kernel
        self._sessions = sessions
        self._say = say

    def wants_profile(self, run: StoredRun) -> bool:
        return True

    def write(self, run: StoredRun, receipt: SessionReport, setback: str | None) -> Draft:
        work = run.folder / layout.WORK
        if setback or (kernel := _finished_earlier(run)) is None:
            kernel = self._step(run, receipt, setback)
            ready = f"{len(run.iterations)}\n{kernel.relative_to(work)}"
            files.write_text(work / _READY, ready)
        tags = proposal_tags(work / layout.PROPOSAL)
        return Draft(kernel, tags, f"the agent's version [{label(tags)}]", lambda: _hand_in(run))

    def _step(self, run: StoredRun, receipt: SessionReport, setback: str | None) -> Path:
        assert run.leader is not None
        work = run.folder / layout.WORK
        kernel = workspace.check_out(run, run.sources(run.leader), self._home.name)
        # An agent's sandbox may keep it to its folder.
        proposal = work / layout.PROPOSAL
        files.copy_file(run.next_proposal, proposal)
        step = layout.unused(run.folder / STEPS / f"v{len(run.iterations)}")
        problem = list(map(Path, receipt.problem_files))
        quoted = problem[: _PROBLEM_FILES_QUOTED - 1] + problem[_PROBLEM_FILES_QUOTED - 1 :][-1:]
        text = brief_text(kernel, proposal, quoted, self._sessions.command_line(kernel), setback)
        for folder in (step, work):
            files.write_text(folder / BRIEF, text)
        self._say(f"the agent is at work; its output goes to {os.path.relpath(step / _OUTPUT)}")
        self._say("  until it ends, any edit to your kernel, problem, tests or settings is undone")

        records = [run.folder / layout.MANIFEST, *run.folder.glob(f"iter_v*/{layout.RESULT}")]
        guard = Guard(self._home.parent / layout.RUNS, self._fixed_files(run, receipt), records)
        try:
            status = self._call(kernel, work, step)
        finally:
            if undone := guard.restore(step / "undone"):
                names = ", ".join(map(os.path.relpath, undone))
                self._say(f"put back {names}; the edits are in {os.path.relpath(step / 'undone')}")
        if undone:
            raise StepFailed(f"{', '.join(each.name for each in undone)} changed during the step")
        if status is None:
            raise StepFailed(f"the agent was stopped at --agent-timeout={self._timeout_s:g}")
        if status == _NOT_FOUND:
            raise StepFailed(
                f"a command was not found. The agent runs in {os.path.relpath(work)}, so write a "
                f'script of yours as "$OLDPWD/NAME":\n{last_lines(step / _OUTPUT)}'
            )
        if status != 0:
            raise StepFailed(f"the agent exited with {status}:\n{last_lines(step / _OUTPUT)}")
        self._accept(run, kernel, proposal)
        return kernel

    def _call(self, kernel: Path, work: Path, step: Path) -> int | None:
        variables = {
            "KERNOPT_BRIEF": str(work / BRIEF),
            "KERNOPT_KERNEL": str(kernel),
            "KERNOPT_PROPOSAL": str(work / layout.PROPOSAL),
            "PYTEST_ADDOPTS": f"{os.environ.get('PYTEST_ADDOPTS', '')} --kernopt-no-record",
        }
        # The shell changes folder itself, so that $OLDPWD is where the user was.
        script = f'cd "$1" || exit; shift\n{self._command}'
        with (step / BRIEF).open("rb") as stdin, (step / _OUTPUT).open("wb") as output:
            group = ProcessGroup(
                ["/bin/sh", "-c", script, "agent", str(work)],
                env=os.environ | variables,
                stdin=stdin,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            with contextlib.closing(group):
                return group.wait(self._timeout_s)

    def _accept(self, run: StoredRun, kernel: Path, proposal: Path) -> None:
        try:
            same = _iteration_of(run, kernel)
            proposal_tags(proposal)
        except SetupError as error:
            raise StepFailed(str(error)) from None
        if same is not None:
            is_start = run.leader is not None and same == run.leader.iteration
            raise StepFailed("the agent changed nothing" if is_start else f"it is iteration {same}")

    def _fixed_files(self, run: StoredRun, receipt: SessionReport) -> Iterator[Path]:
        yield from map(Path, (*receipt.problem_files, *receipt.test_files))
        yield from (self._home.with_name(name) for name in ("task.yml", "reference.py"))
        settings = itertools.product(self._home.parents, _PYTEST_SETTINGS)
        yield from filter(os.path.isfile, (folder / name for folder, name in settings))
        for kernel in (self._home, *(run.folder / each.kernel_path for each in run.iterations)):
            with contextlib.suppress(SetupError):
                yield from workspace.paths_beside(kernel, read_sources(kernel))


def _iteration_of(run: StoredRun, kernel: Path) -> int | None:
    wanted = read_sources(kernel).hash
    for each in run.iterations:
        with contextlib.suppress(SetupError):
            if run.sources(each).hash == wanted:
                return each.iteration
    return None


def _finished_earlier(run: StoredRun) -> Path | None:
    """The working copy's kernel, if it was written to be the run's next iteration."""
    work = run.folder / layout.WORK
    with contextlib.suppress(OSError, ValueError):
        number, name = (work / _READY).read_text("utf-8").split("\n", 1)
        return work / name if int(number) == len(run.iterations) else None
    return None


def _hand_in(run: StoredRun) -> None:
    """Only once it is recorded, or its tags would label a version that the user wrote meanwhile."""
    work = run.folder / layout.WORK
    if (work / layout.PROPOSAL).is_file():
        files.copy_file(work / layout.PROPOSAL, run.next_proposal)
    (work / BRIEF).unlink(missing_ok=True)
