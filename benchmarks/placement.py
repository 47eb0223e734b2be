"""How far a short kernel's time moves with where its tensors lie: python benchmarks/placement.py

One process times a softmax of 4096 x 1024 on one pair of tensors 16 times, then on each of 16
pairs, twice over. It needs a GPU.
"""

import statistics
import sys

import torch
import triton
import triton.language as tl

from pytest_kernopt.backends.nvidia.helper_kernels import HelperKernels
from pytest_kernopt.harness.timing.measure import Workload
from pytest_kernopt.harness.timing.timers import CuptiTimer

ROWS, COLUMNS, PAIRS, BATCHES = 4096, 1024, 16, 4


@triton.jit
def softmax(x, y, COLUMNS: tl.constexpr):
    row = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(x + row)
    powers = tl.exp(values - tl.max(values))
    tl.store(y + row, powers / tl.sum(powers))


def median_us(timer: CuptiTimer, pair: list[torch.Tensor]) -> float:
    work = Workload(lambda: softmax[(ROWS,)](*pair, COLUMNS, num_warps=2))
    work.call()
    batches = (timer.sample(work, 40, host_us=30) for _ in range(BATCHES))
    return statistics.median(each.duration_us for batch in batches for each in batch)


def main() -> None:
    pairs = [[torch.randn(ROWS, COLUMNS, device="cuda") for _ in range(2)] for _ in range(PAIRS)]
    timer = CuptiTimer(HelperKernels())
    median_us(timer, pairs[0])
    same, first, second = (
        [median_us(timer, pair) for pair in series] for series in (pairs[:1] * PAIRS, pairs, pairs)
    )
    for title, medians in (("one pair", same), (f"{PAIRS} pairs", first)):
        low, high = min(medians), max(medians)
        print(f"{title}: {low:.2f} to {high:.2f} us, {high / low - 1:.1%} apart")
    repeat = max(abs(again / once - 1) for once, again in zip(first, second, strict=True))
    print(f"each pair repeats its own time within {repeat:.1%}")


if __name__ == "__main__":
    main() if torch.cuda.is_available() else sys.exit("this needs a GPU")
