"""Launches that are one kernel doing the same thing, taken together."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pytest_kernopt.core.profiles import KernelProfile


class Group(NamedTuple):
    longest: KernelProfile
    launches: int
    duration_us: float | None
    time_share: float | None


def longest_first(kernels: Iterable[KernelProfile]) -> list[Group]:
    alike: dict[tuple[str, str], list[KernelProfile]] = {}
    for kernel in kernels:
        alike.setdefault((kernel.name, kernel.bottleneck), []).append(kernel)
    return sorted(map(group, alike.values()), key=lambda each: -(each.duration_us or 0))


def group(kernels: list[KernelProfile]) -> Group:
    return Group(
        longest=max(kernels, key=lambda kernel: kernel.duration_us or 0),
        launches=len(kernels),
        duration_us=total(kernel.duration_us for kernel in kernels),
        time_share=total(kernel.time_share for kernel in kernels),
    )


def total(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return sum(known) if known else None
