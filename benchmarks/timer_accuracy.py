"""The timer beside triton.testing.do_bench, on a GPU: pytest -s benchmarks/timer_accuracy.py"""

import runpy
import statistics
from pathlib import Path

import pytest
import triton.testing

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("microseconds", [2, 20, 200])
def test_a_kernel_of_known_length_reads_at_most_1_us_over(kernopt, microseconds):
    spin = runpy.run_path(str(ROOT / "tests/data/gpu_kernels.py"))["spin"]
    ours = kernopt.case(spin, inputs=lambda: microseconds).benchmark().median_us
    theirs = 1000 * triton.testing.do_bench(lambda: spin(microseconds), return_mode="median")
    print(f"\nspin of {microseconds} us: kernopt {ours:.2f} us, do_bench {theirs:.2f} us")
    assert 0 <= ours - microseconds <= 1


@pytest.mark.kernel(ROOT / "examples/sum/sum.py")
@pytest.mark.shapes(size=1_638_400)
def test_ten_repeats_lie_within_2_percent(kernel):
    medians = [kernel.benchmark().median_us for _ in range(10)]
    spread = (max(medians) - min(medians)) / statistics.median(medians)
    print(f"\nten repeats: {min(medians):.3f} to {max(medians):.3f} us, a spread of {spread:.2%}")
    assert spread <= 0.02
