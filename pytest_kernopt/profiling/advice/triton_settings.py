"""Works out a Triton kernel's next block, `num_warps` and `num_stages` from those that it has.

Each setting that it names fits in shared memory, and leaves a thread no more than it can hold.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_kernopt.core.records import Tile, TritonCode
from pytest_kernopt.profiling.advice.code import Code
from pytest_kernopt.profiling.ncu import metrics as m

# A step is a strategy's tag, and the advice.
Step = tuple[str, str]

_WARP = 32
# Above these a thread spills: the sums of products, or the values of a block with their copies.
_MOST_SUMS, _MOST_VALUES = 128, 64
# A thread has 255 registers, and a larger tile's addresses take some of them.
_MOST_REGISTERS = 220
_GOOD_VALUES, _GOOD_BYTES, _MOST_WARPS = 32, 32, 32
_GOOD_BYTES_IN_A_LOOP = 128
_STAGES, _PRODUCT_WARPS = 3, 8
# A tile's rows should be as long as one line of the cache.
_LINE_BYTES = 128
# This is what every GPU from Turing on gives a block, for a report that does not say.
_LEAST_SHARED_BYTES = 64 << 10

_TOO_FEW_PROGRAMS = ("small_grid", "load_imbalance")
_WANT_MORE_A_THREAD = {
    *("memory_latency", "instruction_latency", "barrier_stalls", "low_occupancy"),
    *("dram_bound", "cache_bound", "compute_bound", "atomic_contention"),
}
_WANT_A_BETTER_PIPELINE = _WANT_MORE_A_THREAD - {"atomic_contention"} | {"bank_conflicts"}


def next_settings(finding: str, code: Code) -> list[Step]:
    """Return the changes of settings that answer a finding, best first."""
    triton, launch = code.triton, code.launch
    blocks, sms = launch.get(m.BLOCKS), launch.get(m.SMS)
    if triton is None or not blocks or not sms:
        return []
    if triton.products:
        shared = launch.get(m.MOST_SHARED_BYTES) or _LEAST_SHARED_BYTES
        registers = launch.get(m.REGISTERS) or math.inf
        return list(_Product(triton, code.traits, blocks / sms, shared, registers).steps(finding))
    if triton.largest_load:
        return list(_Block(triton, triton.largest_load, blocks / sms).steps(finding))
    return []


@dataclass
class _Product:
    """A kernel with tl.dot. One with several, as attention is, holds all of their sums."""

    triton: TritonCode
    traits: frozenset[str]
    programs_per_sm: float
    shared_bytes: float
    registers: float

    def __post_init__(self) -> None:
        self._first, *self._later = self.triton.products
        self._rows, self._columns, self._depth = self._first.sides

    def steps(self, finding: str) -> Iterator[Step]:
        warps, stages = self.triton.num_warps, self.triton.num_stages
        rows, columns = self._rows, self._columns
        is_crowded = self._sums(rows, columns) > _MOST_SUMS * _WARP * warps
        if finding == "local_memory" or (is_crowded and "spills" in self.traits):
            each = f"each thread holds {self._sums(rows, columns) // (_WARP * warps)} sums"
            if warps < _PRODUCT_WARPS and self._sums(rows, columns) <= _MOST_SUMS * _WARP * 8:
                yield "num_warps", f"num_warps is {warps}, so {each}: try {_PRODUCT_WARPS}"
            else:
                yield from self._smaller_tile(f", so {each}")
        elif finding in _TOO_FEW_PROGRAMS and max(rows, columns) >= 128:
            yield from self._smaller_tile(", which makes few programs")
        elif finding in _WANT_A_BETTER_PIPELINE:
            # A product that DRAM limits has few rows or columns, which a larger tile would pad.
            can_grow = finding != "dram_bound"
            if can_grow and rows * columns < 64 * 64:
                yield from self._larger_tile(128, 64 if self._later else 128, stages)
            if "load_in_loop" in self.traits and stages < _STAGES:
                yield from self._more_stages()
            elif can_grow:
                # The widest tile pays where the tensor cores read it straight from shared memory.
                is_direct = "has_tma" in self.traits and self._first.element_bytes <= 2
                wide = 256 if is_direct and columns >= 128 and not self._later else 128
                yield from self._larger_tile(128, wide, stages)

    def _more_stages(self) -> Iterator[Step]:
        now = self.triton.num_stages
        fitting = (
            n
            for n in range(_STAGES, now, -1)
            if self._fits(self._rows, self._columns, self._depth, n)
        )
        if "has_async_copy" in self.traits and (stages := next(fitting, None)):
            yield "num_stages", f"num_stages is {now}: try {stages}, so that loads overlap tl.dot"

    def _larger_tile(self, rows: int, columns: int, stages: int) -> Iterator[Step]:
        rows, columns = max(rows, self._rows), max(columns, self._columns)
        depth = self._depth
        if not self._later:  # In attention it is the head's width.
            depth = max(depth, _LINE_BYTES // self._first.element_bytes)
        growth = rows / self._rows * (1 if self._later else columns / self._columns)
        is_larger = (rows, columns, depth) != self._first.sides
        sums = self._sums(rows, columns) / (_WARP * _PRODUCT_WARPS)
        more = sums - self._sums(self._rows, self._columns) / (_WARP * self.triton.num_warps)
        words = 2 if self._first.element_bytes == 8 else 1
        holds = sums <= _MOST_SUMS and self.registers + words * more <= _MOST_REGISTERS
        if (
            is_larger
            and holds
            and self.programs_per_sm >= growth
            and self._fits(rows, columns, depth, stages)
        ):
            warps = "" if self.triton.num_warps == _PRODUCT_WARPS else ", with num_warps=8"
            yield "block_size", f"{self._tile_is()}: try {self._tile(rows, columns, depth)}{warps}"

    def _smaller_tile(self, why: str) -> Iterator[Step]:
        rows, columns = self._rows, self._columns
        # In attention, only the rows set the number of programs and the sums that are kept.
        rows, columns = (
            (rows // 2, columns) if self._later or rows > columns else (rows, columns // 2)
        )
        if min(rows, columns) >= 16:
            yield (
                "block_size",
                f"{self._tile_is()}{why}: try {self._tile(rows, columns, self._depth)}",
            )

    def _sums(self, rows: int, columns: int) -> int:
        return rows * (columns + sum(tile.sides[1] for tile in self._later))

    def _fits(self, rows: int, columns: int, depth: int, stages: int) -> bool:
        # In attention the left operand is loaded once, and the later products' depth is `columns`.
        right = columns * (depth + sum(tile.sides[1] for tile in self._later))
        elements = stages * right + rows * depth * (1 if self._later else stages)
        return elements * self._first.element_bytes <= self.shared_bytes

    def _tile_is(self) -> str:
        which = "its first tl.dot's" if self._later else "tl.dot's"
        return f"{which} tile is {self._tile(*self._first.sides)}"

    def _tile(self, rows: int, columns: int, depth: int) -> str:
        return f"{rows} by {columns}" if self._later else f"{rows} by {columns}, {depth} deep"


@dataclass
class _Block:
    """A kernel with no tl.dot, which is judged by the largest block that it loads."""

    triton: TritonCode
    block: Tile
    programs_per_sm: float

    def steps(self, finding: str) -> Iterator[Step]:
        warps, sides, size = self.triton.num_warps, self.block.sides, math.prod(self.block.sides)
        values = size / (_WARP * warps)
        is_heavy = finding in ("local_memory", "low_occupancy") and values > _GOOD_VALUES
        if is_heavy or (values > _MOST_VALUES and finding in _WANT_MORE_A_THREAD):
            needed = size // (_WARP * _GOOD_VALUES)
            if needed <= _MOST_WARPS:
                yield (
                    "num_warps",
                    f"num_warps is {warps}, so a thread holds {values:.0f} values: try {needed}",
                )
            else:
                yield (
                    "block_size",
                    f"{self._name(-1)} is {sides[-1]}, more than an SM holds: "
                    "loop over blocks of 4096",
                )
        elif finding in _TOO_FEW_PROGRAMS and len(sides) > 1 and sides[0] > 1:
            rows = max(1, _power_of_two(sides[0] * self.programs_per_sm / 8))
            if rows < sides[0]:
                wider = size // rows
                yield (
                    "block_size",
                    (
                        f"its block is {' by '.join(map(str, sides))}, which makes few programs: "
                        f"try {rows} by {wider}, if the rows are that long"
                    ),
                )
        elif finding in _WANT_MORE_A_THREAD:
            yield from self._more_a_thread(values * self.block.element_bytes)

    def _more_a_thread(self, own_bytes: float) -> Iterator[Step]:
        constructs, warps, side = (
            self.triton.constructs,
            self.triton.num_warps,
            self.block.sides[-1],
        )
        # Each step of a loop waits for its loads, and no other program's start hides that.
        wanted_bytes = _GOOD_BYTES_IN_A_LOOP if "load_in_loop" in constructs else _GOOD_BYTES
        if own_bytes >= wanted_bytes:
            return
        factor = min(
            _power_of_two(wanted_bytes / own_bytes),
            _power_of_two(_GOOD_VALUES * self.block.element_bytes / own_bytes),
        )
        # Where a block has fewer values than threads, several threads load the same one.
        has = f"so a thread loads {max(own_bytes, self.block.element_bytes):g} bytes at a time"
        # With a reduction and no loop, the block is most likely a whole row, which cannot grow.
        is_whole_row = "reduction" in constructs and not {"loop", "atomic"} & {*constructs}
        if is_whole_row and warps > 1:
            yield "num_warps", f"num_warps is {warps}, {has}: try {max(1, warps // factor)}"
        elif is_whole_row:
            yield "block_size", f"{self._name(-1)} is {side}, {has}: give a program {factor} rows"
        else:
            if "loop" not in constructs:  # The grid shrinks, and must still fill the SMs.
                factor = min(factor, _power_of_two(self.programs_per_sm / 2))
            if factor > 1:
                most = (
                    ", or the loop's whole length if that is less" if "loop" in constructs else ""
                )
                yield "block_size", f"{self._name(-1)} is {side}, {has}: try {side * factor}{most}"

    def _name(self, axis: int) -> str:
        """Return the constant that sets a side of the block, if only one has that value."""
        names = [
            name for name, value in self.triton.constants.items() if value == self.block.sides[axis]
        ]
        return names[0] if len(names) == 1 else "its block's width"


def _power_of_two(most: float) -> int:
    """Return the largest power of two up to `most`, and at least 1."""
    return 1 << max(0, int(most).bit_length() - 1)
