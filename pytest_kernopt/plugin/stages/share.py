"""What one controller has found out after its tests, and putting several controllers' together."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_kernopt.core.profiles import KernelProfile
from pytest_kernopt.core.settings import Rival
from pytest_kernopt.plugin.stages.plan import Plan
from pytest_kernopt.profiling.report import Preflight
from pytest_kernopt.runs.history.assessment import NoDuel


@dataclass(frozen=True)
class Share:
    preflight: Preflight
    plan: Plan | None
    lacks_counters: bool = False
    # As `identify` gives them. None if it had nothing to time in turns.
    rivals: tuple[str, ...] | None = None
    no_duel: NoDuel | None = None
    # Whether any test got as far as ncu.
    is_profiled: bool = False
    profile: tuple[KernelProfile, ...] = ()


def identify(rivals: Sequence[Rival]) -> tuple[str, ...]:
    return tuple(f"{rival.iteration} {rival.source_hash}" for rival in rivals)


def merged(shares: Sequence[Share]) -> Share:
    doubts = sorted(
        filter(None, (s.no_duel for s in shares)), key=lambda each: not each.casts_doubt
    )
    return dataclasses.replace(
        shares[0],
        lacks_counters=any(share.lacks_counters for share in shares),
        rivals=next((share.rivals for share in shares if share.rivals), None),
        no_duel=next(iter(doubts), None),
        is_profiled=any(share.is_profiled for share in shares),
        profile=tuple(kernel for share in shares for kernel in share.profile),
    )


def add_reports(folder: Path, files: Mapping[str, bytes]) -> None:
    """Texts are joined. ncu's own files cannot be, so a second full.ncu-rep is full_2.ncu-rep."""
    for name, content in files.items():
        path = folder / Path(name).name
        if path.suffix != ".txt":
            taken = sum(1 for _ in folder.glob(f"{path.stem}*{path.suffix}"))
            path = path.with_stem(f"{path.stem}_{taken + 1}") if taken else path
        with path.open("ab") as file:
            file.write(content)
