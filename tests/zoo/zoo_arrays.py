"""Arrays that are not torch's, and a dtype that torch cannot compute with."""

import os

import numpy
import pytest
import torch
from parts import faulty, gpu, normal, remarked

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
TWICE = """extern "C" __global__ void twice(const float* x, float* y, int reads, int writes) {
  int i = threadIdx.x;
  if (i < writes) y[i] = 2 * x[i % reads];
}"""


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def twice_in_cupy(kernopt, cupy, writes):
    kernel = cupy.RawKernel(TWICE, "twice")

    def candidate(x):
        y = cupy.empty(1000, cupy.float32)
        kernel((1,), (1024,), (x, y, cupy.int32(1000), cupy.int32(writes)))
        return y

    return kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: cupy.asarray(normal(1000)))


def packing(kernopt, candidate):
    def reference(x):
        return (255 * x).to(torch.uint8).view(torch.float4_e2m1fn_x2)

    def packed(x):
        return candidate(255 * x).to(torch.uint8).view(torch.float4_e2m1fn_x2)

    return kernopt.case(packed, reference, inputs=lambda: torch.rand(256, device="cuda"))


@faulty(None, "elements differ*fp4 codes")
def test_other_fp4_codes(kernopt):
    packing(kernopt, torch.round).check()


def test_the_same_fp4_codes(kernopt):
    packing(kernopt, torch.trunc).benchmark()


def test_fp4_as_an_input(kernopt):
    def inputs():
        return torch.randint(256, (64,), dtype=torch.uint8, device="cuda").view(
            torch.float4_e2m1fn_x2
        )

    def low_codes(x):
        return x.view(torch.uint8) & 15

    kernopt.case(lambda x: x.view(torch.uint8) % 16, low_codes, inputs=inputs).check(on="offset")


@gpu
@faulty("bounds", "writes past the end of the memory from CuPy")
def test_a_write_past_a_cupy_array(kernopt, cupy):
    twice_in_cupy(kernopt, cupy, 1008).check()


@gpu
@faulty("poison", "where: the last 8 elements")
def test_a_cupy_array_that_is_partly_written(kernopt, cupy):
    twice_in_cupy(kernopt, cupy, 992).check()


@gpu
@faulty("inputs", "it changes its input x")
def test_a_cupy_input_that_is_changed(kernopt, cupy):
    def candidate(x):
        x *= 2
        return x.copy()

    kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: cupy.asarray(normal(99))).check()


@gpu
def test_a_cupy_kernel(kernopt, cupy):
    case = twice_in_cupy(kernopt, cupy, 1000)
    case.check(on="values")
    assert case.benchmark().median_us > 0


@gpu
def test_cupys_own_libraries(kernopt, cupy):
    def candidate(a, b):
        assert isinstance(a, cupy.ndarray)
        return {"product": a @ b, "sorted": cupy.sort(a), "sum": cupy.fft.fft(a).real.sum(0)[::-1]}

    def reference(a, b):
        a, b = torch.from_dlpack(a), torch.from_dlpack(b)
        spectrum = torch.fft.fft(a).real.sum(0).flip(0)
        return {"product": a @ b, "sorted": a.sort().values, "sum": spectrum}

    kernopt.case(
        candidate, reference, inputs=lambda: [cupy.asarray(normal(99, 99)) for _ in "ab"]
    ).check()


@gpu
@remarked("NOT CHECKED: bounds, as its output lies in memory from Numba")
def test_numba(kernopt, monkeypatch):
    # Some releases of numba-cuda still look for this name, which numpy 2.5 has dropped.
    monkeypatch.setattr(numpy, "row_stack", numpy.vstack, raising=False)
    cuda = pytest.importorskip("numba.cuda")

    @cuda.jit
    def twice(x, y):
        at = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        if at < x.size:
            y[at] = 2 * x[at]

    def candidate(x):
        y = cuda.device_array_like(x)
        twice[256, 256](x, y)
        return y

    def inputs():
        return cuda.to_device(normal(60_000).cpu().numpy())

    kernopt.case(
        candidate, lambda x: 2 * torch.as_tensor(x, device="cuda"), inputs=inputs
    ).benchmark()


@gpu
@remarked("NOT CHECKED: bounds, as its output lies in memory from JAX")
def test_jax(kernopt):
    jax = pytest.importorskip("jax")
    softmax = jax.jit(lambda x: jax.numpy.exp(x - jax.nn.logsumexp(x, -1, keepdims=True)))
    case = kernopt.case(
        softmax, jax.nn.softmax, inputs=lambda: jax.numpy.from_dlpack(normal(64, 256))
    )
    assert case.benchmark().median_us > 0


@gpu
@faulty(None, "elements differ*L2 error against float64")
def test_jax_with_a_wrong_axis(kernopt):
    jax = pytest.importorskip("jax")
    inputs = lambda: jax.numpy.from_dlpack(normal(64, 64))  # noqa: E731
    kernopt.case(lambda x: jax.nn.softmax(x, 0), jax.nn.softmax, inputs=inputs).check()
