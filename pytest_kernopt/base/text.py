"""Text that comes from a report or from the web, made safe to print."""

from __future__ import annotations


def one_line(text: str, max_length: int) -> str:
    """Without line breaks or the control characters that would steer a terminal."""
    words = "".join(each if each.isprintable() else " " for each in text).split()
    line = " ".join(words)
    return line if len(line) <= max_length else line[: max_length - 3] + "..."
