"""Dense inputs of more than 2**31 elements. Bytes keep them to 2 GiB."""

import torch
import triton
import triton.language as tl
from parts import faulty, gpu, remarked

WIDTH = 1024


@triton.jit
def row_maximum(x, y, WIDE: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
    tl.store(y + row, tl.max(tl.load(x + row * WIDTH + tl.arange(0, WIDTH))))


def rows(kernopt, candidate, reference=lambda x: x.amax(1)):
    def inputs():
        limits = torch.randint(1, 100, (5, 1), device="cuda")
        return (torch.rand(5, WIDTH, device="cuda") * limits).to(torch.int8)

    return kernopt.case(candidate, reference, inputs=inputs)


def maximum(wide):
    def candidate(x):
        y = x.new_empty(len(x))
        row_maximum[(len(x),)](x, y, wide, WIDTH)
        return y

    return candidate


def first_column(kernopt, dtype):
    def candidate(x):
        return x.flatten()[(torch.arange(len(x), device=x.device, dtype=dtype) * WIDTH).long()]

    return rows(kernopt, candidate, lambda x: x[:, 0].clone())


@faulty("huge", "on 2,214,5* elements*compute offsets in 64 bits")
def test_an_offset_in_32_bits(kernopt):
    rows(kernopt, maximum(wide=False)).check(on="huge")


@gpu
@faulty("huge", "on 2,214,5* elements")
def test_an_index_in_32_bits(kernopt):
    first_column(kernopt, torch.int32).check(on="huge")


@gpu
def test_offsets_in_64_bits(kernopt):
    rows(kernopt, maximum(wide=True)).check(on="huge")
    first_column(kernopt, torch.int64).check(on="huge")


@gpu
def test_a_weight_whose_size_is_the_batch_size_by_chance(kernopt):
    def inputs():
        return [torch.randn(size, device="cuda", dtype=torch.half) for size in ((256, 256), 256)]

    kernopt.case(lambda x, w: w * x, torch.mul, inputs=inputs).check(on="huge")


@remarked("NOT CHECKED: huge, as it does not run right with x repeated")
def test_a_size_that_is_fixed(kernopt):
    rows(kernopt, lambda x: x.view(5, WIDTH).amax(1), lambda x: x.view(5, -1).amax(1)).check(
        on="huge"
    )
