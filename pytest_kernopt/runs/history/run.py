"""A run on disk: finding it, and recording an evaluation in it.

What a session tells the `kernopt` command that started it.

The lines that end a session: verdict, speedup, bottleneck, and what to try next.
"""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import asdict

from pytest_kernopt.core import files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Record
from pytest_kernopt.core.settings import BuildOptions, OtherVersion, Settings
from pytest_kernopt.core.sources import Sources
from pytest_kernopt.runs.history import assessment, layout, summaries, verdicts, wording
from pytest_kernopt.runs.history.assessment import WhyNotPaired
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.memory import OUTCOMES, Entry, Evidence, Lessons, Memory, Topic
from pytest_kernopt.runs.history.records import (
    TAGS_HEADING,
    Evaluation,
    Iteration,
    Manifest,
    RunMemory,
    Scope,
    Strategy,
    Tags,
    Title,
    folder_name,
    parse_tags,
    proposal_tags,
)

# Names the file to write it to.
RECEIPT_VARIABLE = "_KERNOPT_RECEIPT"


class Version(Record, frozen=True):
    """A candidate before it is run. `home` is the user's file, of which it may be a copy."""

    home: Path
    sources: Sources
    source_hash: str
    backend: str


@dataclass(frozen=True)
class Session:
    """What running a version gave. The files in `reports` are copied to its iteration."""

    evaluation: Evaluation
    texts: Mapping[str, str] = field(default_factory=dict)
    reports: Path | None = None
    why_not_paired: WhyNotPaired = field(default_factory=WhyNotPaired)
    # Each a prefix, and a path or None; a path is stored relative to the run, before the suffix.
    arguments: Sequence[tuple[str, Path | None, str]] = ()


class Recorded(Record, frozen=True):
    run: StoredRun
    iteration: Iteration
    is_new: bool
    why_stored_stands: str | None
    # What the memory held against its strategy before.
    block: Entry | None
    blocked: set[Tags]
    warnings: list[str]


class Run:
    """Opening a run writes nothing, and refuses at once what would stop it from being recorded."""

    def __init__(self, version: Version, scope: Scope, title: Title, settings: Settings) -> None:
        self._warnings: list[str] = []
        self._version = version
        self._scope = scope
        self._settings = settings
        self._root = version.home.parent / layout.RUNS
        self._folder = settings.run_dir or (None if settings.new_run else self._latest())
        self.topic = Topic.of(scope, title, version.backend)
        self._before = self._read()
        self.tags = self._tags(self._before)
        self.memory = Memory(settings.memory or self._root / layout.MEMORY)
        self.memory.lessons(self.topic)  # A damaged memory is refused before the tests run.
        known = self.memory.find(self.topic, self.tags)
        self.block = known if known and known.is_blocked and not self._same(self._before) else None

    def other_versions(self) -> list[OtherVersion]:
        """The iterations to time it against. Raises if one cannot share its process."""
        other_versions, run = [], self._before
        for each in self._iterations_to_compare(run):
            if why_not := layout.why_not_together(self._version.sources, run.sources(each)):
                raise SetupError(why_not)
            stored = run.evaluation(each)
            choices = tuple(stored.autotune_choices().items())
            build = BuildOptions(
                None, stored.arch, self._settings.build.nvcc_bin, stored.nvcc_flags
            )
            path = run.folder / each.kernel_path
            other_versions.append(
                OtherVersion(each.iteration, path, each.source_hash, build, choices)
            )
        return other_versions

    def add(self, session: Session) -> Recorded:
        self._folder = self._folder or layout.create_run(self._root)
        with files.lock(self._folder / layout.MANIFEST):
            before = self._read()
            same = self._same(before)
            iteration, evaluation, why_stands = self._assess(before, same, session)
            iteration = self._write_iteration(before, iteration, evaluation, session, why_stands)
            number = iteration.iteration
            iterations = [*before.iterations[:number], iteration, *before.iterations[number + 1 :]]
            for each in (rejudged := assessment.rejudged(iterations)):
                iterations[each.iteration] = each
            run = StoredRun(before.folder, self._manifest(before.manifest, tuple(iterations)))
            lessons, blocked = self._remember(run, [iteration, *rejudged])
            summaries.write_proposal(run.next_proposal, run, lessons, blocked)
            summary = summaries.final_summary(run, lessons)
            # The iteration exists from here on.
            files.write_record(run.folder / layout.MANIFEST, run.manifest)
            try:
                files.write_text(run.folder / layout.FINAL_SUMMARY, summary)
            except OSError as error:
                self._warnings.append(f"NOT UPDATED: {layout.FINAL_SUMMARY}: {error}")
        return Recorded(run, iteration, not same, why_stands, self.block, blocked, self._warnings)

    def _assess(
        self, before: StoredRun, same: Iteration | None, session: Session
    ) -> tuple[Iteration, Evaluation, str | None]:
        evaluation, other_versions = session.evaluation, self._iterations_to_compare(before)
        assessed = assessment.assess(
            evaluation, other_versions, before.evaluation, session.why_not_paired
        )
        if same is None:
            new = self._begin(before, evaluation)
            return assessment.judged(new, evaluation, assessed, self.tags), evaluation, None
        stored, tags = before.evaluation(same), same.strategy.tags or self.tags
        profile = evaluation.profile or stored.profile
        if why_stands := assessment.why_stored_stands(same, assessed):
            evaluation = stored
            same = same.replace(strategy=same.strategy.replace(tags=tags))
        else:
            same = assessment.judged(same, evaluation, assessed, tags)
        return same, evaluation.replace(profile=profile), why_stands

    def _begin(self, before: StoredRun, evaluation: Evaluation) -> Iteration:
        number, home, sources = len(before.iterations), self._version.home, self._version.sources
        folder = before.folder / folder_name(number)
        if os.path.lexists(folder):  # The manifest lacks it, so its session was killed.
            folder.rename(layout.unused(folder.with_name(f"unfinished_{folder.name}")))
        main, content = next(iter(sources.files.items()))
        name = f"{home.stem}_v{number}{Path(main).suffix}"
        if (path := layout.write_snapshot(folder, sources, name)) != folder / name:
            files.write_bytes(folder / name, content)
        return Iteration(
            iteration=number,
            created_at=files.timestamp(),
            kernel_path=path.relative_to(before.folder).as_posix(),
            source_hash=evaluation.source_hash,
            has_reference=evaluation.has_reference,
            median_us=None,
            strategy=Strategy((), "inconclusive", "", ""),
        )

    def _write_iteration(
        self,
        run: StoredRun,
        iteration: Iteration,
        evaluation: Evaluation,
        session: Session,
        why_stands: str | None,
    ) -> Iteration:
        folder = run.folder / iteration.folder
        for report in session.reports.iterdir() if session.reports else ():
            files.copy_file(report, folder / report.name)
        for name, text in () if why_stands else session.texts.items():
            files.write_text(folder / name, text)
        files.write_record(folder / layout.RESULT, evaluation)
        has_report = evaluation.profile and (folder / layout.FULL_REPORT).is_file()
        iteration = iteration.replace(
            full_report=f"{iteration.folder}/{layout.FULL_REPORT}" if has_report else None,
            arguments=tuple(
                f"{prefix}{os.path.relpath(path, run.folder) if path else ''}{suffix}"
                for prefix, path, suffix in session.arguments
            ),
        )
        files.write_text(
            folder / layout.SUMMARY, summaries.iteration_summary(iteration, evaluation)
        )
        return iteration

    def _manifest(self, before: Manifest, iterations: tuple[Iteration, ...]) -> Manifest:
        best = verdicts.best(iterations)
        strategies = (
            each.strategy for each in iterations if assessment.enters_memory(each, iterations)
        )
        latest = {each.tags: each.outcome for each in strategies}
        current_run = {
            outcome: tuple(tags for tags in latest if latest[tags] == outcome)
            for outcome in OUTCOMES
        }
        # The `kernopt` command counts for itself, and leaves a run open to work by hand.
        keeps_limit = self._settings.receipt is None or before.max_iterations is not None
        return before.replace(
            source_path=os.path.relpath(self._version.home, self._folder),
            max_iterations=self._limit(before) if keeps_limit else None,
            best_iteration=best.iteration if best else None,
            best_kernel_path=best.kernel_path if best else None,
            strategy_memory=RunMemory(current_run),
            iterations=iterations,
        )

    def _remember(self, run: StoredRun, news: list[Iteration]) -> tuple[Lessons, set[Tags]]:
        try:
            with self.memory.editing() as memory:
                for each in news:
                    if assessment.enters_memory(each, run.iterations):
                        memory.enter(self.topic, each.strategy.tags, _evidence(run, each))
                return memory.lessons(self.topic), memory.blocked_tags(self.topic)
        except (SetupError, OSError) as error:
            self._warnings.append(
                f"NOT REMEMBERED: {error}. Mend that, and run this version again."
            )
            return Lessons(), set()

    def _latest(self) -> Path | None:
        for run in layout.runs_newest_first(self._root):
            try:
                if files.read_record(run / layout.MANIFEST, Manifest).scope == self._scope:
                    return run
            except SetupError as error:
                self._warnings.append(f"note: passed over a run: {error}")
        return None

    def _read(self) -> StoredRun:
        folder = self._folder or self._root
        if self._folder is None or not (folder / layout.MANIFEST).exists():
            identity = secrets.token_hex(8), self.topic.title, self._scope
            return StoredRun(folder, Manifest(*identity, "", None, None, None, RunMemory({}), ()))
        run = StoredRun(folder, files.read_record(folder / layout.MANIFEST, Manifest))
        for part, ours in asdict(self._scope).items():
            if (theirs := getattr(run.manifest.scope, part)) != ours:
                raise SetupError(
                    f"the run in {folder} differs in its {part} ({theirs}; now {ours}), "
                    "so the two cannot be ranked. Name another --run-dir."
                )
        limit, same = self._limit(run.manifest), self._same(run)
        if limit is not None and len(run.iterations) >= limit and same is None:
            raise SetupError(
                f"{folder} has reached --max-iterations={limit}; {layout.FINAL_SUMMARY} names its "
                "best version. To go on, pass a higher limit, or --kernopt-new-run."
            )
        ends = verdicts.baseline(run.iterations), run.leader, run.manifest.best, same
        try:
            for each in filter(
                None, (*ends, *run.iterations[-1:] * bool(same), *self._iterations_to_compare(run))
            ):
                run.evaluation(each)
        except SetupError as error:
            raise SetupError(f"{error} Or start afresh with --kernopt-new-run.") from None
        return run

    def _limit(self, manifest: Manifest) -> int | None:
        return self._settings.max_iterations or manifest.max_iterations

    def _same(self, run: StoredRun) -> Iteration | None:
        return assessment.with_source(run.iterations, self._version.source_hash)

    def _iterations_to_compare(self, run: StoredRun) -> list[Iteration]:
        return assessment.other_versions(run.iterations, self._same(run), self._settings.against)

    def _tags(self, run: StoredRun) -> Tags:
        same = self._same(run)
        number = same.iteration if same else len(run.iterations)
        if self._settings.tags is not None or number == 0:
            return parse_tags(self._settings.tags or "")
        return proposal_tags(run.folder / folder_name(number - 1) / layout.PROPOSAL)


def _evidence(run: StoredRun, iteration: Iteration) -> Evidence:
    strategy = iteration.strategy
    is_compared = iteration.comparisons and strategy.outcome != "rejected"
    return Evidence(
        *(run.manifest.run_id, run.folder.name, iteration.iteration, files.timestamp()),
        *(strategy.outcome, strategy.reason, strategy.explanation, iteration.median_us),
        speedup=iteration.comparisons[0].speedup if is_compared else None,
    )


class SessionReport(Record, frozen=True):
    run: str
    iteration: int
    memory: str
    topic: Topic
    # The reference, task.yml, and the modules that they use.
    problem_files: tuple[str, ...]
    test_files: tuple[str, ...]
    warnings: tuple[str, ...]


def announce(recorded: Recorded, show: Callable[[Path], str]) -> list[str]:
    run, iteration = recorded.run, recorded.iteration
    lines = list(recorded.warnings)
    if not recorded.is_new:
        lines.append(f"the source is iteration {iteration.iteration}'s, so no iteration is used up")
    if recorded.why_stored_stands:
        lines.append(f"note: the stored verdict stands, as {recorded.why_stored_stands}")
    if recorded.block is not None:
        strategy = iteration.strategy
        is_lifted = strategy.outcome == "positive" and strategy.tags not in recorded.blocked
        lifted = "; this result lifts the block" * is_lifted
        lines.append(
            f"note: it repeats a blocked strategy{lifted}. {wording.lesson(recorded.block)}"
        )
    if not iteration.strategy.tags and iteration.iteration > 0:
        lines.append(
            "note: with no tags the memory learns nothing. Run this version again with "
            f"--kernopt-tags=IDEA, and next time fill in the proposal's {TAGS_HEADING}"
        )
    lines += [
        *wording.verdict_lines(iteration),
        *wording.best_lines(run),
        *_outlook(recorded, show),
    ]
    if (limit := run.manifest.max_iterations) is not None and len(run.iterations) >= limit:
        return [*lines, f"the run is complete: {show(run.folder / layout.FINAL_SUMMARY)}"]
    return [*lines, f"plan the next version in {show(run.next_proposal)}"]


def _outlook(recorded: Recorded, show: Callable[[Path], str]) -> list[str]:
    run, iteration, leader = recorded.run, recorded.iteration, recorded.run.leader
    steps = []
    if iteration.strategy.outcome == "rejected":
        steps.append("mend the failure above")
    elif iteration.strategy.reason == "too_noisy":
        steps.append("run it again on a quiet machine, or with a longer --benchmark-max-time")
    if leader is not None and leader != iteration:
        steps.append(f"go back to {show(run.folder / leader.kernel_path)}")
    lines = [f"next: {', or '.join(steps)}"] if steps else []
    if leader is None:
        return lines
    evaluation = run.evaluation(leader)
    whose = "" if leader == iteration else f" of iteration {leader.iteration}"
    if (bottleneck := wording.bottleneck(evaluation.profile)) is None:
        remedy = "add --ncu" if evaluation.device.kind == "cuda" else "that takes a GPU and --ncu"
        return [*lines, f"bottleneck{whose}: not profiled; {remedy}"]
    changes = wording.open_changes(evaluation.profile, recorded.blocked)
    advice = [f"try [{change.tag}]: {change.text}" for change in changes[:1]]
    return [*lines, f"bottleneck{whose}: {bottleneck}", *advice]
