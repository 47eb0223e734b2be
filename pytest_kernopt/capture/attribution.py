"""Shares a trace's device time among the modules and the ops that caused it.

A backward pass counts for the forward op, and the modules, whose node it runs.
"""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pytest_kernopt.backends.torch.spans import Span

# A row is a module's range, by its name, or an op with its shapes and dtypes.
Key = tuple[str, tuple[tuple[int, ...], ...], tuple[str, ...]]

RANGE = "kernopt:"


@dataclass
class Totals:
    """What adds up for one row."""

    calls: int = 0
    time_us: float = 0.0
    backward_us: float = 0.0

    def __post_init__(self) -> None:
        self.flops = collections.Counter[str]()


class _Owners(NamedTuple):
    ranges: frozenset[Key] = frozenset()
    op: Key | None = None
    is_backward: bool = False

    @property
    def keys(self) -> Iterable[Key]:
        return (*self.ranges, self.op) if self.op else self.ranges


class _Open(NamedTuple):
    span: Span
    owners: _Owners


def attribute(spans: Iterable[Span], on_gpu: bool) -> tuple[dict[Key, Totals], float]:
    """Return each row's totals, and the whole time. On the CPU that is the spans' own time."""
    tally = _Tally(on_gpu)
    for span in sorted(spans, key=lambda span: (span.start_ns, -span.end_ns)):
        tally.add(span)
    return tally.rows, tally.total_us


class _Tally:
    def __init__(self, on_gpu: bool) -> None:
        self.rows: dict[Key, Totals] = collections.defaultdict(Totals)
        self.total_us = 0.0
        self._on_gpu = on_gpu
        self._stacks: dict[int, list[_Open]] = collections.defaultdict(list)
        self._nodes: dict[tuple[int, int], _Owners] = {}

    def add(self, span: Span) -> None:
        for stack in self._stacks.values():
            while stack and stack[-1].span.end_ns <= span.start_ns:
                stack.pop()
        if span.kind == "kernel":
            self._add_kernel(span)
        elif span.kind != "range" or span.name.startswith(RANGE):
            stack = self._stacks[span.thread]
            owners = self._owners(span, stack[-1].owners if stack else _Owners())
            if not self._on_gpu:
                self._count(owners, span.time_us)
                if stack:
                    self._count(stack[-1].owners, -span.time_us)
            for key in owners.keys if span.flops else ():
                self.rows[key].flops[span.dtypes[0] if span.dtypes else ""] += span.flops
            stack.append(_Open(span, owners))

    def _add_kernel(self, kernel: Span) -> None:
        """Give a kernel to the span that began last before its launch, on whatever thread."""
        innermost = (stack[-1] for stack in self._stacks.values() if stack)
        latest = max(innermost, key=lambda one: one.span.start_ns, default=None)
        owners = latest.owners if latest else _Owners()
        if owners.op is None:  # No op launched it, as with a Triton kernel.
            owners = owners._replace(op=(kernel.name, (), ()))
            self.rows[kernel.name, (), ()].calls += 1
        self._count(owners, kernel.time_us)

    def _owners(self, span: Span, outer: _Owners) -> _Owners:
        key: Key = span.name, span.shapes, span.dtypes
        if span.kind == "backward":
            return self._nodes.get(span.node, outer)._replace(is_backward=True)
        owners = outer
        if span.kind == "range":
            self.rows[key].calls += key not in outer.ranges
            owners = outer._replace(ranges=outer.ranges | {key})
        elif outer.op is None:
            self.rows[key].calls += 1
            owners = outer._replace(op=key)
        # Ops that make no node show the next one's number, so the last to show it has made it.
        if span.node[1] >= 0 and not outer.is_backward:
            self._nodes[span.node] = owners
        return owners

    def _count(self, owners: _Owners, time_us: float) -> None:
        self.total_us += time_us
        for key in owners.keys:
            self.rows[key].time_us += time_us
            self.rows[key].backward_us += time_us if owners.is_backward else 0
