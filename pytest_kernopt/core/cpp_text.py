"""C++ source as text, without the parts that the compiler ignores."""

import re

import webencodings

from pytest_kernopt.core.errors import SetupError

_COMMENT_OR_LITERAL = re.compile(
    r"""
    (?P<ignored> //[^\n]* | /\*.*?(?:\*/|\Z) | R"(?P<tag>[^\s()\\]{0,16})\(.*?(?:\)(?P=tag)"|\Z) )
    | "(?:\\.|[^"\\\n])*"?
    | '(?:\\.[^'\n]{0,8}|[^'\\\n])'
    """,
    re.VERBOSE | re.DOTALL,
)
# In Shift-JIS, GBK and Big5 a character can end in the byte of a backslash, as 能 does. At the
# end of a comment, that would make the next line part of it.
_FALSE_CONTINUATION = re.compile(rb"(?<=[\x81-\xfe])\\([ \t\r]*)$", re.MULTILINE)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_CONDITIONAL = re.compile(r"\s*#\s*(if|el|endif)\w*\s*(.*)")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)', re.MULTILINE)


def decode(content: bytes) -> tuple[str, str]:
    """Return a source's text and the name of its encoding. Bytes that are not UTF-8 are kept."""
    try:
        text, encoding = webencodings.decode(content, "utf-8", "surrogateescape")
    except UnicodeDecodeError:
        raise SetupError("a source file is UTF-16 that is cut short. Save it as UTF-8.") from None
    return text, encoding.name


def as_utf8(content: bytes) -> bytes:
    """Return the source as nvcc should get it, from any encoding that agrees with ASCII."""
    text = re.sub(r"\r\n?", "\n", decode(content)[0])
    encoded = text.encode("utf-8", "surrogateescape")
    return _FALSE_CONTINUATION.sub(rb"\1", encoded) if _NOT_UTF8.search(text) else encoded


def would_be_misread(content: bytes) -> bool:
    """Return whether nvcc would misread a file that it gets as it is, such as a header."""
    text, encoding = decode(content)
    is_continued = _NOT_UTF8.search(text) and _FALSE_CONTINUATION.search(content)
    return encoding != "utf-8" or bool(is_continued)


def code_of(content: bytes) -> str:
    """Return the text with no comments, raw strings, `#if 0` blocks or continued lines."""
    text = decode(as_utf8(content))[0].replace("\\\n", "")
    text = _COMMENT_OR_LITERAL.sub(lambda match: " " if match["ignored"] else match[0], text)
    kept = []
    switched_off: list[bool] = []
    for line in text.split("\n"):
        if (directive := _CONDITIONAL.match(line)) is None:
            if not any(switched_off):
                kept.append(line)
        elif directive[1] == "if":
            switched_off.append(directive[2].strip() == "0")
        elif directive[1] == "el":
            switched_off[-1:] = [False]
        else:
            del switched_off[-1:]
    return "\n".join(kept)


def includes(code: str) -> list[tuple[str, bool]]:
    """Return each included name, and whether it is in quotes."""
    return [(quoted or angled, bool(quoted)) for quoted, angled in _INCLUDE.findall(code)]
