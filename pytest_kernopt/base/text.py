"""Making names, and text from a report or the web, fit to print."""

from __future__ import annotations

_NAME_WIDTH = 40


def one_line(text: str, max_length: int) -> str:
    return short(" ".join(printable(text).split()), max_length)


def printable(text: str) -> str:
    """Without line breaks or the control characters that would steer a terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def short(text: str, width: int = _NAME_WIDTH) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
