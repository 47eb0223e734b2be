"""The loop. All that it knows is in the run on disk, so running it again resumes it.

What the loop asks of whoever writes the next version.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from pytest_kernopt.cli.optimizer import workspace
from pytest_kernopt.cli.optimizer.sessions import Ended, Say, Sessions, tell_verdict
from pytest_kernopt.core.errors import CandidateError, SetupError
from pytest_kernopt.core.records import Record
from pytest_kernopt.runs.history import layout, wording
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.records import Tags
from pytest_kernopt.runs.history.run import SessionReport

DEFAULT_ITERATIONS = 10


class Draft(Record, frozen=True):
    kernel: Path
    tags: Tags
    description: str
    when_recorded: Callable[[], None] = lambda: None


class Finished(Exception):
    """There is nothing more to try, for the reason given."""


class StepFailed(Exception):
    """A step gave no iteration, for the reason given. The run is as it was."""


class Author(Protocol):
    # How many void steps in a row end the loop.
    patience: int

    def wants_profile(self, run: StoredRun) -> bool:
        """Whether the fastest version, which has no profile, should get one now."""

    def write(self, run: StoredRun, receipt: SessionReport, setback: str | None) -> Draft:
        """`setback` is why the last step was void."""


class Ending(Record, frozen=True):
    run: StoredRun
    receipt: SessionReport
    reason: str
    gave_up: bool


class Optimizer:
    def __init__(
        self,
        sessions: Sessions,
        author: Author,
        max_iterations: int | None,
        ncu: bool | None,
        say: Say,
    ) -> None:
        """With `ncu` None, it profiles if the machine can."""
        self._sessions = sessions
        self._author = author
        self._max_iterations = max_iterations
        self._limit = [f"--kernopt-max-iterations={max_iterations}"] * bool(max_iterations)
        self._ncu = ncu
        self._say = say
        self._profiled: set[int] = set()

    def optimize(self, kernel: Path) -> Ending:
        workspace.check_leftovers(kernel.parent / layout.RUNS)
        self._say(f"measuring {kernel.name}")
        ended = self._sessions.run(kernel, *self._limit)
        receipt = ended.receipt_for(kernel)
        folder = Path(receipt.run)
        with workspace.reserved(folder):
            run = tell_verdict(receipt, self._say)
            if run.leader is None and run.iterations[-1].strategy.outcome == "rejected":
                raise CandidateError(f"{kernel} fails. Mend it first.\n{ended.last_lines}")
            if run.leader is None:
                raise SetupError(f"nothing was timed, so nothing can improve:\n{ended.last_lines}")
            self._check_copy(folder / run.leader.kernel_path)
            reason, gave_up = self._iterate(folder, receipt)
            return Ending(self._profile(folder, lambda run: True), receipt, reason, gave_up)

    def _check_copy(self, snapshot: Path) -> None:
        """If copies cannot run, every version would be rejected for no fault of its own."""
        ended = self._sessions.run(snapshot, "--kernopt-no-record", "--benchmark-disable", "-x")
        if ended.status != 0:
            raise SetupError(
                f"{snapshot} fails, although it passed in its own place. A copy has only the files "
                "that plain `import` and `#include` lines name: reach the others by an absolute "
                f"path, or through PYTHONPATH.\n{ended.last_lines}"
            )

    def _iterate(self, folder: Path, receipt: SessionReport) -> tuple[str, bool]:
        setbacks: list[str] = []
        while len(setbacks) < self._author.patience:
            run = self._profile(folder, self._author.wants_profile)
            limit = self._max_iterations or run.manifest.max_iterations or DEFAULT_ITERATIONS
            if (count := len(run.iterations)) >= limit:
                return f"the run has {count} iterations; a higher --max-iterations goes on", False
            if run.leader is None:
                raise CandidateError(f"no iteration in {folder} passes any more. Mend the kernel.")
            try:
                draft = self._author.write(run, receipt, setbacks[-1] if setbacks else None)
                self._say(f"[{count + 1}/{limit}] {draft.description}")
                ended = self._evaluate(folder, draft.kernel, draft.tags)
                if ended.receipt is None:
                    raise StepFailed(f"pytest recorded no iteration:\n{ended.last_lines}")
                if len(tell_verdict(ended.receipt, self._say).iterations) == count:
                    raise StepFailed(f"it is iteration {ended.receipt.iteration}")
                draft.when_recorded()
                setbacks.clear()
            except StepFailed as why:
                self._say(f"no iteration: {why}")
                setbacks.append(str(why))
            except Finished as why:
                return str(why), False
        return "its last steps gave no iteration; mend that, and the same command goes on", True

    def _profile(self, folder: Path, is_due: Callable[[StoredRun], bool]) -> StoredRun:
        """Only the fastest is profiled. That measures it again, which may unseat it."""
        while True:
            run = StoredRun.read(folder)
            leader = run.leader
            if leader is None or leader.full_report or leader.iteration in self._profiled:
                return run
            has_gpu = run.evaluation(leader).device.kind == "cuda"
            if not (has_gpu if self._ncu is None else self._ncu) or not is_due(run):
                return run
            self._profiled.add(leader.iteration)
            self._say(f"profiling iteration {leader.iteration}")
            kernel = folder / leader.kernel_path
            ended = self._evaluate(folder, kernel, leader.strategy.tags, "--ncu")
            run = StoredRun.read(folder)
            again = run.iterations[leader.iteration]
            if again.strategy.outcome != leader.strategy.outcome:
                self._say(f"  measured again, {wording.headline(again)}")
            if again.full_report:
                self._say(f"  bottleneck: {wording.bottleneck(run.evaluation(again).profile)}")
            elif again.strategy.outcome != "rejected":
                if self._ncu:
                    raise SetupError(f"--ncu gave no profile:\n{ended.last_lines}")
                self._say(f"going on without profiles:\n{_why_no_profile(ended)}")
                self._ncu = False

    def _evaluate(self, folder: Path, kernel: Path, tags: Tags, *options: str) -> Ended:
        place = f"--kernopt-run-dir={folder}", f"--kernopt-tags={','.join(tags)}"
        return self._sessions.run(kernel, *self._limit, *place, *options)


def _why_no_profile(ended: Ended) -> str:
    said = [line for line in ended.last_lines.splitlines() if "NOT PROFILED" in line]
    return "\n".join(said) or ended.last_lines
