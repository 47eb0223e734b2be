"""The tools that `kernopt mcp` offers. An agent reads their docstrings, and pays for each word."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pytest_kernopt.cli.optimizer import sessions
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import CaseRecord, Mode, to_plain
from pytest_kernopt.profiling.advice import entries
from pytest_kernopt.profiling.diagnosis.text import describe
from pytest_kernopt.runs import tables
from pytest_kernopt.runs.history import layout, wording
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.memory import Memory, Topic
from pytest_kernopt.runs.history.records import Iteration
from pytest_kernopt.runs.history.run import SessionReport

_MOST_ROWS, _MOST_CHARACTERS = 20, 3000
_ENTRIES_NAMED = 4


class Tools:
    """The tools for the files under one folder. `arguments` go to every session."""

    def __init__(self, root: Path, arguments: Sequence[str]) -> None:
        self._root = root.resolve()
        self._sessions = sessions.Sessions(["--kernopt-hold-values", *arguments], is_warm=True)
        self._reports: dict[Path, SessionReport] = {}

    def evaluate(
        self,
        kernel: str,
        tags: str = "",
        profile: bool = False,
        mode: Mode | None = None,
        reference: str | None = None,
        dimensions: dict[str, int | float | str] | None = None,
    ) -> dict[str, Any]:
        """Check and time a kernel file against the best version so far, and record an iteration.

        tags: the idea of this version, as in "split_k,wider_loads".
        profile: also run Nsight Compute, which takes longer. `diagnosis` has the details.
        mode: "backward" or "both" for a training kernel.
        reference: the problem's file, if it does not lie beside the kernel.
        dimensions: values that replace those of every shape.
        """
        path = self._inside(kernel)
        given = {"tags": tags, "mode": mode, "ref": reference and self._inside(reference)}
        options = [f"--kernopt-{name}={value}" for name, value in given.items() if value]
        options += [f"--kernopt-dim={name}={value}" for name, value in (dimensions or {}).items()]
        session = self._sessions.run(path, *options, *(["--kernopt-ncu"] if profile else []))
        report = self._reports[path] = session.report_for(path)
        run = StoredRun.read(Path(report.run))
        iteration = run.iterations[report.iteration]
        evaluation = run.evaluation(iteration)
        tests, failure = evaluation.tests, evaluation.failure
        rows = {
            case.label(test.name_in_file): _row(case)
            for test in tests
            for case in test.cases
            if case.timing and test.status == "passed"
        }
        said = (line.strip() for line in session.last_lines.splitlines())
        reply = {
            **_iteration(iteration),
            "device": evaluation.device.name,
            "failure": failure and failure.message[:_MOST_CHARACTERS],
            "cases": dict(list(rows.items())[:_MOST_ROWS]),
            "checks": [*tables.coverage_lines(tests)[:_MOST_ROWS], *report.warnings],
            "notes": [
                line
                for line in said
                if line.startswith(("NOT PROFILED", "note: it ran cold", "note: it repeats"))
            ],
            "bottleneck": wording.bottleneck(evaluation.profile),
            "best": self._best(run),
        }
        return {key: value for key, value in reply.items() if value not in (None, [], {})}

    def diagnosis(self, kernel: str, iteration: int | None = None) -> dict[str, Any]:
        """Tell what holds a version back, and what to try. The default is the latest one."""
        run, _ = self._run_of(kernel)
        if iteration is not None and not 0 <= iteration < len(run.iterations):
            raise SetupError(f"the run has the iterations 0 to {len(run.iterations) - 1}.")
        chosen = run.iterations[-1 if iteration is None else iteration]
        evaluation = run.evaluation(chosen)
        lines = describe(evaluation.profile) or tables.footprint_table(evaluation.tests)
        if not evaluation.profile:
            lines.append("it has no profile. Evaluate it with profile=true, which takes a GPU")
        return {"iteration": chosen.iteration, "diagnosis": "\n".join(lines)}

    def search(
        self, query: str, backend: Literal["triton", "cuda", "cutlass"] | None = None
    ) -> dict[str, Any]:
        """Search the knowledge base by keywords, a finding's id, or a name like triton/split_k."""
        if not query.strip() or len(query) > entries.MAX_QUERY:
            raise SetupError(
                f"give a few keywords, of at most {entries.MAX_QUERY} characters in all."
            )
        found = entries.search(query, backend or entries.backend_in(query), _ENTRIES_NAMED)
        return {
            "entries": [{"name": entry.name, "text": entry.text} for entry in found[:1]],
            "also": {entry.name: entry.title for entry in found[1:]},
        }

    def history(self, kernel: str) -> dict[str, Any]:
        """List the latest iterations of a kernel's run, and the ideas that have won or lost."""
        run, memory = self._run_of(kernel)
        backend = run.evaluation(run.iterations[-1]).backend
        lessons = Memory(memory).lessons(Topic.of(run.manifest.scope, run.manifest.title, backend))
        return {
            "iterations": [_iteration(one) for one in run.iterations[-_MOST_ROWS:]],
            "best": self._best(run),
            "preferred": list(map(wording.lesson, lessons.preferred)),
            "blocked": list(map(wording.lesson, lessons.blocked)),
            "helped_elsewhere": [wording.lesson(entry) for _, entry in lessons.hints],
        }

    def _inside(self, name: str) -> Path:
        try:
            path = (self._root / name).resolve()
        except (ValueError, RuntimeError) as error:
            raise SetupError(f"{name!r:.100} is no path: {error}.") from None
        if not path.is_relative_to(self._root):
            raise SetupError(f"{name!r:.100} lies outside {self._root}, the folder that is served.")
        if not path.is_file():
            raise SetupError(f"there is no file {name!r:.100} in {self._root}.")
        return path

    def _run_of(self, kernel: str) -> tuple[StoredRun, Path]:
        """Return the kernel's latest run, and the path of its memory."""
        path = self._inside(kernel)
        if report := self._reports.get(path):
            return StoredRun.read(Path(report.run)), Path(report.memory)
        home = layout.home_of(path)
        runs = home.parent / layout.RUNS
        for run in map(StoredRun.read, layout.runs_newest_first(runs)):
            names = ((Path(one.kernel_path).stem, one.iteration) for one in run.iterations)
            if any(stem in (home.stem, f"{home.stem}_v{number}") for stem, number in names):
                return run, runs / layout.MEMORY
        raise SetupError(f"{kernel} has no run yet. Evaluate it first.")

    def _best(self, run: StoredRun) -> dict[str, Any] | None:
        if (best := run.manifest.best) is None:
            return None
        gain = wording.gain_of_best(run)
        return {
            "iteration": best.iteration,
            "path": os.path.relpath(run.folder / best.kernel_path, self._root),
            "over_the_baseline": gain and str(gain.speedup),
        }


def _row(case: CaseRecord) -> dict[str, Any]:
    assert case.timing is not None
    return {
        "median_us": round(case.timing.median_us, 2),
        "speedup_over_reference": case.speedup and round(case.speedup, 3),
        "peak_bytes": case.peak_bytes,
    }


def _iteration(iteration: Iteration) -> dict[str, Any]:
    median_us = iteration.median_us and round(iteration.median_us, 2)
    return {
        "iteration": iteration.iteration,
        **to_plain(iteration.strategy),
        "median_us": median_us,
    }
