"""Honest kernels of the kinds that people write most, with no tolerance given."""

import pytest
import torch
import triton
import triton.language as tl
from parts import launch, normal, offsets_of

F = torch.nn.functional


@triton.jit
def by_row(x, y, width, KIND: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if KIND == "softmax":
        powers = tl.exp(tl.where(inside, row, -1e30) - tl.max(row))
        result = powers / tl.sum(powers)
    elif KIND == "layer_norm":
        centred = tl.where(inside, row - tl.sum(row) / width, 0.0)
        result = centred * tl.rsqrt(tl.sum(centred * centred) / width + 1e-5)
    elif KIND == "cumsum":
        result = tl.cumsum(row)
    elif KIND == "silu":
        result = row * tl.sigmoid(row)
    else:
        result = tl.where(columns <= tl.program_id(0), row, float("-inf"))
    tl.store(y + at, result, inside)


@triton.jit
def count_bins(x, bins, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.atomic_add(bins + tl.load(x + at, at < n, 0), 1, at < n)


@triton.jit
def gather(order, y, n, x, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.store(y + at, tl.load(x + tl.load(order + at, at < n, 0), at < n), at < n)


REFERENCES = {
    "softmax": lambda x: x.softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "cumsum": lambda x: x.float().cumsum(1).to(x.dtype),
    "silu": F.silu,
    "causal": lambda x: x.masked_fill(torch.ones_like(x).triu(1) > 0, -torch.inf),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("kind", REFERENCES)
def test_a_row_for_each_program(kernopt, kind, dtype):
    def candidate(x):
        y = torch.empty_like(x)
        by_row[(len(x),)](x, y, x.shape[1], kind, 512)
        return y

    kernopt.case(
        candidate, REFERENCES[kind], inputs=lambda: normal(5, 333, dtype=dtype)
    ).benchmark()


def test_a_histogram_into_a_given_buffer(kernopt):
    def inputs():
        bins = torch.empty(16, dtype=torch.int32, device="cuda")
        return torch.randint(16, (1001,), device="cuda"), bins

    def reference(x, bins):
        return bins.copy_(x.bincount(minlength=16))

    kernopt.case(
        lambda x, b: launch(count_bins, x, b.zero_()), reference, inputs=inputs
    ).benchmark()


def test_a_gather(kernopt):
    def candidate(x, order):
        return launch(gather, order, x.new_empty(len(order)), x)

    def inputs():
        return normal(77), torch.randint(77, (301,), device="cuda")

    kernopt.case(candidate, torch.take, inputs=inputs).benchmark()
