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
_UTF_16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# In Shift-JIS, GBK and Big5 a character can end in the byte of a backslash, as 能 does. At the
# end of a comment, that would make the next line part of it.
_FALSE_CONTINUATION = re.compile(rb"(?<=[\x81-\xfe])\\([ \t\r]*)$", re.MULTILINE)
_CONDITIONAL = re.compile(r"\s*#\s*(if|el|endif)\w*\s*(.*)")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)', re.MULTILINE)


def as_utf8(content: bytes) -> bytes:
    """Other encodings that agree with ASCII are left as they are, since nvcc takes them."""
    if content.startswith(_UTF_16):
        content = content.decode("utf-16", "replace").encode()
    content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content if _is_utf8(content) else _FALSE_CONTINUATION.sub(rb"\1", content)


def would_be_misread(content: bytes) -> bool:
    is_continued = not _is_utf8(content) and _FALSE_CONTINUATION.search(content) is not None
    return is_continued or content.startswith(_UTF_16)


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


def _is_utf8(content: bytes) -> bool:
    return content.decode("utf-8", "ignore").encode() == content
