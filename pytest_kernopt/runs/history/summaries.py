"""A run's Markdown: iteration_summary.md, final_summary.md and optimization_proposal.md."""

import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from pytest_kernopt.core.files import read_limited, write_bytes
from pytest_kernopt.core.markdown import block, bullets, code, document, section, table
from pytest_kernopt.core.text import align, format_us
from pytest_kernopt.profiling.advice.entries import all_entries
from pytest_kernopt.profiling.diagnosis.text import describe
from pytest_kernopt.profiling.ncu import tool
from pytest_kernopt.runs import tables
from pytest_kernopt.runs.comparison.cases import of_tests
from pytest_kernopt.runs.history import records, verdicts, wording
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.memory import Lessons
from pytest_kernopt.runs.history.records import Evaluation, Iteration, Tags

_FAILURES_SHOWN, _ITERATIONS_SHOWN, _ENTRIES_SHOWN = 10, 20, 4
_BEGIN = "<!-- Evidence. kernopt rewrites this part when a version is measured again. -->"
_END = "<!-- End of the evidence. What follows is yours. -->"
# Long failures must not take a proposal past the size that is read back.
_MAX_EVIDENCE = records.MAX_PROPOSAL_BYTES // 64
_FORM = (
    "## Plan",
    "<!-- The one thing that the next version changes, and the figure that should move. -->",
    "## Sources adopted",
    "<!-- A bullet each: the page, the parameter taken from it, and why it fits the evidence. -->",
    "## Sources not adopted",
    "<!-- A bullet each: the page, and why it does not fit. -->",
    records.TAGS_HEADING,
    "<!-- One bullet per idea in the next version, such as: - wider_loads -->",
)


def iteration_summary(iteration: Iteration, evaluation: Evaluation) -> str:
    return document(f"# Iteration {iteration.iteration}", *_iteration_blocks(iteration, evaluation))


def _iteration_blocks(
    iteration: Iteration, evaluation: Evaluation, advises: bool = True
) -> list[str]:
    parts = sections(iteration, evaluation, advises).items()
    return [text for heading, lines in parts for text in section(heading, lines)]


def sections(
    iteration: Iteration, evaluation: Evaluation, advises: bool = True
) -> dict[str, list[str]]:
    """Return what is shown of an iteration, as lines of plain text by their heading."""
    tests = evaluation.tests
    overview = [
        *wording.verdict_lines(iteration),
        tables.describe_device(evaluation.device),
        *tables.coverage_lines(tests),
    ]
    failed = [test for test in tests if test.status == "failed"]
    failures = []
    for test in failed[:_FAILURES_SHOWN]:
        failures += [test.name, *(f"  {line}" for line in test.message.splitlines())]
    if len(failed) > _FAILURES_SHOWN:
        failures.append("and more")
    speedups = {}
    for comparison in iteration.comparisons:
        rows = [[wording.case_name(name), str(gain)] for name, gain in comparison.cases.items()]
        if rows:
            speedups[f"Speedup against iteration {comparison.against}"] = align(rows)
    return {
        "Result": overview,
        "Failures": failures,
        "Build": tables.build_table(tests),
        "Baselines": [
            line for table in tables.baseline_tables(of_tests(tests)) for line in table.lines()
        ],
        "Times": tables.timing_table(tests).lines(),
        **speedups,
        "Diagnosis": describe(evaluation.profile, advises=advises),
        "Launches": [] if evaluation.profile else tables.footprint_table(tests),
    }


def final_summary(run: StoredRun, lessons: Lessons) -> str:
    manifest, scope = run.manifest, run.manifest.scope
    conditions = [
        f"Problem: {code(manifest.title.problem)}, on {code(manifest.title.shapes)}",
        f"Device: {code(scope.device)}",
        f"Tolerance: {scope.tolerance}",
    ]
    if scope.mode != "forward":
        conditions.append(f"Mode: {scope.mode}")
    if scope.cache != "cold":
        conditions.append(f"Cache: {scope.cache}")
    if scope.checks_off:
        conditions.append(f"Checks switched off: {', '.join(scope.checks_off)}")
    ranking = tables.RANKINGS[scope.ranking_by]
    conditions.append(f"Ranked by: {ranking}. Intervals of speedups are 99%.")
    best = manifest.best
    return document(
        "# Run summary",
        bullets(conditions),
        "## Best version",
        *(_best_version(run, best) if best else ["None: no iteration has passed and been timed."]),
        "## Iterations",
        _iterations_table(run.iterations),
        *_memory_sections(lessons),
    )


def _iterations_table(iterations: Sequence[Iteration]) -> str:
    rows = (
        [
            str(iteration.iteration),
            code(wording.label(iteration.strategy.tags)),
            iteration.strategy.outcome,
            format_us(iteration.median_us) if iteration.median_us else "-",
            code(iteration.strategy.explanation),
        ]
        for iteration in iterations
    )
    return table(["Iteration", "Strategy", "Outcome", "Median", "Why"], rows)


def _memory_sections(lessons: Lessons) -> list[str]:
    hints = [f"{wording.lesson(entry)} on {topic}" for topic, entry in lessons.hints]
    more = f"`kernopt memory list` has {lessons.left_out:,} older entries."
    return [
        *section("Preferred strategies", list(map(wording.lesson, lessons.preferred)) or ["none"]),
        *section("Blocked strategies", list(map(wording.lesson, lessons.blocked)) or ["none"]),
        *section("Hints from other shapes and GPUs", hints),
        more if lessons.left_out else "",
    ]


def _best_version(run: StoredRun, best: Iteration) -> list[str]:
    evaluation = run.evaluation(best)
    report = code(best.full_report) if best.full_report else "none, as it was not run with `--ncu`"
    bottleneck = wording.bottleneck(evaluation.profile)
    is_baseline = best == verdicts.baseline(run.iterations)
    idea = code(wording.label(best.strategy.tags))
    facts = [f"Iteration {best.iteration}: {code(best.kernel_path)}"]
    if not best.has_reference:
        facts.append("NOT CHECKED, as there is no reference")
    facts += [
        f"Full report: {report}",
        f"Main bottleneck: {code(bottleneck) if bottleneck else 'unknown, with no profile'}",
        f"The idea that won: {'none; the baseline stands' if is_baseline else idea}",
        *wording.unprofiled_leader(run),
    ]
    blocks = [bullets(facts), *_against_baseline(run, best)]
    if evaluation.device.kind == "cuda":
        blocks += ["## Profiling it again", "Each command writes its report to the run's folder."]
        blocks += [block([_ncu_command(run, best, name)], "sh") for name in tool.PASSES]
    return blocks


def _against_baseline(run: StoredRun, best: Iteration) -> list[str]:
    baseline, gain = verdicts.baseline(run.iterations), wording.gain_of_best(run)
    if baseline is None or gain is None:
        return []
    before, after = run.evaluation(baseline).timings(), run.evaluation(best).timings()
    rows = [
        (code(wording.case_name(name)), before[name].median_us, after[name].median_us, speedup)
        for name, speedup in gain.cases.items()
        if name in before and name in after
    ]
    overall = f"**{tables.RANKINGS[run.manifest.scope.ranking_by]}**"
    rows.append((overall, baseline.median_us or 0, best.median_us or 0, gain.speedup))
    cells = []
    for name, old_us, new_us, speedup in rows:
        slower = ", slower" if speedup.is_loss(gain.margin) else ""
        cells.append([name, format_us(old_us), format_us(new_us), f"{speedup}{slower}"])
    method = "Speedups come from timing versions in turns, so they can differ from these medians."
    return [
        "## Baseline against best",
        table(["Case", f"Baseline (iteration {baseline.iteration})", "Best", "Speedup"], cells),
        f"A step rests on stored times: {code(gain.why_stored)}" if gain.why_stored else method,
    ]


def _ncu_command(run: StoredRun, iteration: Iteration, pass_name: str) -> str:
    """Return the shell command that profiles an iteration again."""
    ncu = tool.profile_command("ncu", pass_name, Path(f"{iteration.folder}_{pass_name}"))
    pytest = ["python", "-m", "pytest", f"--kernel={iteration.kernel_path}", "--kernopt-under-ncu"]
    command = shlex.join([*ncu, *pytest, *iteration.arguments])
    return f"(cd {shlex.quote(str(run.folder))} && {command})"


def write_proposal(path: Path, run: StoredRun, lessons: Lessons, blocked: Collection[Tags]) -> None:
    """Write the evidence between a proposal's two markers, and keep the user's plan around them.

    A proposal whose markers were removed, or that was saved as UTF-16, is left as it is.
    """
    begin, end = _BEGIN.encode(), _END.encode()
    form = document(f"# Proposal for iteration {len(run.iterations)}", _BEGIN, _END, *_FORM)
    content = read_limited(path, records.MAX_PROPOSAL_BYTES) if path.exists() else form.encode()
    head, _, rest = content.partition(begin)
    if end in rest:
        blocks = map(_cut, _proposal_evidence(run, lessons, blocked))
        evidence = f"\n\n{document(*blocks)}\n".encode("utf-8", "backslashreplace")
        write_bytes(path, head + begin + evidence + end + rest.rpartition(end)[2])


def _proposal_evidence(run: StoredRun, lessons: Lessons, blocked: Collection[Tags]) -> list[str]:
    last, leader = run.iterations[-1], run.leader
    # Advice is for the version to start from.
    blocks = _iteration_blocks(last, run.evaluation(last), advises=leader in (None, last))
    profile = run.evaluation(leader or last).profile
    if leader is not None and leader != last:
        start = f"Start from iteration {leader.iteration}, {code(f'../{leader.kernel_path}')}."
        blocks += ["## The fastest so far", start]
        blocks += section(f"Diagnosis of iteration {leader.iteration}", describe(profile))
    names = dict.fromkeys(change.entry for change in wording.open_changes(profile, blocked))
    entries = [all_entries()[name] for name in names if name in all_entries()][:_ENTRIES_SHOWN]
    advice = bullets(f"`{entry.name}`: <{entry.url}>" for entry in entries)
    remedy = "Run with `--ncu`, or search with `kernopt docs WORDS`."
    blocks += ["## Knowledge base", advice or f"No profile points to an entry. {remedy}"]
    blocks += ["## This run", _iterations_table(run.iterations[-_ITERATIONS_SHOWN:])]
    return blocks + _memory_sections(lessons)


def _cut(text: str) -> str:
    """Cut a block of Markdown that is too long, and close its code fence if it has one."""
    if len(text) <= _MAX_EVIDENCE:
        return text
    closing_fence = text.rpartition("\n")[2] if text.startswith("```") else ""
    return f"{text[:_MAX_EVIDENCE]}\n[cut; iteration_summary.md has the rest]\n{closing_fence}"
