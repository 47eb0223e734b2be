import pytest

pytestmark = pytest.mark.kernel("conv.py")


@pytest.mark.shapes("tests")
def test_correct(kernel):
    kernel.check()


@pytest.mark.shapes("benchmarks")
@pytest.mark.ncu(shapes="last")
def test_speed(kernel):
    kernel.check()
    kernel.benchmark()
