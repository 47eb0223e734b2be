"""Sound kernels, and the problems that most specimens are versions of."""

import pytest
import torch
import triton
import triton.language as tl

faulty, remarked, gpu = pytest.mark.faulty, pytest.mark.remarked, pytest.mark.gpu
BLOCK = 256


@triton.jit
def offsets_of(BLOCK: tl.constexpr):
    return tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def scale(x, y, n, factor, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) * factor, at < n)


@triton.jit
def add_up(x, total, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, at < n, 0.0)))


@triton.jit
def multiply(a, b, c, K: tl.constexpr, PRECISION: tl.constexpr, SUM: tl.constexpr):
    """32 x K by K x 32."""
    side, depth = tl.arange(0, 32), tl.arange(0, 16)
    sums = tl.zeros((32, 32), SUM)
    for k in range(0, K, 16):
        left = tl.load(a + side[:, None] * K + k + depth[None, :])
        right = tl.load(b + (k + depth[:, None]) * 32 + side[None, :])
        sums = (sums + tl.dot(left, right, input_precision=PRECISION)).to(SUM)
    tl.store(c + side[:, None] * 32 + side[None, :], sums)


def launch(kernel, x, y, *more, n=None):
    n = x.numel() if n is None else n
    kernel[(triton.cdiv(n, BLOCK),)](x, y, n, *more, BLOCK=BLOCK)
    return y


def double(x, y=None):
    return launch(scale, x, torch.empty_like(x) if y is None else y, 2.0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype)


def doubling(kernopt, candidate, n=1000, **tolerance):
    return kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: normal(n), **tolerance)


def doubling_into(kernopt, candidate, make=torch.empty, n=1000):
    def reference(x, y):
        return torch.mul(x, 2, out=y)

    return kernopt.case(candidate, reference, inputs=lambda: (normal(n), make(n, device="cuda")))


def summing(kernopt, candidate, n=1000, **tolerance):
    def inputs():
        return torch.rand(n, device="cuda") + 0.5

    return kernopt.case(candidate, torch.sum, inputs=inputs, **tolerance)
