"""Paths as the user typed them."""

from __future__ import annotations

import os
from pathlib import Path


def typed_path(text: str, base: Path) -> Path:
    """Absolute, with `~` expanded and its links kept."""
    return Path(os.path.abspath(base / os.path.expanduser(text)))
