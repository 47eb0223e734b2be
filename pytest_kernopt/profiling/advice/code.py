"""What a kernel's compiled code has, so that advice names only what is there."""

import functools
import math
import re
from dataclasses import dataclass

from pytest_kernopt.core.records import TritonCode
from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.metrics import Launch

_INSTRUCTIONS = {
    "async_copy": "LDGSTS|UTMALDG|UBLKCP",
    "tma": "UTMALDG|UBLKCP",
    "tensor_cores": r"\w*MMA",
    "mma_sync": "[HIQ]MMA",
    "shuffle": "SHFL|REDUX",
    "shared_memory": "LDS|STS",
    "spills": "LDL|STL",
    "integer_division": r"I2F\S*\.RP",
}
_LOAD = re.compile(r"LDG(STS)?\b")
_BITS = re.compile(r"\.[US]?(8|16|64|128|256)\b")
_HOPPER = 9
_WIDE_BYTES, _FEW_LOADS = 12, 4
_ON_INDICES = "IADD3|VIADD|IMAD|ISETP|LEA|LOP3|MOV|P2R|S2R"
# With more instructions than this to a load, most of them cannot be for its address and its bound.
_MOST_FOR_A_LOAD = 50
# A grid that is cut to a quarter of this many blocks an SM no longer fills the GPU.
_FEW_BLOCKS, _LARGE_BLOCK = 16, 512


@dataclass(frozen=True)
class Code:
    """One launch's code. A report with no source page tells little of it."""

    launch: Launch
    triton: TritonCode | None = None
    # These are what the call as a whole is, such as "attention".
    of_call: frozenset[str] = frozenset()

    @functools.cached_property
    def traits(self) -> frozenset[str]:
        """The words that advice.yml may ask for. Each is there only if it is known to hold."""
        launch = self.launch
        opcodes, major = launch.opcodes, launch.get(m.ARCHITECTURE) or 0
        found = {name for name, pattern in _INSTRUCTIONS.items() if self._count(pattern)}
        known = {
            "hopper": major == _HOPPER,
            "has_tma": major >= _HOPPER,
            "has_async_copy": major >= _HOPPER - 1,
            "wide_loads": (self.load_bytes or 0) >= _WIDE_BYTES,
            "few_loads": 0 < (self.loads_per_thread or 0) < _FEW_LOADS,
            "mostly_addresses": self._is_mostly_addresses(),
            "few_blocks": 0 < (launch.get(m.BLOCKS) or 0) < _FEW_BLOCKS * (launch.get(m.SMS) or 0),
            "large_blocks": (launch.get(m.THREADS) or 0) > _LARGE_BLOCK,
            "known_code": bool(opcodes),
            "known_settings": self.triton is not None,
            "product": bool(self.triton and self.triton.products) or "tensor_cores" in found,
            "fills_shared_memory": self._count("STS") > sum(self._loads.values()) / 2,
            "turns_a_tile": self._turns_a_tile(),
            "strided": self._is_strided(),
            "several_products": bool(self.triton and len(self.triton.products) > 1),
        }
        found |= {name for name, holds in known.items() if holds}
        return frozenset({*found, *self.of_call, *(self.triton.constructs if self.triton else ())})

    @property
    def figures(self) -> dict[str, str]:
        """The figures that advice may quote. Those that are not known are left out."""
        launch = self.launch
        values = {
            "load_bytes": self.load_bytes,
            "loads": self.loads_per_thread,
            "registers": launch.get(m.REGISTERS),
            "threads": launch.get(m.THREADS),
            "blocks": launch.get(m.BLOCKS),
            "enough_blocks": 4 * (launch.get(m.SMS) or 0),
        }
        return {name: f"{math.ceil(round(value, 1)):,}" for name, value in values.items() if value}

    @functools.cached_property
    def load_bytes(self) -> float | None:
        """The mean width of a thread's loads from global memory."""
        widths = {name: _BITS.search(name) for name in self._loads}
        total = sum(
            self._loads[name] * (int(bits[1]) / 8 if bits else 4) for name, bits in widths.items()
        )
        return total / sum(self._loads.values()) if total else None

    @functools.cached_property
    def loads_per_thread(self) -> float | None:
        return sum(self._loads.values()) / self._warps if self._warps and self._loads else None

    @property
    def _warps(self) -> float:
        return (self.launch.get(m.BLOCKS) or 0) * math.ceil((self.launch.get(m.THREADS) or 0) / 32)

    @functools.cached_property
    def _loads(self) -> dict[str, float]:
        return {name: count for name, count in self.launch.opcodes.items() if _LOAD.match(name)}

    def _turns_a_tile(self) -> bool:
        """Return whether shared memory is filled, and read back once after a single barrier."""
        return 0 < self._count("BAR") <= self._warps and self._count("LDS") <= self._count("STS")

    def _is_mostly_addresses(self) -> bool:
        total, loads = sum(self.launch.opcodes.values()), sum(self._loads.values())
        return total / 2 < self._count(_ON_INDICES) < _MOST_FOR_A_LOAD * loads

    def _is_strided(self) -> bool:
        ideal = self.launch.get(m.IDEAL_GLOBAL_SECTORS) or math.inf
        return (self.launch.get(m.GLOBAL_SECTORS) or 0) > 2 * ideal

    def _count(self, pattern: str) -> float:
        opcodes = self.launch.opcodes
        return sum(opcodes[name] for name in opcodes if re.match(rf"({pattern})\b", name))
