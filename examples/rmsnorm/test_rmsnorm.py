import pytest

pytestmark = pytest.mark.kernel("rmsnorm.py")


@pytest.mark.shapes("tests")
def test_correct(kernel):
    kernel.check(on="gradients")


@pytest.mark.shapes("benchmarks")
@pytest.mark.ncu
def test_speed(kernel):
    kernel.benchmark()
