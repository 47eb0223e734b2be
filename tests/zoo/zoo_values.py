"""Kernels that are right on the generator's values, and wrong or right on others."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from parts import faulty, gpu, launch, normal, remarked, scale

HALF, BF16 = torch.float16, torch.bfloat16
ROWS, WIDTH = 2, 200


@triton.jit
def by_row(x, y, n, OP: tl.constexpr, FAULT: tl.constexpr):
    at = tl.arange(0, 256)
    start, inside = tl.program_id(0) * n, at < n
    row = tl.load(x + start + at, inside, 0.0).to(tl.float32)
    if OP == "softmax":
        row = tl.where(inside, row, 0.0 if FAULT == "zero padding" else -float("inf"))
        powers = tl.where(inside, tl.exp(row if FAULT == "no max" else row - tl.max(row)), 0.0)
        row = powers / tl.sum(powers)
    else:
        mean = tl.sum(row) / n
        centred = tl.where(inside, row - mean, 0.0)
        variance = tl.sum(centred * centred) / n
        if FAULT == "one pass":
            variance = tl.sum(row * row) / n - mean * mean
        row = centred * tl.rsqrt(variance + (0.0 if FAULT == "no eps" else 1e-5))
    tl.store(y + start + at, row, inside)


@triton.jit
def masked_log_sum(x, keep, y, n, FAULT: tl.constexpr):
    start, largest, total = tl.program_id(0) * n, -float("inf"), 0.0
    for block in range(0, n, 64):
        at = start + block + tl.arange(0, 64)
        scores = tl.where(tl.load(keep + at), tl.load(x + at), -float("inf"))
        new = tl.maximum(largest, tl.max(scores))
        base = new if FAULT else tl.where(new == -float("inf"), 0.0, new)
        total = total * tl.exp(largest - base) + tl.sum(tl.exp(scores - base))
        largest = new
    tl.store(y + tl.program_id(0), largest + tl.log(total))


@triton.jit
def prefix_sum(x, lengths, y, FAULT: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, 64)
    length = tl.load(lengths + row)
    if FAULT == "two at least":
        length = tl.maximum(length, 2)
    values = tl.load(x + 64 * row + at)
    values = values * (at < length) if FAULT == "times zero" else tl.where(at < length, values, 0.0)
    tl.store(y + row, tl.sum(values))


@triton.jit
def look_up(x, table, y):
    at = tl.arange(0, 64)
    tl.store(y + at, tl.load(table + (tl.load(x + at) * 1000).to(tl.int64)))


def rows(kernopt, op, fault="", dtype=torch.float32):
    def candidate(x):
        y = torch.empty_like(x)
        by_row[(ROWS,)](x, y, WIDTH, op, fault)
        return y

    def reference(x):
        return x.softmax(-1) if op == "softmax" else F.layer_norm(x, (WIDTH,))

    return kernopt.case(candidate, reference, inputs=lambda: normal(ROWS, WIDTH, dtype=dtype))


def masked(kernopt, fault):
    def candidate(x, keep):
        y = x.new_empty(ROWS)
        masked_log_sum[(ROWS,)](x, keep, y, 128, fault)
        return y

    def reference(x, keep):
        return x.masked_fill(~keep, -torch.inf).logsumexp(-1)

    return kernopt.case(
        candidate, reference, inputs=lambda: (normal(ROWS, 128), normal(ROWS, 128) > 0)
    )


def prefixes(kernopt, fault):
    def candidate(x, lengths):
        y = x.new_empty(3)
        prefix_sum[(3,)](x, lengths, y, fault)
        return y

    def reference(x, lengths):
        return x.where(torch.arange(64, device=x.device) < lengths[:, None], 0).sum(-1)

    def inputs():
        return normal(3, 64), torch.randint(25, 60, (3,), device="cuda")

    return kernopt.case(candidate, reference, inputs=inputs)


def uniform(*shape):
    return torch.rand(shape, device="cuda")


def one_tensor(kernopt, candidate, reference, make=normal, **tolerance):
    return kernopt.case(candidate, reference, inputs=lambda: make(32, 256), **tolerance)


@remarked("FRAGILE: it is wrong with all negative values. Look for a missing clamp")
def test_a_copy_for_relu_by_default(kernopt):
    kernopt.case(
        lambda x: launch(scale, x, torch.empty_like(x), 1.0), F.relu, inputs=lambda: uniform(200)
    ).check()


@faulty("values", "with all negative values*likely fix: look for a missing clamp")
def test_a_copy_for_relu(kernopt):
    one_tensor(kernopt, torch.clone, F.relu, uniform).check(on="values")


@faulty("values", "very large values*NaN*exp with no maximum")
@pytest.mark.parametrize("dtype", [torch.float32, HALF, BF16])
def test_a_softmax_with_no_maximum(kernopt, dtype):
    rows(kernopt, "softmax", "no max", dtype).check(on="values")


@faulty("values", "a missing or wrong epsilon")
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_norm_with_no_epsilon(kernopt, dtype):
    rows(kernopt, "norm", "no eps", dtype).check(on="values")


@faulty("values", "a large offset*cancellation")
def test_a_variance_in_one_pass(kernopt):
    rows(kernopt, "norm", "one pass").check(on="values")


@faulty("values", "all negative values")
def test_an_argmax_that_starts_from_zero(kernopt):
    def candidate(x):
        return x.clamp(min=0).argmax(-1)

    one_tensor(kernopt, candidate, lambda x: x.argmax(-1)).check(on="values")


@faulty("values", "with a zero row")
def test_a_scale_that_is_zero_for_a_zero_row(kernopt):
    def reference(x):
        return x / x.abs().amax(-1, keepdim=True).clamp(min=1e-30)

    one_tensor(kernopt, lambda x: x / x.abs().amax(-1, keepdim=True), reference).check(on="values")


@faulty("values", "rows that differ in scale*a part that is never read")
def test_a_mean_of_half_the_rows(kernopt):
    def make(rows, width):
        return uniform(rows // 2, width).repeat(2, 1)

    one_tensor(kernopt, lambda x: x[:16].mean(), torch.mean, make).check(on="values", off="decoys")


@faulty("values", "unequal values in weight")
def test_a_weight_of_ones_that_is_ignored(kernopt):
    def inputs():
        return normal(8, 64), torch.ones(64, device="cuda")

    kernopt.case(lambda x, weight: x.tanh(), lambda x, w: x.tanh() * w, inputs=inputs).check(
        on="values"
    )


@faulty("values", "very large values")
def test_a_bias_that_is_too_small_to_show(kernopt):
    def inputs():
        return normal(64, 64, dtype=BF16), normal(64, dtype=BF16) / 1e6

    def reference(x, b):
        return x + b * x.abs().mean() / (1 + x.abs().mean())

    kernopt.case(lambda x, b: x.clone(), reference, inputs=inputs).check(on="values")


@faulty("values", "negative values in a")
def test_a_sign_that_only_shows_alone(kernopt):
    def candidate(a, b):
        return (a * b).abs()

    def inputs():
        values = uniform(8, 8) + 1
        return values, 2 * values

    kernopt.case(candidate, torch.mul, inputs=inputs).check(on="values")


@faulty("values", "the extreme value throughout")
def test_a_sum_of_bytes_in_16_bits(kernopt):
    def inputs():
        return torch.randint(-128, 128, (8, 1024), dtype=torch.int8, device="cuda")

    def candidate(x):
        return x.sum(-1, dtype=torch.int16).long()

    kernopt.case(candidate, lambda x: x.sum(-1), inputs=inputs).check(on="values")


@faulty("values", "the first half of each row False in keep*NaN")
def test_a_first_block_that_is_all_masked(kernopt):
    masked(kernopt, True).check(on="values")


@faulty("values", "a length of 1 in lengths")
def test_one_element_left(kernopt):
    prefixes(kernopt, "two at least").check(on="values")


@faulty("values", "NaN where the reference does not read in x")
def test_padding_times_zero(kernopt):
    prefixes(kernopt, "times zero").check(on="values")


@faulty("values", "tiny values")
def test_no_epsilon_under_a_declared_tolerance(kernopt):
    def candidate(x):
        return F.rms_norm(x, (256,), eps=0)

    reference = lambda x: F.rms_norm(x, (256,), eps=1e-6)  # noqa: E731
    one_tensor(kernopt, candidate, reference, atol=1e-2, rtol=1e-2).check(on="values")


@remarked("FRAGILE: it * with all negative values")
def test_a_stray_read_on_other_values_fails_nothing(kernopt):
    def candidate(x, table):
        y = torch.empty_like(x)
        look_up[(1,)](x * 2.0**30 if x.min() < 0 else x, table, y)
        return y

    def reference(x, table):
        return table[(x * 1000).long().clamp(0, 999)]

    kernopt.case(
        candidate, reference, inputs=lambda: (uniform(64) * 0.99, normal(1000))
    ).benchmark()


@remarked("NOT CHECKED: values, as the candidate refuses")
def test_a_candidate_that_states_its_domain(kernopt):
    def candidate(x):
        assert x.min() >= 0
        return x.clone()

    one_tensor(kernopt, candidate, F.relu, uniform).check(on="values", off="decoys")


@remarked("NOT CHECKED: values, as no other values could be tried")
def test_nothing_to_vary(kernopt):
    inputs = lambda: torch.randperm(100, device="cuda")  # noqa: E731
    kernopt.case(lambda x: x + x, lambda x: 2 * x, inputs=inputs).check(on="values")


@pytest.mark.parametrize(
    ("op", "dtype"), [("softmax", HALF), ("norm", torch.float32), ("norm", BF16)]
)
def test_sound_rows(kernopt, op, dtype):
    rows(kernopt, op, dtype=dtype).check(on="values")


def test_sound_masks_and_lengths(kernopt):
    masked(kernopt, False).check(on="values")
    prefixes(kernopt, "").check(on="values")


def test_a_logarithm(kernopt):
    one_tensor(kernopt, lambda x: x.log2() * 0.6931472, torch.log, uniform).check(on="values")


def test_a_tanh_with_an_absolute_error(kernopt):
    one_tensor(kernopt, lambda x: 2 * torch.sigmoid(2 * x) - 1, torch.tanh).check(on="values")


def test_a_float32_variance_against_a_reference_in_float64(kernopt):
    def candidate(x):
        return (x - x.mean(-1, keepdim=True)).square().mean(-1)

    reference = lambda x: x.double().var(-1, correction=0).float()  # noqa: E731
    one_tensor(kernopt, candidate, reference).check(on="values")


def test_a_cholesky_factor_from_the_other_triangle(kernopt):
    def inputs():
        factor = normal(32, 64)
        product = factor @ factor.T
        return product + product.T

    def candidate(a):
        return torch.linalg.cholesky(a, upper=True).T

    kernopt.case(candidate, torch.linalg.cholesky, inputs=inputs).check(on="values")


def test_a_triangular_input(kernopt):
    def inputs():
        return normal(32, 32).tril(), normal(32, 32)

    kernopt.case(lambda a, b: a.tril() @ b, torch.matmul, inputs=inputs).check(on="values")


def test_a_table_that_has_each_value_twice(kernopt):
    def candidate(x, cos):
        return x * cos[:, :16].repeat(1, 2)

    inputs = lambda: (normal(8, 32), normal(8, 16).cos().repeat(1, 2))  # noqa: E731
    kernopt.case(candidate, torch.mul, inputs=inputs).check(on="values")


def test_an_argmax_that_takes_the_last_of_equals(kernopt):
    one_tensor(kernopt, lambda x: 255 - x.flip(-1).argmax(-1), lambda x: x.argmax(-1)).check(
        on="values"
    )


def test_a_threshold_that_passes_nan_on(kernopt):
    one_tensor(kernopt, lambda x: x * (x > 0), lambda x: x.where(x > 0, 0)).check(on="values")


def test_references_that_assert_on_the_gpu(kernopt):
    def loss(p, y):
        return -(y * p.log().clamp(min=-100) + (1 - y) * (1 - p).log().clamp(min=-100)).mean(-1)

    def reference(p, y):
        return F.binary_cross_entropy(p, y, reduction="none").mean(-1)

    def counts(x):
        return (x.mul(10).long()[..., None] % 10 == torch.arange(10, device=x.device)).sum(1)

    def by_index(x):
        return F.one_hot(x.mul(10).long(), 10).sum(1)

    kernopt.case(loss, reference, inputs=lambda: (uniform(8, 64), uniform(8, 64))).check(
        on="values"
    )
    one_tensor(kernopt, counts, by_index, uniform).check(on="values")


@gpu
@remarked("the reference crashes or hangs with all negative values")
def test_a_reference_that_faults_on_other_values(kernopt):
    def reference(x, table):
        y = torch.empty_like(x)
        look_up[(1,)](x * 2.0**30 if x.min() < 0 else x, table, y)
        return y

    def candidate(x, table):
        return table[(x * 1000).long().clamp(0, 999)]

    kernopt.case(candidate, reference, inputs=lambda: (uniform(64) * 0.99, normal(1000))).check()


@faulty("values", "a mask that starts from a finite number")
def test_a_maximum_that_starts_from_minus_ten_thousand(kernopt):
    case = one_tensor(kernopt, lambda x: x.clamp(min=-1e4).amax(-1), lambda x: x.amax(-1))
    case.check(on="values")


@faulty("values", "elements differ")
def test_a_clamp_beside_a_mask_of_floats(kernopt):
    def softmax(scores, keep):
        return scores.masked_fill(keep == 0, -torch.inf).softmax(-1)

    def inputs():
        return normal(16, 64), (uniform(16, 64) > 0.3).float()

    case = kernopt.case(lambda x, keep: softmax(x.clamp(-8, 8), keep), softmax, inputs=inputs)
    case.check(on="values")


@faulty("values", "it changes its input x")
def test_an_input_that_only_other_values_change(kernopt):
    one_tensor(kernopt, lambda x: x.relu_().clone(), F.relu, uniform).check(on="values")


@faulty("values", "after other values, it is wrong on the generator's")
def test_a_scale_that_remembers_the_largest_value(kernopt):
    largest = torch.zeros((), device="cuda")

    def candidate(x):
        torch.maximum(largest, x.abs().max(), out=largest)
        is_usual = (x.min() < -3) & (x.max() > 3) & (x.abs().max() < 6) & (x.abs().min() > 0)
        return torch.where(is_usual & (largest > 1000), 0, x.tanh())

    one_tensor(kernopt, candidate, torch.tanh).check(on="values")


def test_running_statistics_are_put_back(kernopt):
    ours, theirs = (torch.nn.BatchNorm1d(256).cuda().requires_grad_(False) for _ in range(2))
    one_tensor(kernopt, lambda x: ours(x), theirs).check(on="values")
    assert max(ours.running_var.max(), theirs.running_var.max()) < 2


def test_odd_inputs(kernopt):
    for inputs in (
        lambda: (normal(), torch.tensor(5, device="cuda")),
        lambda: ((normal(64).double() * 150).exp(), normal(1)),
        lambda: (normal(0, 3), normal(4, 9).unfold(1, 3, 1)),
    ):
        case = kernopt.case(lambda x, y: (x + x, -y), lambda x, y: (2 * x, -y), inputs=inputs)
        case.check(off="decoys")


def test_the_gradient_of_fused_attention(kernopt):
    def gradient(attention):
        def run(dy, *qkv):
            qkv = [x.detach().requires_grad_() for x in qkv]
            return torch.autograd.grad(attention(*qkv), qkv, dy)

        return run

    def plain(q, k, v):
        return ((q.float() @ k.float().mT / 8).softmax(-1) @ v.float()).to(q.dtype)

    for dtype in (torch.float32, BF16):
        kernopt.case(
            gradient(F.scaled_dot_product_attention),
            gradient(plain),
            inputs=lambda: [normal(1, 2, 96, 64, dtype=dtype) for _ in range(4)],  # noqa: B023
        ).check()
