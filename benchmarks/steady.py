"""Sets each cache mode against a CUDA graph over distinct tensors. It needs a GPU."""

import statistics
import sys
import time

import pytest
import torch
from readings import KERNOPT, collect, note

from pytest_kernopt.core.text import align

MOST_APART = 0.03
GRAPH_BYTES, LEAST_SETS, MOST_SETS = 2 << 30, 3, 64
# With pauses the GPU stays below its power limit. Without them, it gets time to reach that.
READINGS, PAUSE_S, SUSTAINED_S = 9, 0.05, 0.4


def copy(x):
    return x + 0


def norm(x):
    return torch.nn.functional.rms_norm(x, x.shape[1:])


CALLS = [
    *((copy, [(rows, 4096)]) for rows in (2048, 4096, 24576, 245760)),
    *((norm, [(rows, 4096)]) for rows in (1536, 4096, 16384, 163840)),
    *((torch.matmul, [(size, size)] * 2) for size in (1280, 2048, 3072, 7168)),
]


def inputs(shapes: list[tuple[int, int]]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)


def graph_us(function, shapes: list[tuple[int, int]], is_sustained: bool) -> float:
    """Return a call's time in a graph. This process has no CUPTI, which slows graphs."""
    count = GRAPH_BYTES // (2 * function(*inputs(shapes)).nbytes)
    sets = [inputs(shapes) for _ in range(max(LEAST_SETS, min(MOST_SETS, count)))]
    graph, times_us = torch.cuda.CUDAGraph(), []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        outputs = [function(*arguments) for arguments in sets]
    until = time.monotonic() + (SUSTAINED_S if is_sustained else 0)
    while len(times_us) < READINGS or time.monotonic() < until:
        if not is_sustained:
            time.sleep(PAUSE_S)
        graph.replay()  # This fills L2, and hides the launch of the next.
        start.record()
        graph.replay()
        end.record()
        torch.cuda.synchronize()
        times_us.append(1000 * start.elapsed_time(end) / len(outputs))
    return statistics.median(times_us[-READINGS:])


@pytest.mark.parametrize(("function", "shapes"), CALLS)
def test_call(kernopt, function, shapes):
    note(us=kernopt.case(function, inputs=lambda: inputs(shapes)).benchmark().median_us)


def main() -> bool:
    columns = {}
    for mode in ("steady", "cold", "warm"):
        readings = collect(
            __file__, *KERNOPT, f"--kernopt-cache={mode}", "--benchmark-max-time=0.2"
        )
        columns[mode] = [reading["us"] for reading in readings]
    graphs_us = [graph_us(*call, is_sustained=False) for call in CALLS]
    columns["the graph, sustained"] = [graph_us(*call, is_sustained=True) for call in CALLS]
    rows = [["call", "graph, us", *columns]]
    for (function, shapes), graph, *times in zip(CALLS, graphs_us, *columns.values(), strict=True):
        apart = (f"{time_us / graph - 1:+.1%}" for time_us in times)
        rows.append([f"{function.__name__} {shapes[0]}", f"{graph:.2f}", *apart])
    print(*align(rows), sep="\n")
    pairs = zip(columns["steady"], graphs_us, strict=True)
    return all(abs(steady / graph - 1) <= MOST_APART for steady, graph in pairs)


if __name__ == "__main__":
    sys.exit(0 if main() else "a target is missed")
