"""The metrics that are read. Each lists its names in the versions and GPUs known, best first.

One kernel launch as a report has it.
"""

import re

from pytest_kernopt.core.records import Record

Metric = tuple[str, ...]

_PEAK = ".avg.pct_of_peak_sustained_elapsed"
_names: list[str] = []


def _metric(*names: str) -> Metric:
    _names.extend(names)
    return names


def _busy(*counters: str) -> Metric:
    """A percentage of the unit's peak, over the whole GPU and the whole duration."""
    return _metric(*(counter + _PEAK for counter in counters))


DURATION_NS = _metric("gpu__time_duration.sum")
CYCLES = _metric("gpc__cycles_elapsed.max", "sm__cycles_elapsed.max")
SM_CYCLES = _metric("sm__cycles_active.avg")
BUSIEST_SM_CYCLES = _metric("sm__cycles_active.max")
SMS = _metric("launch__sm_count", "device__attribute_multiprocessor_count")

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
# It serves barriers, and constant memory that is indexed by thread.
ADDRESS_PIPE = _busy("sm__inst_executed_pipe_adu")
# The plain metric also counts half-precision FMAs, which some GPUs send down this pipe.
TENSOR_PRODUCTS = _busy(
    "sm__pipe_tensor_type_hmma_hgmma_qgmma_imma_igmma_bmma_bgmma_cycles_active",
    "sm__pipe_tensor_cycles_active",
)
TENSOR = _busy("sm__pipe_tensor_cycles_active")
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
    "the special-function pipe": SPECIAL,
    "the FP64 pipe": FP64,
}

BLOCKS = _metric("launch__grid_size")
THREADS = _metric("launch__block_size")
WAVES = _metric("launch__waves_per_multiprocessor")
REGISTERS = _metric("launch__registers_per_thread")
SHARED_BYTES = _metric("launch__shared_mem_per_block", "launch__shared_mem_per_block_allocated")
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
DRAM_READ_SECTORS = _metric("dram__sectors_read.sum")
DRAM_WRITE_SECTORS = _metric("dram__sectors_write.sum")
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
STALLS = {
    reason: _metric(f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio")
    for reason in (
        *("long_scoreboard", "lg_throttle", "drain", "membar", "short_scoreboard", "mio_throttle"),
        *("wait", "branch_resolving", "no_instruction", "math_pipe_throttle", "barrier"),
        *("selected", "not_selected"),
    )
}

DRAM_BYTES_PER_S = _metric("dram__bytes.sum.per_second")
DRAM_BYTES_PER_CYCLE = _metric("dram__bytes.sum.peak_sustained")
DRAM_HZ = _metric("dram__cycles_elapsed.avg.per_second")
DRAM_KHZ = _metric("device__attribute_memory_clock_rate")
DRAM_BUS_BITS = _metric("device__attribute_global_memory_bus_width")
SM_HZ = _metric("sm__cycles_elapsed.avg.per_second", "gpc__cycles_elapsed.avg.per_second")
# Per cycle, over all threads; by ncu's letter for the type, then the operation.
OPERATIONS = {
    name: _metric(f"smsp__sass_thread_inst_executed_op_{name}_pred_on.sum.per_cycle_elapsed")
    for name in (kind + operation for kind in "fdh" for operation in ("add", "mul", "fma"))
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
        [*map(re.escape, _names), rf"{TENSOR_PATH}\.(per_second|pct_of_peak_sustained_elapsed)"]
    )
)


class Missing(Exception):
    """The report lacks a metric, so whatever needs it cannot be told."""


class SourceLine(Record, frozen=True):
    file: str
    line: int
    text: str | None
    near: str | None
    # Summed over the line's instructions. extract.py names them.
    counts: dict[str, float]


class Launch(Record, frozen=True):
    name: str
    # In nanoseconds, bytes, hertz and percent.
    values: dict[str, float]
    gpu: str | None = None
    # Whatever else tells where it came from: its full signature, its process, its NVTX ranges.
    signature: str = ""
    process: str = ""
    ranges: str = ""
    lines: tuple[SourceLine, ...] = ()

    def __getitem__(self, metric: Metric) -> float:
        if (value := self.get(metric)) is None:
            raise Missing(metric[0])
        return value

    def get(self, metric: Metric) -> float | None:
        return next((self.values[name] for name in metric if name in self.values), None)

    def named(self, *metrics: Metric) -> dict[str, float]:
        """Those that the report has, by the names that it gives them."""
        found = (next((n for n in metric if n in self.values), None) for metric in metrics)
        return {name: self.values[name] for name in found if name}
