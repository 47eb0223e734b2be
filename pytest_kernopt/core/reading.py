"""Reading a user's file, up to a limit."""

from __future__ import annotations

import codecs
from pathlib import Path

from pytest_kernopt.core.errors import SetupError


def read_limited(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if len(content) > max_bytes:
        raise SetupError(
            f"{path} is over the limit of {max_bytes >> 20} MiB. Is it the right file?"
        )
    return content


def read_text(path: Path, max_bytes: int) -> str:
    """UTF-8, or UTF-16 with its mark, as PowerShell saves."""
    content = read_limited(path, max_bytes)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
