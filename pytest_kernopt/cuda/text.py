"""C++ source as text, without the parts that the compiler ignores."""

from __future__ import annotations

import codecs
import re

_COMMENT_OR_LITERAL = re.compile(
    r"""
    (?P<comment> //[^\n]* | /\*.*?(?:\*/|\Z) )
    | (?P<raw> R"(?P<tag>[^\s()\\]{0,16})\(.*?(?:\)(?P=tag)"|\Z) )
    | "(?:\\.|[^"\\\n])*"?
    | '(?:\\.[^'\n]{0,8}|[^'\\\n])'
    """,
    re.VERBOSE | re.DOTALL,
)
_CONDITIONAL = re.compile(r"\s*#\s*(if|el|endif)\w*\s*(.*)")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)', re.MULTILINE)


def as_utf8(content: bytes) -> bytes:
    """Other encodings that agree with ASCII are left as they are, since nvcc takes them."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "replace").encode()
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def code_of(content: bytes) -> str:
    """The text with no comments, raw strings, `#if 0` blocks or continued lines."""
    text = as_utf8(content).decode("utf-8", "surrogateescape").replace("\\\n", "")
    text = _COMMENT_OR_LITERAL.sub(lambda m: " " if m["comment"] or m["raw"] else m[0], text)
    kept = []
    switched_off: list[bool] = []
    for line in text.split("\n"):
        if (directive := _CONDITIONAL.match(line)) is None:
            kept += [line] * (True not in switched_off)
        elif directive[1] == "if":
            switched_off.append(directive[2].strip() == "0")
        else:
            switched_off[-1:] = [False] if directive[1] == "el" else []
    return "\n".join(kept)


def includes(code: str) -> list[tuple[str, bool]]:
    """Each included name, and whether it is in quotes."""
    return [(quoted or angled, bool(quoted)) for quoted, angled in _INCLUDE.findall(code)]
