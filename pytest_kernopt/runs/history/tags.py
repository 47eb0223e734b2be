"""Strategy tags, from the command line or from a proposal."""

from __future__ import annotations

import re
import unicodedata
from pathlib import Path

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.reading import read_text

HEADING = "## Strategy tags"
MAX_PROPOSAL_BYTES = 4 << 20
MAX_TAGS, _MAX_TAG_LENGTH = 32, 200
_BULLET = re.compile(r"\s*(?:[-*+]|\d+[.)])\s+(.*)")


def parse_tags(text: str) -> tuple[str, ...]:
    """Comma-separated tags, in one spelling and order so that a strategy is known again."""
    # Control characters would steer a terminal.
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", unicodedata.normalize("NFKC", text).casefold())
    tags = {"_".join(part.replace("`", "").split()) for part in re.split("[,、]", text)} - {""}
    if len(tags) > MAX_TAGS or any(len(tag) > _MAX_TAG_LENGTH for tag in tags):
        raise SetupError(
            f"a strategy has at most {MAX_TAGS} tags of {_MAX_TAG_LENGTH} characters. Name each "
            f"idea in a word or two, in --kernopt-tags or under the proposal's {HEADING}."
        )
    return tuple(sorted(tags))


def proposal_tags(proposal: Path) -> tuple[str, ...]:
    """The bullets under the proposal's last `## Strategy tags`."""
    if not proposal.is_file():
        return ()
    bullets: list[str] = []
    inside = False
    for line in read_text(proposal, MAX_PROPOSAL_BYTES).splitlines():
        if re.match(r"##?\s", line):
            inside = line.casefold().rstrip(" \t:").split() == HEADING.casefold().split()
            bullets = [] if inside else bullets
        elif inside and (bullet := _BULLET.fullmatch(line)):
            bullets.append(bullet[1])
    return parse_tags(",".join(bullets))
