"""What to try for a finding, from reference/advice.yml."""

from __future__ import annotations

import functools

import yaml

from pytest_kernopt.core.profiles import Change
from pytest_kernopt.profiling.advice.entries import REFERENCE, all_entries, folders_for


def changes_for(finding: str, kind: str, backend: str) -> tuple[Change, ...]:
    folders = folders_for(backend)
    keys = [(folder, key) for key in (f"{finding}/{kind}", finding) for folder in folders]
    advice = next(table()[folder][key] for folder, key in keys if key in table()[folder])
    return tuple(Change(tag, text, _entry(tag, folders)) for tag, text in advice.items())


def entries_for(finding: str, backend: str) -> list[str]:
    """For all of its kinds, the general one first. Empty if there is no such finding."""
    keys = (key.partition("/") for folder in folders_for(backend) for key in table()[folder])
    kinds = sorted({kind for id, _, kind in keys if id == finding})
    return [change.entry for kind in kinds for change in changes_for(finding, kind, backend)]


@functools.cache
def table() -> dict[str, dict[str, dict[str, str]]]:
    return dict(yaml.safe_load((REFERENCE / "advice.yml").read_bytes()))


def _entry(tag: str, folders: tuple[str, ...]) -> str:
    return next(name for folder in folders if (name := f"{folder}/{tag}") in all_entries())
