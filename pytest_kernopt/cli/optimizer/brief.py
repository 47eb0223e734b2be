"""What an agent is told at each step."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_kernopt.core.markdown import block, bullets, code, document, section
from pytest_kernopt.core.reading import read_text
from pytest_kernopt.core.sources import read_source
from pytest_kernopt.runs.history.tags import HEADING, MAX_PROPOSAL_BYTES
from pytest_kernopt.runs.history.web_log import MAX_SEARCHES

_MAX_QUOTED = 20_000


def brief(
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
        f"reason. Under `{HEADING}`, name the idea in a bullet such as `- wider_loads`.",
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
        text = read_source(path).decode("utf-8", "replace")
        cut = ["[cut]"] * (len(text) > _MAX_QUOTED)
        blocks += [code(path), block([text[:_MAX_QUOTED].rstrip(), *cut])]
    return document(*blocks, read_text(proposal, MAX_PROPOSAL_BYTES).rstrip())
