"""Reads the table of `ncu --csv`, the details page: a row for each metric and each rule."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.cells import Cell, PrintedLaunch, facts_in, scale_of

_COLUMNS = ("ID", "Kernel Name", "Metric Name", "Metric Unit", "Metric Value")
# The page prints these labels in place of the metrics' names. Those with SOL are of older versions.
_LABELS = {
    label: metric[0]
    for metric, *labels in (
        (m.DURATION_NS, "Duration"),
        (m.CYCLES, "Elapsed Cycles"),
        (m.SM_CYCLES, "SM Active Cycles"),
        (m.DRAM_HZ, "DRAM Frequency"),
        (m.SM_HZ[1:], "SM Frequency"),
        (m.COMPUTE, "Compute (SM) Throughput", "Compute (SM) [%]", "SOL SM", "SM [%]"),
        (m.MEMORY, "Memory Throughput", "Memory [%]", "SOL Memory"),
        (m.DRAM, "DRAM Throughput", "SOL DRAM"),
        (m.L2, "L2 Cache Throughput", "SOL L2 Cache"),
        (m.L1_WHILE_ACTIVE, "L1/TEX Cache Throughput", "SOL L1/TEX Cache"),
        (m.L2_HITS, "L2 Hit Rate"),
        (m.CYCLES_PER_ISSUE, "Warp Cycles Per Issued Instruction"),
        (m.LANES, "Avg. Active Threads Per Warp"),
        (m.UNMASKED_LANES, "Avg. Not Predicated Off Threads Per Warp"),
        (m.INSTRUCTIONS, "Executed Instructions"),
        (m.THREADS, "Block Size"),
        (m.BLOCKS, "Grid Size"),
        (m.REGISTERS, "Registers Per Thread"),
        (m.SMS, "# SMs"),
        (m.WAVES, "Waves Per SM"),
        (m.SHARED_PARTS["driver"], "Driver Shared Memory Per Block"),
        (m.SHARED_PARTS["dynamic"], "Dynamic Shared Memory Per Block"),
        (m.SHARED_PARTS["static"], "Static Shared Memory Per Block"),
        (m.BLOCKS_PER_SM["block_size"], "Block Limit SM"),
        (m.BLOCKS_PER_SM["registers"], "Block Limit Registers"),
        (m.BLOCKS_PER_SM["shared_memory"], "Block Limit Shared Mem"),
        (m.MAX_OCCUPANCY, "Theoretical Occupancy"),
        (m.OCCUPANCY, "Achieved Occupancy"),
    )
    for label in labels
}
_ADVISING = ("OPT", "WRN")


def read(names: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[PrintedLaunch]:
    if missing := [name for name in _COLUMNS if name not in names]:
        raise ValueError(f"it is a details page with no column {missing[0]!r}")
    seen: set[str] = set()
    for id, own_rows in itertools.groupby(_named(names, rows), lambda row: row["ID"]):
        if id in seen:
            raise ValueError(f"the rows of launch {id:.20} are not together, so sort it by ID")
        seen.add(id)
        first = next(own_rows)
        launch = PrintedLaunch(facts_in(first))
        for row in itertools.chain([first], own_rows):
            if name := _metric_name(row["Metric Name"], row["Metric Unit"]):
                launch.cells[name] = Cell(row["Metric Value"], scale_of(name, row["Metric Unit"]))
            elif row.get("Rule Type") in _ADVISING and (text := row.get("Rule Description")):
                is_global = row.get("Estimated Speedup Type") == "global"
                speedup = row.get("Estimated Speedup", "") if is_global else ""
                launch.rules.append((row.get("Rule Name", ""), text, speedup))
        yield launch


def _named(names: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[dict[str, str]]:
    for number, cells in enumerate(rows, 2):
        row = dict(zip(names, cells, strict=False))  # A metric's row stops before a rule's columns.
        if not row.keys() >= {*_COLUMNS}:
            raise ValueError(f"row {number} has only {len(cells)} cells")
        yield row


def _metric_name(label: str, unit: str) -> str | None:
    """Return the name of a metric that is read. Under --metrics, the page prints names itself."""
    if label == "Memory Throughput" and "byte" in unit:  # Two sections use this label.
        return m.DRAM_BYTES_PER_S[0]
    return _LABELS.get(label) or (label if m.WANTED.fullmatch(label) else None)
