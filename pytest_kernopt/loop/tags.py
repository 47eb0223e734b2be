"""Strategy tags, from the command line or from a proposal."""

from __future__ import annotations

import re
import unicodedata
from pathlib import Path

from pytest_kernopt.problems.sources import read_text

HEADING = "## Strategy tags"
_MAX_PROPOSAL_BYTES = 1 << 20
_BULLET = re.compile(r"\s*(?:[-*+]|\d+[.)])\s+(.*)")


def parse_tags(text: str) -> tuple[str, ...]:
    """Comma-separated tags, in one spelling and order so that a strategy is known again."""
    parts = re.split("[,、]", unicodedata.normalize("NFKC", text).casefold())
    return tuple(sorted({"_".join(part.replace("`", "").split()) for part in parts} - {""}))


def proposal_tags(proposal: Path) -> tuple[str, ...]:
    """The bullets under the proposal's last `## Strategy tags`."""
    if not proposal.is_file():
        return ()
    bullets: list[str] = []
    inside = False
    for line in read_text(proposal, _MAX_PROPOSAL_BYTES).splitlines():
        if re.match(r"##?\s", line):
            inside = line.casefold().rstrip(" \t:").split() == HEADING.casefold().split()
            bullets = [] if inside else bullets
        elif inside and (bullet := _BULLET.fullmatch(line)):
            bullets.append(bullet[1])
    return parse_tags(",".join(bullets))
