"""optimization_proposal.md: our evidence between two markers, then the user's plan."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from pytest_kernopt.core.files import write_bytes
from pytest_kernopt.core.markdown import bullets, code, document, section
from pytest_kernopt.core.reading import read_limited
from pytest_kernopt.profiling.advice.entries import all_entries
from pytest_kernopt.profiling.diagnosis.text import describe
from pytest_kernopt.runs.history import summaries, wording
from pytest_kernopt.runs.history.memory import Lessons
from pytest_kernopt.runs.history.records import Tags
from pytest_kernopt.runs.history.stored import StoredRun
from pytest_kernopt.runs.history.tags import HEADING, MAX_PROPOSAL_BYTES

_BEGIN = "<!-- Evidence. kernopt rewrites this part when a version is measured again. -->"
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
    HEADING,
    "<!-- One bullet per idea in the next version, such as: - wider_loads -->",
)


def write(path: Path, run: StoredRun, lessons: Lessons, blocked: Collection[Tags]) -> None:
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
    blocks = summaries.evidence(last, run.evaluation(last))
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
        *("## This run", summaries.history(run, _ITERATIONS_SHOWN)),
        *summaries.memory_sections(lessons),
    ]


def _cut(block: str) -> str:
    if len(block) <= _MAX_EVIDENCE:
        return block
    closing_fence = block.rpartition("\n")[2] if block.startswith("```") else ""
    return f"{block[:_MAX_EVIDENCE]}\n[cut; iteration_summary.md has the rest]\n{closing_fence}"
