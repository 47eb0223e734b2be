"""How many warps of a launch an SM can hold, worked out with no counters."""

from __future__ import annotations

import math
from typing import NamedTuple

_WARP, _SCHEDULERS = 32, 4
# Registers go to a warp, and shared memory to a block, in these steps.
_REGISTER_STEP, _SHARED_STEP = 256, 128


class SmLimits(NamedTuple):
    sms: int
    threads: int
    blocks: int
    registers: int
    shared_bytes: int
    reserved_shared_bytes: int


def max_occupancy(
    limits: SmLimits, blocks: int, threads: int, registers: int, shared_bytes: int
) -> tuple[float, str]:
    """In percent, and what sets it."""
    warps, most_warps = math.ceil(threads / _WARP), limits.threads // _WARP
    per_warp = _round_up(registers * _WARP, _REGISTER_STEP)
    per_block = _round_up(shared_bytes + limits.reserved_shared_bytes, _SHARED_STEP)
    blocks_per_sm = {
        "block size": min(most_warps // warps, limits.blocks),
        "registers": limits.registers // _SCHEDULERS // per_warp * _SCHEDULERS // warps,
        "shared memory": limits.shared_bytes // per_block,
        "grid": blocks / limits.sms,
    }
    limit = min(blocks_per_sm, key=blocks_per_sm.__getitem__)
    percent = 100 * blocks_per_sm[limit] * warps / most_warps
    return percent, "nothing" if percent >= 100 else limit


def _round_up(value: int, step: int) -> int:
    return max(1, math.ceil(value / step)) * step
