"""Errors that are small in each element, and wrong as a whole."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from parts import faulty, launch, normal, offsets_of, remarked, scale

HALF, BF16, FP8 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
N = 2048


@triton.jit
def silu(x, y, n, slope, HOW: tl.constexpr, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    values = tl.load(x + at, at < n).to(tl.float32)
    gate = tl.sigmoid(slope * values)
    if HOW == "rounds":
        gate = gate.to(x.dtype.element_ty).to(tl.float32)
    values *= gate
    if HOW == "truncates":
        values = (values.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    tl.store(y + at, values, at < n)


@triton.jit
def descend(weight, gradient, n, rate, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    step = rate * tl.load(gradient + at, at < n).to(tl.float32)
    tl.store(weight + at, tl.load(weight + at, at < n).to(tl.float32) - step, at < n)


def activating(kernopt, candidate, dtype=BF16, **tolerance):
    return kernopt.case(candidate, F.silu, inputs=lambda: normal(N, dtype=dtype), **tolerance)


def silu_with(slope=1.0, how=""):
    return lambda x: launch(silu, x, torch.empty_like(x), slope, how)


def descending(kernopt, candidate, rate, dtype=torch.float32):
    def reference(weight, gradient):
        weight.add_(gradient, alpha=-rate)

    return kernopt.case(candidate, reference, inputs=lambda: [normal(N, dtype=dtype) for _ in "wg"])


def descend_at(rate):
    def candidate(weight, gradient):
        launch(descend, weight, gradient, rate)

    return candidate


def quantising(kernopt, candidate):
    return kernopt.case(candidate, lambda x: (20 * x).to(FP8), inputs=lambda: normal(N))


@faulty("tolerance", "within tolerance, but it*L2 error against float64: *% for the candidate")
def test_a_constant_that_is_5_percent_off(kernopt):
    activating(kernopt, silu_with(1.05)).check()


@faulty("tolerance", "times the L2 error that is allowed")
def test_a_gradient_without_its_small_term(kernopt):
    def gradient(x, dy, share=1):
        unit = F.normalize(x.float(), dim=-1)
        return (dy - share * unit * (unit * dy).sum(-1, keepdim=True)).to(x.dtype) * 1.7

    def inputs():
        x, noise = normal(2, 1, 100_000)
        return x.bfloat16(), (noise + 0.01 * x).bfloat16()

    kernopt.case(lambda x, dy: gradient(x, dy, 0), gradient, inputs=inputs).check()


@faulty("tolerance", "is biased, *% too large")
def test_a_scale_that_is_1_percent_off(kernopt):
    activating(kernopt, lambda x: (1.01 * F.silu(x.float())).to(x.dtype)).check()


@faulty("tolerance", "it truncates")
def test_truncation_to_bfloat16(kernopt):
    activating(kernopt, silu_with(how="truncates")).check()


@faulty("tolerance", "it truncates")
def test_truncation_to_float16(kernopt):
    def candidate(x):
        return (F.silu(x.float()).view(torch.int32) & -(1 << 13)).view(torch.float32).half()

    activating(kernopt, candidate, HALF).check()


@faulty("tolerance", "is biased, 4*% too small")
def test_truncation_to_fp8(kernopt):
    def candidate(x):
        return ((20 * x).view(torch.int32) & -(1 << 20)).view(torch.float32).to(FP8)

    quantising(kernopt, candidate).check()


@faulty("tolerance", "its change to weight is biased, 50% too small")
def test_half_of_a_small_step(kernopt):
    descending(kernopt, descend_at(1e-5), 2e-5).check(off="decoys")


@faulty("tolerance", "its change to weight is biased")
def test_half_of_a_step_in_bfloat16(kernopt):
    descending(kernopt, descend_at(0.005), 0.01, BF16).check()


@faulty("tolerance", "its change to table")
def test_a_wrong_step_on_a_few_rows_of_a_table(kernopt):
    def update(rate):
        def run(table, gradient):
            table[1000:1002] -= rate * gradient

        return run

    inputs = lambda: (normal(4096, 128), normal(2, 128))  # noqa: E731
    kernopt.case(update(1e-5), update(2e-5), inputs=inputs).check(off="decoys")


@remarked("WEAK CHECK: output meets the declared tolerance, but it*% for the reference")
def test_a_wrong_constant_under_a_declared_tolerance(kernopt):
    activating(kernopt, silu_with(1.05), atol=0.05, rtol=0.02).check()


@pytest.mark.parametrize("dtype", [HALF, BF16])
def test_rounding_twice(kernopt, dtype):
    activating(kernopt, silu_with(how="rounds"), dtype).check()


def test_constants_that_are_rounded_to_bfloat16(kernopt):
    for factor in (1.00389, 1.0027, 0.7, 0.01):
        rounded = float(torch.tensor(factor).bfloat16())

        def candidate(x, rounded=rounded):
            return launch(scale, x, torch.empty_like(x), rounded)

        reference = lambda x, factor=factor: factor * x  # noqa: E731
        kernopt.case(candidate, reference, inputs=lambda: normal(N, dtype=BF16)).check(off="state")


@pytest.mark.parametrize(("dtype", "rate"), [(torch.float32, 1e-3), (HALF, 0.01), (BF16, 0.01)])
def test_the_right_step(kernopt, dtype, rate):
    descending(kernopt, descend_at(rate), rate, dtype).check()


def test_fp8_by_way_of_bfloat16(kernopt):
    quantising(kernopt, lambda x: (20 * x).bfloat16().to(FP8)).check()


def test_a_reference_that_quantises_inside(kernopt):
    def product(x, w, dtype=torch.float32):
        codes = (x.to(dtype) * 22.75).round()
        return (codes.float() @ w.float() / 22.75).to(x.dtype) * 1.3

    def inputs():
        return normal(64, 256, dtype=BF16), normal(256, 256, dtype=BF16)

    kernopt.case(lambda x, w: product(x, w, BF16), product, inputs=inputs).check()


def test_a_few_numbers_that_are_two_steps_off(kernopt):
    def candidate(x):
        return (x.float().square().mean(0).bfloat16().view(torch.int16) + 2).view(BF16)

    reference = lambda x: x.square().mean(0)  # noqa: E731
    kernopt.case(candidate, reference, inputs=lambda: normal(4, 3, dtype=BF16)).check()


def test_a_function_that_is_nearly_the_identity(kernopt):
    def candidate(x):
        return 30 * (2 * torch.sigmoid(x / 15) - 1)

    kernopt.case(candidate, lambda x: 30 * torch.tanh(x / 30), inputs=lambda: normal(N)).check()


@faulty("tolerance", "is biased")
def test_a_wrong_scale_behind_a_threshold(kernopt):
    def gated(x, gate, factor=1.0):
        return (factor * 1.3 * x.float()).to(x.dtype) * (gate > 0.5)

    def inputs():
        return normal(8 * N, dtype=BF16), normal(8 * N, dtype=BF16)

    kernopt.case(lambda x, gate: gated(x, gate, 1.012), gated, inputs=inputs).check()


def test_float64_leaves_no_trace_in_the_reference(kernopt):
    class Reference:
        weight = normal(64)

        def __call__(self, x):
            self.weight = self.weight.to(x.device)
            return (x.float() * self.weight).to(x.dtype)

    reference = Reference()
    with pytest.raises(AssertionError, match="against float64"):
        kernopt.case(torch.neg, reference, inputs=lambda: normal(64, 64)).check()
    assert reference.weight.dtype == torch.float32


def test_a_region_of_a_reference_in_inference_mode(kernopt):
    reference = torch.inference_mode()(lambda x: 2 * x)
    kernopt.case(lambda x: x + x, reference, inputs=lambda: normal(99)).check(dont_care=slice(9))
