"""Sets each cache mode against a CUDA graph over distinct tensors. It needs a GPU."""

import statistics
import sys

import pytest
import torch
from readings import KERNOPT, collect, note

from pytest_kernopt.core.text import align

MOST_APART = 0.03
# The graph's tensors have at least this many bytes, in at least this many sets.
GRAPH_BYTES, LEAST_SETS, REPLAYS = 2 << 30, 4, 9
CALLS = {
    "copy": (lambda x: x + 0, [[(rows, 4096)] for rows in (2048, 4096, 24576, 245760)]),
    "norm": (
        lambda x: torch.nn.functional.rms_norm(x, x.shape[1:]),
        [[(rows, 4096)] for rows in (1536, 4096, 16384, 163840)],
    ),
    "matmul": (torch.matmul, [[(size, size)] * 2 for size in (1280, 2048, 3072, 7168)]),
}


def graph_us(function, inputs) -> float:
    """Return a call's time in a graph, which has been replayed just before."""
    count = max(LEAST_SETS, min(64, GRAPH_BYTES // (2 * inputs()[0].nbytes)))
    sets, graph = [inputs() for _ in range(count)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [function(*arguments) for arguments in sets]
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times_us = []
    for _ in range(REPLAYS):
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        torch.cuda.synchronize()
        times_us.append(1000 * start.elapsed_time(end) / len(outputs))
    return statistics.median(times_us)


@pytest.mark.parametrize(
    ("name", "shapes"), [(name, shapes) for name, (_, sizes) in CALLS.items() for shapes in sizes]
)
def test_call(kernopt, pytestconfig, name, shapes):
    def inputs():
        return tuple(torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)

    function = CALLS[name][0]
    time_us = kernopt.case(function, inputs=inputs).benchmark().median_us
    is_steady = pytestconfig.getoption("kernopt_cache") == "steady"
    note(call=f"{name} {shapes[0]}", us=time_us, graph_us=is_steady and graph_us(function, inputs))


def main() -> bool:
    modes = {
        mode: collect(__file__, *KERNOPT, f"--kernopt-cache={mode}", "--benchmark-max-time=0.2")
        for mode in ("steady", "cold", "warm")
    }
    rows, errors = [["call", "graph, us", *modes]], []
    for readings in zip(*modes.values(), strict=True):
        call, graph = readings[0]["call"], readings[0]["graph_us"]
        rows.append([call, f"{graph:.2f}", *(f"{one['us'] / graph - 1:+.1%}" for one in readings)])
        errors.append(abs(readings[0]["us"] / graph - 1))
    print(*align(rows), sep="\n")
    return max(errors) <= MOST_APART


if __name__ == "__main__":
    sys.exit(0 if main() else "a target is missed")
