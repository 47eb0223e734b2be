"""Reads the strategy tags of a proposal: the bullets under its last `## Strategy tags`."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token

from pytest_kernopt.core.files import read_text
from pytest_kernopt.core.text import one_line
from pytest_kernopt.runs.history.records import MAX_PROPOSAL_BYTES, TAGS_HEADING, Tags, parse_tags

_TITLE = TAGS_HEADING.lstrip("# ").casefold()
# A bullet's own text lies inside its list, its item and its paragraph.
_BULLET_LEVEL = 3
_MAX_BULLET, _MAX_QUOTE = 8000, 60
_HTML_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_BOX = re.compile(r"\[([ xX])\]\s+")
_TRAILING_COMMENT = re.compile(r"\s(?:#|//)(?:\s.*)?$")
_EXPLANATION = re.compile(r":\s|\uff1a|\s(?:--?|\u2013|\u2014|->|=>)\s|\s\(")
# In these, what follows a name is its value, as in `block: 128, warps (4)`.
_SETTING = re.compile(r"[^\s:(]+(?::\s+\S*\d\S*|\s+\(\S*\d\S*\))?")


class ProposalTags(NamedTuple):
    """A proposal's tags, and a note if a line under their heading gave none."""

    tags: Tags
    note: str | None = None


def proposal_tags(proposal: Path) -> ProposalTags:
    if not proposal.is_file():
        return ProposalTags(())
    # Only the section's own lines need their inline markup parsed.
    tokens = MarkdownIt().disable("inline").parse(read_text(proposal, MAX_PROPOSAL_BYTES))
    own, in_subsections = _section(tokens)
    bullets: list[str] = []
    left_out: list[str] = []
    for index, token in enumerate(own):
        lines = _lines(token)
        if token.level == _BULLET_LEVEL and lines and own[index - 2].type == "list_item_open":
            bullets.append(lines.pop(0))
        left_out += lines
    has_ticks = any((box := _BOX.match(bullet)) and box[1] != " " for bullet in bullets)
    names = []
    for bullet in bullets:
        box = _BOX.match(bullet)
        is_chosen = not (has_ticks and box and box[1] == " ")
        if is_chosen and (name := _name_in(bullet[box.end() if box else 0 :])):
            names.append(name)
        else:
            left_out.append(bullet)
    if not names:
        left_out += (line for token in in_subsections for line in _lines(token))
    return ProposalTags(parse_tags(",".join(names)), _note(left_out))


def _section(tokens: Sequence[Token]) -> tuple[Sequence[Token], Sequence[Token]]:
    """Return the tokens up to the section's next heading, and then those of its subsections."""
    headings = [n for n, one in enumerate(tokens) if one.type == "heading_open" and not one.level]
    titles = {n: " ".join(tokens[n + 1].content.casefold().strip("*_: ").split()) for n in headings}
    if (start := max((n for n in headings if titles[n] == _TITLE), default=None)) is None:
        return (), ()
    later = [n for n in headings if n > start]
    end = next((n for n in later if tokens[n].tag <= tokens[start].tag), len(tokens))
    first = min([*later, end])
    return tokens[start + 3 : first], tokens[first:end]


def _lines(token: Token) -> list[str]:
    return list(filter(None, map(str.strip, _HTML_COMMENT.sub("", token.content).splitlines())))


def _name_in(bullet: str) -> str:
    """Return a bullet's tags as text, without their markup and their explanation."""
    (inline,) = MarkdownIt().enable("strikethrough").parseInline(bullet[:_MAX_BULLET])
    text = _TRAILING_COMMENT.sub("", "".join(_plain(inline.children or []))).strip()
    if all(_SETTING.fullmatch(part.strip()) for part in text.split(",")):
        return text
    return _EXPLANATION.split(text, maxsplit=1)[0].rstrip(":")


def _plain(tokens: Sequence[Token]) -> Iterator[str]:
    is_struck = is_product = False
    for before, token in itertools.pairwise([Token("text", "", 0), *tokens]):
        if token.type in ("s_open", "s_close"):
            is_struck = token.type == "s_open"
        elif token.type in ("em_open", "em_close"):
            # The stars of 64*64*2 are no emphasis.
            is_product = before.content[-1:].isalnum() if token.nesting > 0 else is_product
            yield token.markup if is_product else ""
        elif not is_struck:
            yield token.content


def _note(left_out: Sequence[str]) -> str | None:
    if not left_out:
        return None
    more = f" and {len(left_out) - 1} more" if len(left_out) > 1 else ""
    return (
        f"note: under the proposal's {TAGS_HEADING}, {one_line(left_out[0], _MAX_QUOTE)!r}{more} "
        "gave no tag. Only the first line of a top-level bullet does"
    )
