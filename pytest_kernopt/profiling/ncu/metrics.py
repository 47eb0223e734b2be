"""The metrics that are read from a report, and the record of a launch that holds their values.

Each metric lists the names that it has in the known versions of ncu and GPUs, best first.
"""

import re
from typing import NamedTuple

import msgspec

from pytest_kernopt.core.records import NcuRule, Record

Metric = tuple[str, ...]

MAX_LAUNCHES = 5000
SECTOR_BYTES = 32

_PEAK = ".avg.pct_of_peak_sustained_elapsed"
NAMES: list[str] = []


def _metric(*names: str) -> Metric:
    NAMES.extend(names)
    return names


def _busy(*counters: str) -> Metric:
    """Return a metric in percent of a unit's peak, over the whole GPU and the whole duration."""
    return _metric(*(counter + _PEAK for counter in counters))


DURATION_NS = _metric("gpu__time_duration.sum")
CYCLES = _metric("gpc__cycles_elapsed.max", "sm__cycles_elapsed.max")
SM_CYCLES = _metric("sm__cycles_active.avg")
BUSIEST_SM_CYCLES = _metric("sm__cycles_active.max")
SMS = _metric("launch__sm_count", "device__attribute_multiprocessor_count")
ARCHITECTURE = _metric("device__attribute_compute_capability_major")
MOST_SHARED_BYTES = _metric("device__attribute_max_shared_memory_per_block_optin")

COMPUTE = _busy("sm__throughput")
MEMORY = _busy("gpu__compute_memory_throughput")
DRAM = _busy("gpu__dram_throughput", "dram__throughput", "dram__cycles_active")
L2 = _busy("lts__throughput")
L1_WHILE_ACTIVE = _metric("l1tex__throughput.avg.pct_of_peak_sustained_active")
L2_HITS = _metric("lts__t_sector_hit_rate.pct")
ISSUE = _busy("sm__issue_active")
FP32 = _busy("sm__pipe_fma_cycles_active")
INTEGER = _busy("sm__pipe_alu_cycles_active")
FP64 = _busy("sm__pipe_fp64_cycles_active")
SPECIAL = _busy("sm__inst_executed_pipe_xu")
# This pipe serves barriers, and constant memory that is indexed by thread.
ADDRESS_PIPE = _busy("sm__inst_executed_pipe_adu")
# The plain metric also counts half-precision FMAs, which some GPUs send down this pipe.
TENSOR_PRODUCTS = _busy(
    "sm__pipe_tensor_type_hmma_hgmma_qgmma_imma_igmma_bmma_bgmma_cycles_active",
    "sm__pipe_tensor_cycles_active_v2",
    "sm__pipe_tensor_cycles_active",
)
# On Ada, ncu collects the first in place of the second.
TENSOR = _busy("sm__pipe_tensor_cycles_active_v2", "sm__pipe_tensor_cycles_active")
# On B200 and its kin, this pipe runs the tcgen05 instructions, waits included.
TCGEN05 = _busy("sm__pipe_tc_cycles_active")
HALVES = _metric(
    "sm__inst_executed_pipe_fma_type_fp16.avg.pct_of_peak_sustained_active",
    "sm__inst_executed_pipe_fp16.avg.pct_of_peak_sustained_active",
)
# Which of these a GPU has depends on its generation.
PIPES = {
    "the FP32 pipe": FP32,
    "the multiplier pipe": _busy("sm__pipe_fmaheavy_cycles_active"),
    "the FP16 pipe": _busy("sm__pipe_fp16_cycles_active", "sm__inst_executed_pipe_fp16"),
    "the integer and logic pipe": INTEGER,
    "the heavy integer pipe": _busy("sm__pipe_aluheavy_cycles_active"),
    "the special-function pipe": SPECIAL,
    "the FP64 pipe": FP64,
}

BLOCKS = _metric("launch__grid_size")
THREADS = _metric("launch__block_size")
WAVES = _metric("launch__waves_per_multiprocessor")
REGISTERS = _metric("launch__registers_per_thread")
SHARED_BYTES = _metric("launch__shared_mem_per_block", "launch__shared_mem_per_block_allocated")
SHARED_PARTS = {
    part: _metric(f"launch__shared_mem_per_block_{part}")
    for part in ("driver", "dynamic", "static")
}
OCCUPANCY = _metric("sm__warps_active.avg.pct_of_peak_sustained_active")
MAX_OCCUPANCY = _metric("sm__maximum_warps_per_active_cycle_pct")
# Shared memory is last, as the driver sets aside only as much as the other limits can use.
BLOCKS_PER_SM = {
    "block_size": _metric("launch__occupancy_limit_blocks"),
    "registers": _metric("launch__occupancy_limit_registers"),
    "shared_memory": _metric("launch__occupancy_limit_shared_mem"),
}

GLOBAL_SECTORS = _metric("memory_l2_theoretical_sectors_global")
IDEAL_GLOBAL_SECTORS = _metric("memory_l2_theoretical_sectors_global_ideal")
LOCAL_LOAD_SECTORS = _metric("l1tex__t_sectors_pipe_lsu_mem_local_op_ld.sum")
LOCAL_STORE_SECTORS = _metric("l1tex__t_sectors_pipe_lsu_mem_local_op_st.sum")
STORED_SECTORS = _metric("l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum")
L2_SECTORS = _metric("lts__t_sectors_srcunit_tex.sum")
DRAM_READ_SECTORS = _metric("dram__sectors_read.sum", "dram__sectors_op_read.sum")
DRAM_WRITE_SECTORS = _metric("dram__sectors_write.sum", "dram__sectors_op_write.sum")
# GB10 and Jetson share the host's memory, and have no DRAM metrics. L2 counts what it fetches.
IS_INTEGRATED = _metric("device__attribute_integrated")
HOST_READ_SECTORS = _metric("lts__d_sectors_fill_sysmem.sum")
SHARED_PASSES = _metric("memory_l1_wavefronts_shared")
IDEAL_SHARED_PASSES = _metric("memory_l1_wavefronts_shared_ideal")
SHARED_ATOMIC_PASSES = _metric("l1tex__data_pipe_lsu_wavefronts_mem_shared_op_atom.sum")
SHARED_ATOMICS = _metric("smsp__inst_executed_op_shared_atom.sum")
L2_ATOMICS = _busy("lts__d_atomic_input_cycles_active")
L2_SLICES = _metric("device__attribute_l2s_count")
L2_CYCLES = _metric("lts__cycles_elapsed.avg")
MEAN_SLICE_SECTORS = _metric("lts__t_sectors.avg")
BUSIEST_SLICE_SECTORS = _metric("lts__t_sectors.max")

INSTRUCTIONS = _metric("smsp__inst_executed.sum")
GLOBAL_LOADS = _metric("smsp__sass_inst_executed_op_global_ld.sum")
SHARED_LOADS = _metric("smsp__sass_inst_executed_op_shared_ld.sum")
LOCAL_LOADS = _metric("smsp__sass_inst_executed_op_local_ld.sum")
LOCAL_STORES = _metric("smsp__sass_inst_executed_op_local_st.sum")
LANES = _metric("smsp__thread_inst_executed_per_inst_executed.ratio")
UNMASKED_LANES = _metric("smsp__thread_inst_executed_pred_on_per_inst_executed.ratio")

CYCLES_PER_ISSUE = _metric("smsp__average_warp_latency_per_inst_issued.ratio")
MEMORY_STALLS = ("long_scoreboard", "lg_throttle", "drain", "membar")
SHARED_STALLS = ("short_scoreboard", "mio_throttle")
MATH_STALLS = ("wait", "branch_resolving", "no_instruction", "math_pipe_throttle")
_OTHER_STALLS = ("barrier", "selected", "not_selected")
STALLS = {
    reason: _metric(f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio")
    for reason in (*MEMORY_STALLS, *SHARED_STALLS, *MATH_STALLS, *_OTHER_STALLS)
}

DRAM_BYTES_PER_S = _metric("dram__bytes.sum.per_second")
DRAM_BYTES_PER_CYCLE = _metric("dram__bytes.sum.peak_sustained")
DRAM_HZ = _metric("dram__cycles_elapsed.avg.per_second")
DRAM_KHZ = _metric("device__attribute_memory_clock_rate")
DRAM_BUS_BITS = _metric("device__attribute_global_memory_bus_width")
SM_HZ = _metric("sm__cycles_elapsed.avg.per_second", "gpc__cycles_elapsed.avg.per_second")
# These count per cycle, over all threads. A key is ncu's letter for the type, then the operation.
OPERATIONS = {
    name: _metric(f"smsp__sass_thread_inst_executed_op_{name}_pred_on.sum.per_cycle_elapsed")
    for name in (kind + operation for kind in "fdh" for operation in ("add", "mul", "fma"))
}
# B200 and its kin have instructions for two floats at once, which the others do not count.
PAIRED_OPERATIONS = {
    name: _metric(f"smsp__sass_thread_inst_executed_op_{name}2_pred_on.sum.per_cycle_elapsed")
    for name in ("fadd", "fmul", "ffma")
}
PEAK_FMAS = {
    kind: _metric(f"sm__sass_thread_inst_executed_op_{kind}fma_pred_on.sum.peak_sustained")
    for kind in "fdh"
}
# There is one of these for each type that a GPU's tensor cores take.
TENSOR_PATH = r"sm__ops_path_tensor_\w*src_([a-z]+\d+)\w*\.sum"

GPU_NAME = "device__attribute_display_name"
WANTED = re.compile(
    "|".join(
        [*map(re.escape, NAMES), rf"{TENSOR_PATH}\.(per_second|pct_of_peak_sustained_elapsed)"]
    )
)

_LIBRARY = re.compile(
    r"cublas|cudnn|\bnvjet_|_xmma_|\bcutlass_\d+_|\bat::|\bcub::|\bthrust::"
    r"|^(vectorized|unrolled)_elementwise_kernel"
    r"|\b(maxwell|volta|turing|ampere|hopper)_\w*(gemm|conv)|\bgemv(2[NT]|x|NSP)"
)


class Missing(Exception):
    """The report lacks a metric, so whatever needs it cannot be told."""


class Pipe(NamedTuple):
    """An arithmetic pipe, and its load from 0 to 1."""

    name: str
    busy: float


class SourceLine(Record, frozen=True):
    """A line of a kernel's source, with what ncu counted there."""

    file: str
    line: int
    text: str | None
    near: str | None
    # The counts are summed over the line's instructions. extract.py names them.
    counts: dict[str, float]


class Launch(Record, frozen=True):
    """One kernel launch as a report has it. `launch[metric]` raises Missing if it is absent."""

    name: str
    # The values are in nanoseconds, bytes, hertz and percent.
    values: dict[str, float]
    gpu: str | None = None
    # Its full signature, its process and its NVTX ranges tell where it came from.
    signature: str = ""
    process: str = ""
    ranges: str = ""
    lines: tuple[SourceLine, ...] = ()
    rules: tuple[NcuRule, ...] = ()
    # This says how often its warps ran each kind of instruction, such as "LDG.E.128".
    opcodes: dict[str, float] = msgspec.field(default_factory=dict)
    # ncu gives NaN for a counter that it was asked for and failed to read.
    has_nan_metrics: bool = False

    def __getitem__(self, metric: Metric) -> float:
        if (value := self.get(metric)) is None:
            raise Missing(metric[0])
        return value

    def get(self, metric: Metric) -> float | None:
        return next((self.values[name] for name in metric if name in self.values), None)

    def named(self, *metrics: Metric) -> dict[str, float]:
        """Return the values that the report has of these metrics, by the names it gives them."""
        found = {}
        for metric in metrics:
            if names := [name for name in metric if name in self.values]:
                found[names[0]] = self.values[names[0]]
        return found

    @property
    def dram_sectors(self) -> float:
        return self[DRAM_READ_SECTORS] + self[DRAM_WRITE_SECTORS]

    @property
    def shares_host_memory(self) -> bool:
        """Whether its GPU has no DRAM of its own, and so no metrics for that."""
        return bool(self.get(IS_INTEGRATED)) and self.get(DRAM) is None

    @property
    def fetched_sectors(self) -> float:
        """The sectors that it read from memory, past the caches."""
        return self[HOST_READ_SECTORS if self.shares_host_memory else DRAM_READ_SECTORS]

    @property
    def shared_bytes(self) -> float:
        """The shared memory of a block. The details page gives only its parts."""
        if (whole := self.get(SHARED_BYTES)) is not None:
            return whole
        return sum(self[part] for part in SHARED_PARTS.values())

    def tensor_pct(self, metric: Metric = TENSOR) -> float:
        """Return the tensor cores' load, by this metric or by the tcgen05 pipe's."""
        return max(self[metric], self.get(TCGEN05) or 0)

    def per_cycle(self, operation: str) -> float:
        """Return how often its threads do one of `OPERATIONS` in a cycle."""
        pairs = self.get(PAIRED_OPERATIONS[operation]) if operation in PAIRED_OPERATIONS else None
        return self[OPERATIONS[operation]] + 2 * (pairs or 0)

    @property
    def busiest_pipe(self) -> Pipe | None:
        known = {name: self.get(metric) for name, metric in PIPES.items()}
        pipes = [Pipe(name, pct / 100) for name, pct in known.items() if pct is not None]
        return max(pipes, key=lambda pipe: pipe.busy, default=None)

    @property
    def is_library(self) -> bool:
        """Whether cuBLAS, cuDNN, torch or CUB owns it, so that the user does not edit it."""
        return bool(_LIBRARY.search(f"{self.name} {self.signature}"))

    @property
    def is_library_product(self) -> bool:
        """Whether it is a library's matrix product or convolution.

        Its caller chose its precision, and it holds few warps by design.
        """
        is_product = re.search("gemm|nvjet|xmma|conv(?!ert)", self.name + self.signature)
        return self.is_library and bool(is_product)
