"""A case that has passed, timed again in turns with its candidate as of an earlier commit."""

from __future__ import annotations

import dataclasses
import filecmp
import os
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.records import CaseRecord, Duel
from pytest_kernopt.base.settings import Rival
from pytest_kernopt.case import Conditions
from pytest_kernopt.contracts.request import Request
from pytest_kernopt.device import flags, memory
from pytest_kernopt.device.triton_hooks import code_of_launch
from pytest_kernopt.duel import DuelCase, Side
from pytest_kernopt.examination.referee import Referee
from pytest_kernopt.gate.checkout import Checkout
from pytest_kernopt.gate.counterparts import Counterparts, import_roots, todays_modules
from pytest_kernopt.problems.subject import Subject
from pytest_kernopt.result import Result

__tracebackhide__ = True


@dataclass(frozen=True)
class Origin:
    """Where a case's candidate comes from: a kernel file's `request`, else the test's file."""

    checkout: Checkout
    test_file: Path
    request: Request | None


class CommitCase(DuelCase):
    """Its record gets one duel, or the reason for none as `why_not_timed`."""

    def __init__(
        self,
        title: str,
        earlier: CaseRecord,
        load: Callable[[], Subject],
        conditions: Conditions,
        origin: Origin,
    ) -> None:
        super().__init__(title, earlier, load, conditions, {})
        self._origin = origin
        self._checkout = origin.checkout
        self._remade: Collection[CodeType] = ()

    def benchmark(self) -> Result:
        if self._earlier.timing and not self._record.duels and not self._record.why_not_timed:
            try:
                with (
                    self._reporting(),
                    memory.shortage_as_too_large("timing two versions in turns"),
                ):
                    self._note(duels=(self._duel_with_commit(),))
            except SetupError as error:
                self._note(why_not_timed=str(error).replace(f"{self._checkout.folder}/", ""))
        return Result(self._earlier, self._conditions.skip)

    def _duel_with_commit(self) -> Duel:
        loader, choices = self._runtime.loader, self._earlier.autotune_choices
        self._side(self._referee, None).warm_up(choices)  # It may import on its first call.
        modules = todays_modules(self._checkout)
        roots = tuple(filter(self._checkout.then, import_roots(modules)))
        roots_then = tuple(filter(None, map(self._checkout.then, roots)))
        self._referee.subject = today = _importing_from(roots, self._subject)
        mine = self._side(self._referee, None)
        loader.enter(today.candidate_places)
        try:
            with self._blaming("it does not run as it was then"):
                loader.enter(roots_then)
                if (request := self._origin.request) is not None:
                    then = self._file_then(request, roots_then)
                else:
                    finder = Counterparts(self._checkout, modules, loader, self._origin.test_file)
                    then = self._function_then(finder, roots_then)
                then = dataclasses.replace(then, problem_places=today.problem_places)
                referee = Referee(then, self._runtime, self._conditions.on_benchmark_shape)
                theirs = self._side(referee, mine)
                # Two tunings of one kernel can differ by more than the limit.
                theirs.warm_up(choices, keeps_choices=self._is_unchanged)
                ran_then = _code_run_by(theirs)
            mine.warm_up(choices)
            self._vouch(_code_run_by(mine), ran_then)
            return self._in_turns(0, mine, theirs)
        finally:
            loader.enter(today.candidate_places)

    def _file_then(self, request: Request, roots: tuple[Path, ...]) -> Subject:
        if (path := self._checkout.then(request.candidate)) is None:
            raise SetupError(f"there was no {request.candidate.name} then")
        build = request.settings.build
        flags_then = tuple(map(self._flag_then, build.nvcc_flags))
        rival = Rival(0, path, "", dataclasses.replace(build, nvcc_flags=flags_then), ())
        # Or the folders of a reference that lies elsewhere would bring today's modules back.
        return dataclasses.replace(request, more_places=roots).rivals_subject(rival)

    def _function_then(self, finder: Counterparts, roots: tuple[Path, ...]) -> Subject:
        with self._runtime.stage("build"), flags.set_to(flags.read()):
            candidate = finder.of(self._subject.candidate)
        self._remade = finder.remade
        return dataclasses.replace(
            self._subject,
            candidate=candidate,
            candidate_places=roots,
            make_inputs=lambda number: self._referee.first.arguments.inputs,
        )

    def _flag_then(self, flag: str) -> str:
        """An nvcc flag that names a folder or a file of the repository, as -Iinclude does."""
        path = re.sub(r"^(-I|-[-\w]+=)", "", flag)
        is_path = bool(path) and not path.startswith("-") and os.path.exists(path)
        then = self._checkout.then(Path(os.path.abspath(path))) if is_path else None
        return f"{flag.removesuffix(path)}{then}" if then else flag

    def _is_unchanged(self, file: str) -> bool:
        if not self._checkout.holds(file):
            return True
        today = self._checkout.commit.root / os.path.relpath(file, self._checkout.folder)
        return today.is_file() and filecmp.cmp(today, file, shallow=False)

    def _vouch(self, ran_today: set[CodeType], ran_then: set[CodeType]) -> None:
        """If both sides ran one code, their tie would pass any regression."""
        checkout, request = self._checkout, self._origin.request
        problems = {os.path.normpath(file) for file in request.problem.files()} if request else ()
        for file in sorted({code.co_filename for code in ran_then.difference(self._remade)}):
            if copied := checkout.installed_copy(file):
                raise SetupError(
                    f"it runs the installed copy of {copied}, which no commit changes. "
                    "Install the project with `pip install -e`"
                )
            if (name := checkout.name_today(file)) and os.path.normpath(file) not in problems:
                raise SetupError(f"as it was then, it still runs today's {name}")
        if any(checkout.holds(code.co_filename) for code in ran_today):
            raise SetupError("loading it as it was then has replaced today's code")
        if request is None and not any(checkout.holds(code.co_filename) for code in ran_then):
            raise SetupError("it runs no function that the repository had then")


def _importing_from(roots: tuple[Path, ...], subject: Subject) -> Subject:
    def before(places: tuple[Path, ...]) -> tuple[Path, ...]:
        return (*(root for root in roots if root not in places), *places)

    return dataclasses.replace(
        subject,
        candidate_places=before(subject.candidate_places),
        problem_places=before(subject.problem_places),
    )


def _code_run_by(side: Side) -> set[CodeType]:
    """The Python functions and Triton kernels of one call."""
    seen: set[CodeType] = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            seen.update(filter(None, (frame.f_code, code_of_launch(frame))))

    with side.ready() as call:
        before = sys.getprofile()
        sys.setprofile(note)
        try:
            call()
        finally:
            sys.setprofile(before)
    return seen
