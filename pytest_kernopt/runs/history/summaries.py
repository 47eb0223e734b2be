"""iteration_summary.md and final_summary.md.

optimization_proposal.md: our evidence between two markers, then the user's plan.
"""

import shlex
from collections.abc import Collection
from pathlib import Path

from pytest_kernopt.core.files import read_limited, write_bytes
from pytest_kernopt.core.markdown import block, bullets, code, document, section, table
from pytest_kernopt.core.text import align, format_us
from pytest_kernopt.profiling.advice.entries import all_entries
from pytest_kernopt.profiling.diagnosis.text import describe
from pytest_kernopt.profiling.ncu import tool
from pytest_kernopt.runs import tables
from pytest_kernopt.runs.history import verdicts, wording
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.memory import Lessons
from pytest_kernopt.runs.history.records import (
    MAX_PROPOSAL_BYTES,
    TAGS_HEADING,
    Evaluation,
    Iteration,
    Tags,
)

_FAILURES_SHOWN = 10

_BEGIN = "<!-- Evidence. kernopt rewrites this part when a version is measured again. -->"


def iteration_summary(iteration: Iteration, evaluation: Evaluation) -> str:
    return document(f"# Iteration {iteration.iteration}", *evidence(iteration, evaluation))


def evidence(iteration: Iteration, evaluation: Evaluation) -> list[str]:
    return [each for part in sections(iteration, evaluation).items() for each in section(*part)]


def sections(iteration: Iteration, evaluation: Evaluation) -> dict[str, list[str]]:
    """Lines of plain text, by heading."""
    tests = evaluation.tests
    overview = [
        *wording.verdict_lines(iteration),
        tables.describe_device(evaluation.device),
        *tables.coverage_lines(tests),
    ]
    failed = [test for test in tests if test.status == "failed"]
    failures = [
        line
        for test in failed[:_FAILURES_SHOWN]
        for line in (test.name, *(f"  {line}" for line in test.message.splitlines()))
    ]
    speedups = {
        f"Speedup against iteration {each.against}": align(
            [[wording.case_name(name), str(speedup)] for name, speedup in each.cases.items()]
        )
        for each in iteration.comparisons
        if each.cases
    }
    return {
        "Result": overview,
        "Failures": failures + ["and more"] * (len(failed) > _FAILURES_SHOWN),
        "Build": tables.build_table(tests),
        "Times": tables.timing_table(tests).lines(),
        **speedups,
        "Diagnosis": describe(evaluation.profile),
        "Launches": [] if evaluation.profile else tables.footprint_table(tests),
    }


def final_summary(run: StoredRun, lessons: Lessons) -> str:
    manifest, scope = run.manifest, run.manifest.scope
    conditions = [
        f"Problem: {code(manifest.title.problem)}, on {code(manifest.title.shapes)}",
        f"Device: {code(scope.device)}",
        f"Tolerance: {scope.tolerance}",
        *([f"Checks switched off: {', '.join(scope.checks_off)}"] if scope.checks_off else []),
        f"Ranked by: {tables.RANKINGS[scope.ranking_by]}. Intervals of speedups are 99%.",
    ]
    best = manifest.best
    return document(
        "# Run summary",
        bullets(conditions),
        "## Best version",
        *(_best(run, best) if best else ["None: no iteration has passed and been timed."]),
        "## Iterations",
        history(run),
        *memory_sections(lessons),
    )


def history(run: StoredRun, last: int | None = None) -> str:
    rows = (
        [
            str(each.iteration),
            code(wording.label(each.strategy.tags)),
            each.strategy.outcome,
            format_us(each.median_us) if each.median_us else "-",
            code(each.strategy.explanation),
        ]
        for each in run.iterations[-last if last else 0 :]
    )
    return table(["Iteration", "Strategy", "Outcome", "Median", "Why"], rows)


def memory_sections(lessons: Lessons) -> list[str]:
    hints = [f"{wording.lesson(entry)} on {topic}" for topic, entry in lessons.hints]
    more = f"`kernopt memory list` has {lessons.left_out:,} older entries."
    return [
        *section("Preferred strategies", list(map(wording.lesson, lessons.preferred)) or ["none"]),
        *section("Blocked strategies", list(map(wording.lesson, lessons.blocked)) or ["none"]),
        *section("Hints from other shapes and GPUs", hints),
        more if lessons.left_out else "",
    ]


def _best(run: StoredRun, best: Iteration) -> list[str]:
    evaluation = run.evaluation(best)
    report = code(best.full_report) if best.full_report else "none, as it was not run with `--ncu`"
    bottleneck = wording.bottleneck(evaluation.profile)
    is_baseline = best == verdicts.baseline(run.iterations)
    idea = code(wording.label(best.strategy.tags))
    facts = [
        f"Iteration {best.iteration}: {code(best.kernel_path)}",
        *([] if best.has_reference else ["NOT CHECKED, as there is no reference"]),
        f"Full report: {report}",
        f"Main bottleneck: {code(bottleneck) if bottleneck else 'unknown, with no profile'}",
        f"The idea that won: {'none; the baseline stands' if is_baseline else idea}",
        *wording.unprofiled_leader(run),
    ]
    blocks = [bullets(facts), *_against_baseline(run, best)]
    if evaluation.device.kind == "cuda":
        blocks += ["## Profiling it again", "Each command writes its report to the run's folder."]
        blocks += [block([ncu_command(run, best, name)], "sh") for name in tool.PASSES]
    return blocks


def _against_baseline(run: StoredRun, best: Iteration) -> list[str]:
    baseline, gain = verdicts.baseline(run.iterations), wording.gain_of_best(run)
    if baseline is None or gain is None:
        return []
    before, after = (run.evaluation(each).timings() for each in (baseline, best))
    rows = [
        (code(wording.case_name(name)), before[name].median_us, after[name].median_us, speedup)
        for name, speedup in gain.cases.items()
        if name in before and name in after
    ]
    overall = f"**{tables.RANKINGS[run.manifest.scope.ranking_by]}**"
    rows.append((overall, baseline.median_us or 0, best.median_us or 0, gain.speedup))
    cells = (
        [
            name,
            format_us(old),
            format_us(new),
            f"{s}{', slower' * s.is_loss(gain.margin)}",
        ]
        for name, old, new, s in rows
    )
    method = "Speedups come from timing versions in turns, so they can differ from these medians."
    return [
        "## Baseline against best",
        table(["Case", f"Baseline (iteration {baseline.iteration})", "Best", "Speedup"], cells),
        f"A step rests on stored times: {code(gain.why_stored)}" if gain.why_stored else method,
    ]


def ncu_command(run: StoredRun, iteration: Iteration, pass_name: str) -> str:
    words = [
        *tool.profile_command("ncu", pass_name, Path(f"{iteration.folder}_{pass_name}")),
        *("python", "-m", "pytest", f"--kernel={iteration.kernel_path}", "--kernopt-under-ncu"),
        *iteration.arguments,
    ]
    return f"(cd {shlex.quote(str(run.folder))} && {shlex.join(words)})"


_END = "<!-- End of the evidence. What follows is yours. -->"
_ITERATIONS_SHOWN, _ENTRIES_SHOWN = 20, 4
# So that long failures cannot take the file past the size that is read back.
_MAX_EVIDENCE = MAX_PROPOSAL_BYTES // 64
_FORM = (
    "## Plan",
    "<!-- The one thing that the next version changes, and the figure that should move. -->",
    "## Sources adopted",
    "<!-- A bullet each: the page, the parameter taken from it, and why it fits the evidence. -->",
    "## Sources not adopted",
    "<!-- A bullet each: the page, and why it does not fit. -->",
    TAGS_HEADING,
    "<!-- One bullet per idea in the next version, such as: - wider_loads -->",
)


def write_proposal(path: Path, run: StoredRun, lessons: Lessons, blocked: Collection[Tags]) -> None:
    """One whose markers were removed, or that was saved as UTF-16, is left as it is."""
    begin, end = _BEGIN.encode(), _END.encode()
    form = document(f"# Proposal for iteration {len(run.iterations)}", _BEGIN, _END, *_FORM)
    content = read_limited(path, MAX_PROPOSAL_BYTES) if path.exists() else form.encode()
    head, _, rest = content.partition(begin)
    if end in rest:
        blocks = (_cut(each) for each in _evidence(run, lessons, blocked))
        evidence = f"\n\n{document(*blocks)}\n".encode("utf-8", "backslashreplace")
        write_bytes(path, head + begin + evidence + end + rest.rpartition(end)[2])


def _evidence(run: StoredRun, lessons: Lessons, blocked: Collection[Tags]) -> list[str]:
    last, leader = run.iterations[-1], run.leader
    blocks = evidence(last, run.evaluation(last))
    profile = run.evaluation(leader or last).profile
    if leader is not None and leader != last:
        start = f"Start from iteration {leader.iteration}, {code(f'../{leader.kernel_path}')}."
        blocks += ["## The fastest so far", start]
        blocks += section(f"Diagnosis of iteration {leader.iteration}", describe(profile))
    names = dict.fromkeys(change.entry for change in wording.open_changes(profile, blocked))
    entries = [all_entries()[name] for name in names if name in all_entries()][:_ENTRIES_SHOWN]
    advice = bullets(
        f"**{each.title}** (tag `{each.tag}`). {each.applies} "
        f"Example and risks: `kernopt docs {each.name}`. <{each.url}>"
        for each in entries
    )
    nothing = (
        "No profile points to an entry. Run with `--ncu`, or search with `kernopt docs WORDS`."
    )
    return [
        *blocks,
        *("## Knowledge base", advice or nothing),
        *("## This run", history(run, _ITERATIONS_SHOWN)),
        *memory_sections(lessons),
    ]


def _cut(block: str) -> str:
    if len(block) <= _MAX_EVIDENCE:
        return block
    closing_fence = block.rpartition("\n")[2] if block.startswith("```") else ""
    return f"{block[:_MAX_EVIDENCE]}\n[cut; iteration_summary.md has the rest]\n{closing_fence}"
