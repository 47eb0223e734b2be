"""Problems with more than one right answer: ties, quantised codes and random outputs."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from parts import faulty, launch, normal, offsets_of, remarked

from pytest_kernopt import compare

BF16 = torch.bfloat16


@triton.jit
def last_largest(x, y, SHIFT: tl.constexpr):
    at = tl.arange(0, 64)
    row = tl.load(x + 64 * tl.program_id(0) + at)
    tl.store(y + tl.program_id(0), (tl.max(tl.where(row == tl.max(row), at, 0)) + SHIFT) % 64)


@triton.jit
def drop(x, y, n, gain, seed, SAME_BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    chance = tl.rand(seed, tl.arange(0, BLOCK) if SAME_BLOCKS else at)
    tl.store(y + at, tl.where(chance < 0.3, 0.0, gain * tl.load(x + at, at < n)), at < n)


@triton.jit
def to_int8(x, codes, scales, ROUNDS: tl.constexpr):
    at = 256 * tl.program_id(0) + tl.arange(0, 256)
    row = tl.load(x + at)
    scale = (tl.max(tl.abs(row)) / 127).to(tl.bfloat16).to(tl.float32)
    steps = tl.clamp(row / scale, -127, 127)
    tl.store(codes + at, (tl.floor(steps + 0.5) if ROUNDS else steps).to(tl.int8))
    tl.store(scales + tl.program_id(0), scale)


def choosing(kernopt, shift=0, **options):
    def candidate(x):
        y = x.new_empty(len(x), dtype=torch.int64)
        last_largest[(len(x),)](x, y, shift)
        return y

    inputs = lambda: normal(8, 64).clamp(max=1)  # noqa: E731
    return kernopt.case(candidate, lambda x: x.argmax(-1), inputs=inputs, **options)


def top_four(kernopt, candidate):
    inputs = lambda: normal(64, 128).mul(4).round()  # noqa: E731
    return kernopt.case(candidate, lambda x: tuple(x.topk(4)), inputs=inputs)


def from_the_end(x):
    values, indices = x.flip(-1).sort(descending=True, stable=True)
    return values[:, :4].clone(), 127 - indices[:, :4]


def dropping(kernopt, gain=1 / 0.7, same_blocks=False):
    def candidate(x):
        seed = int(torch.randint(2**31 - 1, (), device="cpu"))
        return launch(drop, x, torch.empty_like(x), gain, seed, same_blocks)

    size = 2048 if same_blocks else 512
    return kernopt.case(candidate, lambda x: F.dropout(x, 0.3), inputs=lambda: normal(size))


def quantising(kernopt, rounds):
    def candidate(x):
        codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), 1)
        to_int8[(len(x),)](x, codes, scales, rounds)
        return codes, scales

    def reference(x):
        scales = x.abs().amax(-1, keepdim=True) / 127
        return (x / scales).round().to(torch.int8), scales

    return kernopt.case(candidate, reference, inputs=lambda: normal(4, 256))


@faulty(None, "ties explain it*compare=compare.ties()")
def test_another_tie_with_no_comparison(kernopt):
    choosing(kernopt).check()


@faulty(None, "in another order*compare.ties(ordered=False)")
def test_another_order_with_no_comparison(kernopt):
    top_four(kernopt, lambda x: tuple(part.flip(-1) for part in from_the_end(x))).check()


@faulty(None, "is random*Their distribution is the reference's*compare.distribution()")
def test_other_random_numbers_with_no_comparison(kernopt):
    dropping(kernopt).check()


@faulty(None, "as quantised codes*compare.quantised()")
def test_other_codes_with_no_comparison(kernopt):
    quantising(kernopt, rounds=True).check()


@faulty(None, "compare: *the scores at output")
def test_an_index_that_is_off_by_one(kernopt):
    choosing(kernopt, shift=1, compare=compare.ties()).check()


@faulty(None, "compare: *twice")
def test_a_tie_that_is_picked_twice(kernopt):
    def candidate(x):
        values = x.topk(4).values
        return values, (x[:, None] == values[..., None]).int().argmax(-1)

    top_four(kernopt, candidate).check(compare=compare.ties())


@faulty(None, "compare: output is not distributed")
def test_dropout_with_no_gain(kernopt):
    dropping(kernopt, gain=1.0).check(compare=compare.distribution())


@faulty(None, "its own random offsets")
def test_dropout_with_one_mask_for_every_block(kernopt):
    dropping(kernopt, same_blocks=True).check(compare=compare.distribution())


@faulty(None, "steps nearer to zero")
def test_codes_that_are_truncated(kernopt):
    quantising(kernopt, rounds=False).check(compare=compare.quantised())


@faulty(None, "compare: it returned False")
def test_a_comparison_that_returns_false(kernopt):
    case = kernopt.case(torch.neg, torch.abs, inputs=lambda: normal(64))
    case.check(compare=lambda actual, expected, x: (actual >= 0).all())


@faulty("inputs", "it changes its input x")
def test_the_other_checks_still_apply(kernopt):
    def candidate(x):
        found = from_the_end(x)
        x.zero_()
        return found

    top_four(kernopt, candidate).check(compare=compare.ties())


@faulty("values", "all negative values")
def test_other_values_go_through_the_comparison(kernopt):
    case = kernopt.case(
        lambda x: from_the_end(x.relu()), lambda x: tuple(x.topk(4)), inputs=lambda: normal(64, 128)
    )
    case.check(compare=compare.ties(), on="values")


@remarked("WEAK CHECK: output would pass with zeros")
def test_a_comparison_that_cannot_fail(kernopt):
    case = kernopt.case(torch.neg, torch.abs, inputs=lambda: normal(64))
    case.check(compare=lambda actual, expected: None)


def test_other_ties(kernopt):
    choosing(kernopt, compare=compare.ties()).check()
    case = top_four(kernopt, from_the_end)
    case.check(compare=compare.ties(), on="values")
    case.benchmark()


def test_other_random_numbers(kernopt):
    dropping(kernopt).check(compare=compare.distribution())


def test_other_codes(kernopt):
    quantising(kernopt, rounds=True).check(compare=compare.quantised())


def test_dropout_agrees_with_itself(kernopt):
    case = kernopt.case(
        lambda x: F.dropout(x, 0.3), torch.nn.Dropout(0.3), inputs=lambda: normal(999)
    )
    case.check(on="values")
    case.benchmark()


def test_a_threshold_that_a_rounding_tips(kernopt):
    def candidate(x):
        return x * (x.bfloat16() > 0.7)

    case = kernopt.case(candidate, lambda x: x * (x > 0.7), inputs=lambda: normal(20_000))
    case.check(compare=compare.matching(0.995))
