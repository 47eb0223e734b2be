"""The optimization loop, and what it asks of the author who writes each version.

All that the loop knows is in the run on disk, so running it again resumes it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pytest_kernopt.cli.optimizer import workspace
from pytest_kernopt.cli.optimizer.sessions import Say, SessionResult, Sessions, tell_verdict
from pytest_kernopt.core.errors import CandidateError, SetupError
from pytest_kernopt.core.records import Record
from pytest_kernopt.runs.history import layout, wording
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.records import Tags
from pytest_kernopt.runs.history.run import SessionReport

DEFAULT_ITERATIONS = 10


class Draft(Record, frozen=True):
    """A version that an author has written, and that is still to be evaluated."""

    kernel: Path
    tags: Tags
    description: str
    when_recorded: Callable[[], None] = lambda: None


class Finished(Exception):
    """There is nothing more to try, for the reason given."""


class StepFailed(Exception):
    """A step gave no iteration, for the reason given. The run is as it was."""


class Author(Protocol):
    """The writer of each next version, which is the tuner or an agent."""

    # This many failed steps in a row end the loop.
    max_failed_steps: int

    def write(self, run: StoredRun, report: SessionReport, last_failure: str | None) -> Draft:
        """Write the next version. `last_failure` says why the last step gave no iteration."""


class Ending(Record, frozen=True):
    """The run as the loop left it, the report of its first session, and why it stopped."""

    run: StoredRun
    report: SessionReport
    reason: str
    gave_up: bool


@dataclass
class Optimizer:
    """The loop, which has the author write versions and evaluates each one."""

    sessions: Sessions
    author: Author
    max_iterations: int | None
    # With None, it profiles if the machine can.
    ncu: bool | None
    say: Say
    _profiled: set[int] = field(default_factory=set, init=False)

    def optimize(self, kernel: Path) -> Ending:
        workspace.check_leftovers(kernel.parent / layout.RUNS)
        self.say(f"measuring {kernel.name}")
        session = self._run_session(kernel)
        report = session.report_for(kernel)
        folder = Path(report.run)
        with workspace.reserved(folder):
            run = tell_verdict(report, self.say)
            if run.leader is None and run.iterations[-1].strategy.outcome == "rejected":
                raise CandidateError(f"{kernel} fails. Mend it first.\n{session.last_lines}")
            if run.leader is None:
                raise SetupError(
                    f"nothing was timed, so nothing can improve:\n{session.last_lines}"
                )
            self._check_copy(folder / run.leader.kernel_path)
            reason, gave_up = self._iterate(folder, report)
            return Ending(self._profile(folder), report, reason, gave_up)

    def _check_copy(self, snapshot: Path) -> None:
        """Raise unless the snapshot passes.

        If copies cannot run, every version would be rejected for no fault of its own.
        """
        session = self.sessions.run(snapshot, "--kernopt-no-record", "--benchmark-disable", "-x")
        if session.status != 0:
            raise SetupError(
                f"{snapshot} fails, although it passed in its own place. A copy has only the files "
                "that plain `import` and `#include` lines name: reach the others by an absolute "
                f"path, or through PYTHONPATH.\n{session.last_lines}"
            )

    def _iterate(self, folder: Path, report: SessionReport) -> tuple[str, bool]:
        """Add iterations, then return why the loop stopped and whether it gave up."""
        failures: list[str] = []
        while len(failures) < self.author.max_failed_steps:
            run = self._profile(folder)
            limit = self.max_iterations or run.manifest.max_iterations or DEFAULT_ITERATIONS
            if (count := len(run.iterations)) >= limit:
                return f"the run has {count} iterations; a higher --max-iterations goes on", False
            if run.leader is None:
                raise CandidateError(f"no iteration in {folder} passes any more. Mend the kernel.")
            try:
                draft = self.author.write(run, report, failures[-1] if failures else None)
                self.say(f"[{count + 1}/{limit}] {draft.description}")
                session = self._evaluate(folder, draft.kernel, draft.tags)
                if session.report is None:
                    raise StepFailed(f"pytest recorded no iteration:\n{session.last_lines}")
                if len(tell_verdict(session.report, self.say).iterations) == count:
                    raise StepFailed(f"it is iteration {session.report.iteration}")
                draft.when_recorded()
                failures.clear()
            except StepFailed as why:
                self.say(f"no iteration: {why}")
                failures.append(str(why))
            except Finished as why:
                return str(why), False
        return "its last steps gave no iteration; mend that, and the same command goes on", True

    def _profile(self, folder: Path) -> StoredRun:
        """Profile the fastest version if it has no profile, and return the run.

        Profiling measures it again, which may make another the fastest. That one is then profiled
        too.
        """
        while True:
            run = StoredRun.read(folder)
            leader = run.leader
            if leader is None or leader.full_report or leader.iteration in self._profiled:
                return run
            has_gpu = run.evaluation(leader).device.kind == "cuda"
            if not (has_gpu if self.ncu is None else self.ncu):
                return run
            self._profiled.add(leader.iteration)
            self.say(f"profiling iteration {leader.iteration}")
            kernel = folder / leader.kernel_path
            session = self._evaluate(folder, kernel, leader.strategy.tags, "--kernopt-ncu")
            run = StoredRun.read(folder)
            again = run.iterations[leader.iteration]
            if again.strategy.outcome != leader.strategy.outcome:
                self.say(f"  measured again, {wording.headline(again)}")
            if again.full_report:
                self.say(f"  bottleneck: {wording.bottleneck(run.evaluation(again).profile)}")
            elif again.strategy.outcome != "rejected":
                if self.ncu:
                    raise SetupError(f"--ncu gave no profile:\n{session.last_lines}")
                self.say(f"going on without profiles:\n{_why_no_profile(session)}")
                self.ncu = False

    def _evaluate(self, folder: Path, kernel: Path, tags: Tags, *options: str) -> SessionResult:
        place = f"--kernopt-run-dir={folder}", f"--kernopt-tags={','.join(tags)}"
        return self._run_session(kernel, *place, *options)

    def _run_session(self, kernel: Path, *options: str) -> SessionResult:
        limit = [f"--kernopt-max-iterations={self.max_iterations}"] if self.max_iterations else []
        return self.sessions.run(kernel, *limit, *options)


def _why_no_profile(session: SessionResult) -> str:
    said = [line for line in session.last_lines.splitlines() if "NOT PROFILED" in line]
    return "\n".join(said) or session.last_lines
