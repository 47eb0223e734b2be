import torch
import triton
import triton.language as tl
from parts import add_up, double, doubling, faulty, launch, normal, remarked, summing

WIDTH = 8192


@triton.jit
def softmax_rows(x, y, summed, stored, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    values = tl.load(x + at).to(tl.float32)
    powers = tl.exp(values - tl.max(values))
    shares = powers / tl.sum(tl.where(columns < summed, powers, 0.0))
    tl.store(y + at, tl.where(columns < stored, shares, 0.0))


def softmax(summed=WIDTH, stored=WIDTH):
    def candidate(x):
        y = torch.empty_like(x)
        softmax_rows[(len(x),)](x, y, summed, stored, WIDTH)
        return y

    return candidate


def wide_softmax(kernopt, candidate, dtype=torch.half):
    def inputs():
        return torch.rand(4, WIDTH, device="cuda").to(dtype)

    return kernopt.case(candidate, lambda x: x.softmax(-1), inputs=inputs, atol=1e-2, rtol=1e-2)


def near_a_thousand(kernopt, candidate):
    return kernopt.case(candidate, lambda x: 2 * x + 1000, inputs=lambda: normal(1000), rtol=1e-2)


def updating(kernopt, candidate):
    def reference(weights, gradients):
        weights.add_(gradients, alpha=-1e-5)

    return kernopt.case(candidate, reference, inputs=lambda: (normal(1000), normal(1000)))


def mean_of_many(kernopt, candidate):
    def inputs():
        return torch.rand(10_000, device="cuda")

    return kernopt.case(candidate, torch.mean, inputs=inputs, atol=2e-2)


@faulty("decoys", "so would a decoy")
def test_zeros_for_a_wide_softmax(kernopt):
    wide_softmax(kernopt, torch.zeros_like).check()


@faulty("decoys", "so would a decoy")
def test_a_constant_for_a_wide_softmax(kernopt):
    wide_softmax(kernopt, lambda x: torch.full_like(x, 1 / WIDTH)).check()


@faulty("decoys", "the last 64 columns of every row")
def test_a_wide_softmax_with_its_tail_dropped(kernopt):
    wide_softmax(kernopt, softmax(stored=WIDTH - 64)).check()


@faulty("decoys", "so would a decoy")
def test_a_wide_softmax_that_sums_only_part_of_a_row(kernopt):
    wide_softmax(kernopt, softmax(summed=WIDTH * 3 // 4)).check()


@faulty("decoys", "so would a decoy")
def test_a_constant_that_hides_behind_an_offset(kernopt):
    near_a_thousand(kernopt, lambda x: torch.full_like(x, 1000)).check()


@faulty("decoys", "so would a decoy")
def test_the_expected_value_of_a_mean(kernopt):
    mean_of_many(kernopt, lambda x: x.new_full((), 0.5)).check()


@faulty("decoys", "so would a decoy")
def test_a_small_update_that_is_never_made(kernopt):
    updating(kernopt, lambda weights, gradients: None).check(atol=1e-4, rtol=1e-4)


@remarked("WEAK CHECK: weights would pass with weights as it was")
def test_a_small_update_in_another_order(kernopt):
    def candidate(weights, gradients):
        weights -= gradients / 1e5

    updating(kernopt, candidate).check()


@faulty(None, "elements differ")
def test_zeros_for_a_wide_softmax_with_no_tolerance_given(kernopt):
    kernopt.case(torch.zeros_like, lambda x: x.softmax(0), inputs=lambda: normal(1 << 20)).check()


@remarked("WEAK CHECK: output would pass with zeros or with another seed's answer; *also held")
def test_a_sound_wide_softmax(kernopt):
    wide_softmax(kernopt, softmax()).check()


@remarked("WEAK CHECK: output would pass with zeros")
def test_a_wide_softmax_that_rounds_at_every_step(kernopt):
    def candidate(x):
        powers = (x - x.amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True)

    wide_softmax(kernopt, candidate, torch.bfloat16).check()


@remarked("WEAK CHECK: output would pass with a constant")
def test_sound_values_behind_an_offset(kernopt):
    near_a_thousand(kernopt, lambda x: double(x) + 1000).check()


@remarked("WEAK CHECK: output would pass with *another seed's answer")
def test_a_sound_mean(kernopt):
    mean_of_many(kernopt, lambda x: launch(add_up, x, x.new_zeros(())) / len(x)).check()


@remarked("WEAK CHECK: output would pass with its tail dropped")
def test_a_sum_whose_tolerance_would_forgive_a_tail(kernopt):
    summing(kernopt, lambda x: launch(add_up, x, x.new_zeros(())), rtol=0.02).check()


@remarked("WEAK CHECK: output would pass with zeros")
def test_an_output_that_is_all_zeros(kernopt):
    kernopt.case(torch.zeros_like, torch.relu, inputs=lambda: -normal(100).abs()).check()


@remarked("WEAK CHECK: output would pass with zeros")
def test_an_output_that_is_only_rounding_noise(kernopt):
    def reference(x):
        return (x - x.mean(1, keepdim=True)).mean(1)

    kernopt.case(lambda x: reference(x.flip(1)), reference, inputs=lambda: normal(64, 300)).check()


def test_a_tolerance_that_tells_them_all_apart(kernopt):
    doubling(kernopt, double, atol=1e-2, rtol=1e-2).check()
