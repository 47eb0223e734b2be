"""The author that has a coding agent write each version, and the brief that the agent gets."""

import contextlib
import itertools
import os
import subprocess
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_kernopt.cli.optimizer import workspace
from pytest_kernopt.cli.optimizer.loop import Draft, StepFailed
from pytest_kernopt.cli.optimizer.sessions import Say, Sessions, last_lines
from pytest_kernopt.cli.optimizer.workspace import BRIEF, STEPS, Guard
from pytest_kernopt.core import files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.markdown import block, bullets, code, document, section
from pytest_kernopt.core.programs import ProcessGroup
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.runs.history import layout
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.proposals import proposal_tags
from pytest_kernopt.runs.history.records import MAX_PROPOSAL_BYTES, TAGS_HEADING
from pytest_kernopt.runs.history.run import SessionReport
from pytest_kernopt.runs.history.web_log import MAX_SEARCHES
from pytest_kernopt.runs.history.wording import label

_OUTPUT = "output.txt"
# This is written when the agent is done, so that an interruption does not cost its work.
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
_PROBLEM_FILES_QUOTED, _MAX_QUOTED = 4, 20_000
_NOT_FOUND = 127
# One plain word can be allowed by an agent's rules, without allowing it any other command.
_TRY = "kernopt-try"


def _brief(
    kernel: Path,
    proposal: Path,
    problem: Sequence[Path],
    last_failure: str | None,
) -> str:
    """Return what the agent is told at one step."""
    rules = [
        f"Edit {code(kernel)}, a copy of the fastest version so far, and its helpers in this "
        "folder. Keep its entry point and its results, on huge, tiny and negative values too.",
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
        f"To try a version first, which records nothing, run `{_TRY}` with no arguments. If you "
        "may not, or your sandbox hides the GPU, go without: the next brief has the verdict.",
        *section("Your last step did not count", [last_failure] if last_failure else []),
        "## The problem, which is not to be changed",
    ]
    for path in problem:
        text = files.read_text(path, files.MAX_BYTES)
        cut = ["[cut]"] if len(text) > _MAX_QUOTED else []
        blocks += [code(path), block([text[:_MAX_QUOTED].rstrip(), *cut])]
    return document(*blocks, files.read_text(proposal, MAX_PROPOSAL_BYTES).rstrip())


@dataclass
class Agent:
    """An author that runs a shell command in the working copy for each version."""

    command: str
    timeout_s: float
    # This is the user's own kernel, not the working copy.
    original: Path
    sessions: Sessions
    say: Say
    max_failed_steps = 3

    def write(self, run: StoredRun, report: SessionReport, last_failure: str | None) -> Draft:
        work = run.folder / layout.WORK
        if last_failure or (kernel := _finished_earlier(run)) is None:
            kernel = self._step(run, report, last_failure)
            ready = f"{len(run.iterations)}\n{kernel.relative_to(work)}"
            files.write_text(work / _READY, ready)
        tags, note = proposal_tags(work / layout.PROPOSAL)
        if note:
            self.say(f"  {note}")
        description = f"the agent's version [{label(tags)}]"
        return Draft(kernel, tags, description, when_recorded=lambda: _keep_proposal(run))

    def _step(self, run: StoredRun, report: SessionReport, last_failure: str | None) -> Path:
        assert run.leader is not None
        work = run.folder / layout.WORK
        kernel = workspace.check_out(run, run.sources(run.leader), self.original.name)
        # An agent's sandbox may keep it to its folder.
        proposal = work / layout.PROPOSAL
        files.copy_file(run.next_proposal, proposal)
        step = layout.unused(run.folder / STEPS / f"v{len(run.iterations)}")
        quoted = list(map(Path, report.problem_files))
        del quoted[_PROBLEM_FILES_QUOTED - 1 : -1]  # The first few and the last remain.
        text = _brief(kernel, proposal, quoted, last_failure)
        for folder in (step, work):
            files.write_text(folder / BRIEF, text)
        self.say(f"the agent is at work; its output goes to {os.path.relpath(step / _OUTPUT)}")
        self.say("  until it ends, any edit to your kernel, problem, tests or settings is undone")

        records = [run.folder / layout.MANIFEST, *run.folder.glob(f"iter_v*/{layout.RESULT}")]
        guard = Guard(self.original.parent / layout.RUNS, self._fixed_files(run, report), records)
        try:
            status = self._call(kernel, work, step)
        finally:
            if undone := guard.restore(step / "undone"):
                names = ", ".join(map(os.path.relpath, undone))
                self.say(f"put back {names}; the edits are in {os.path.relpath(step / 'undone')}")
        if undone:
            raise StepFailed(f"{', '.join(path.name for path in undone)} changed during the step")
        if status is None:
            raise StepFailed(f"the agent was stopped at --agent-timeout={self.timeout_s:g}")
        if status == _NOT_FOUND:
            raise StepFailed(
                f"a command was not found. The agent runs in {os.path.relpath(work)}, so write a "
                f'script of yours as "$OLDPWD/NAME":\n{last_lines(step / _OUTPUT)}'
            )
        if status != 0:
            raise StepFailed(f"the agent exited with {status}:\n{last_lines(step / _OUTPUT)}")
        self._check_version(run, kernel, proposal)
        return kernel

    def _call(self, kernel: Path, work: Path, step: Path) -> int | None:
        # It lies outside the working copy, where the agent may edit.
        files.write_text(step / "bin" / _TRY, f"#!/bin/sh\n{self.sessions.command_line(kernel)}\n")
        (step / "bin" / _TRY).chmod(0o755)
        path = (str(step / "bin"), *os.get_exec_path(), sysconfig.get_path("scripts"))
        variables = {
            "PATH": os.pathsep.join(path),
            "KERNOPT_BRIEF": str(work / BRIEF),
            "KERNOPT_KERNEL": str(kernel),
            "KERNOPT_PROPOSAL": str(work / layout.PROPOSAL),
            "PYTEST_ADDOPTS": f"{os.environ.get('PYTEST_ADDOPTS', '')} --kernopt-no-record",
        }
        # The shell changes folder itself, so that $OLDPWD is where the user was.
        script = f'cd "$1" || exit; shift\n{self.command}'
        with (step / BRIEF).open("rb") as stdin, (step / _OUTPUT).open("wb") as output:
            group = ProcessGroup(
                ["/bin/sh", "-c", script, "agent", str(work)],
                env=os.environ | variables,
                stdin=stdin,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            with contextlib.closing(group):
                return group.wait(self.timeout_s)

    def _check_version(self, run: StoredRun, kernel: Path, proposal: Path) -> None:
        try:
            same = _iteration_of(run, kernel)
            proposal_tags(proposal)
        except SetupError as error:
            raise StepFailed(str(error)) from None
        if same is not None:
            is_start = run.leader is not None and same == run.leader.iteration
            raise StepFailed("the agent changed nothing" if is_start else f"it is iteration {same}")

    def _fixed_files(self, run: StoredRun, report: SessionReport) -> Iterator[Path]:
        """Yield the files that the agent must not change."""
        yield from map(Path, (*report.problem_files, *report.test_files))
        yield from (self.original.with_name(name) for name in ("task.yml", "reference.py"))
        settings = itertools.product(self.original.parents, _PYTEST_SETTINGS)
        yield from filter(os.path.isfile, (folder / name for folder, name in settings))
        snapshots = [run.folder / iteration.kernel_path for iteration in run.iterations]
        for kernel in (self.original, *snapshots):
            with contextlib.suppress(SetupError):
                yield from workspace.paths_beside(kernel, read_sources(kernel))


def _iteration_of(run: StoredRun, kernel: Path) -> int | None:
    """Return the number of the iteration that has the same source as this kernel, if any."""
    wanted = read_sources(kernel).hash
    for iteration in run.iterations:
        with contextlib.suppress(SetupError):
            if run.sources(iteration).hash == wanted:
                return iteration.iteration
    return None


def _finished_earlier(run: StoredRun) -> Path | None:
    """Return the working copy's kernel, if it was written to be the run's next iteration."""
    work = run.folder / layout.WORK
    with contextlib.suppress(OSError, ValueError):
        number, name = (work / _READY).read_text("utf-8").split("\n", 1)
        return work / name if int(number) == len(run.iterations) else None
    return None


def _keep_proposal(run: StoredRun) -> None:
    """Copy the agent's proposal into the run, and mark the working copy as recorded.

    This waits until the version is recorded. Otherwise the proposal's tags would label a version
    that the user wrote meanwhile.
    """
    work = run.folder / layout.WORK
    if (work / layout.PROPOSAL).is_file():
        files.copy_file(work / layout.PROPOSAL, run.next_proposal)
    (work / BRIEF).unlink(missing_ok=True)
