"""The statistics of an error as a whole, on seeded random outputs."""

import numpy
import pytest
import torch

from pytest_kernopt.harness.tensors.accuracy import Accuracy
from pytest_kernopt.harness.tensors.jitter import Jitter
from pytest_kernopt.harness.tensors.pairing import Pair

HALVES = [torch.float16, torch.bfloat16]
SHAPES = {
    "normal": lambda x: x,
    "positive": lambda x: x.abs() + 1,
    "heavy tails": lambda x: (2 * x).exp(),
    "half zeros": lambda x: x.relu(),
}


def drawn(seed, size, shape="normal"):
    generator = torch.Generator().manual_seed(seed)
    values, noise = torch.randn(2, size, generator=generator, dtype=torch.float64)
    return SHAPES[shape](values), noise


def judged(actual, exact, dtype, expected=None, inputs=None, jittered=()):
    """Return the finding, after making sure that the quick test would not have hidden it."""
    expected = (exact if expected is None else expected).to(dtype)
    measure = Accuracy(Pair("y", actual.to(dtype), expected, dtype), inputs or {}, inputs or ())
    sample = measure.sample(actual.to(dtype))
    is_plain = measure.is_plainly_right(sample)
    measure.use_exact(exact)
    finding = measure.finding(sample, [measure.sample(one) for one in jittered])
    assert not (finding and is_plain)
    return finding


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_few_roundings_pass_at_any_size(dtype, shape):
    for seed, size in enumerate([1, 3, 17, 40, 200, 5000] * 4):
        exact, _ = drawn(seed, size, shape)
        actual = exact
        for factor in (0.37, 1.9, 0.61):
            actual = (actual * factor).to(dtype).double() / factor
        assert judged(actual, exact, dtype) is None, (seed, size)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("shape", ["normal", "positive", "half zeros"])
def test_one_percent_of_noise_or_of_scale_is_found(dtype, shape):
    for seed in range(3):
        exact, noise = drawn(seed, 5000, shape)
        assert "L2 error" in judged(exact * (1 + 0.012 * noise), exact, dtype)
        assert "too small" in judged(exact * 0.99, exact, dtype)
        assert "too large" in judged(exact * 1.01, exact, dtype)


def test_a_noisy_reference_allows_noise_but_no_bias():
    exact, noise = drawn(0, 20_000)
    expected = exact + 0.01 * noise
    assert judged(exact + 0.02 * noise.flip(0), exact, torch.bfloat16, expected) is None
    assert "biased" in judged(expected * 1.02, exact, torch.bfloat16, expected)


def test_what_a_jitter_moves_is_allowed():
    exact, noise = drawn(0, 5000)
    actual, moved = exact + 0.02 * noise, exact + 0.015 * noise.flip(0)
    assert judged(actual, exact, torch.bfloat16)
    assert judged(actual, exact, torch.bfloat16, jittered=[moved]) is None


def test_no_constant_that_is_rounded_to_bfloat16_is_a_fault():
    x = drawn(0, 4000)[0].bfloat16().double()
    for factor in numpy.random.default_rng(0).uniform(1, 1.1, 60):
        rounded = float(torch.tensor(factor).bfloat16())
        assert judged(x * rounded, x * factor, torch.bfloat16) is None, factor


@pytest.mark.parametrize("seed", range(3))
def test_truncation_is_found_unless_the_reference_truncates_too(seed):
    exact, _ = drawn(seed, 2000)
    cut = (exact.float().view(torch.int32) & -65536).view(torch.float32)
    assert "truncates" in judged(cut, exact, torch.bfloat16)
    assert judged(cut, exact, torch.bfloat16, expected=cut) is None


def test_equal_values_and_a_fill_give_no_statistics():
    constant = torch.full((5000,), 0.7, dtype=torch.float64)
    assert judged(constant * 1.012, constant, torch.bfloat16) is None
    exact, _ = drawn(0, 5000)
    masked = exact.where(exact > 0, -1e9)
    assert "too large" in judged(masked.where(exact <= 0, 1.02 * exact), masked, torch.bfloat16)


@pytest.mark.parametrize(("dtype", "rate"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_an_update_is_judged_by_its_change(dtype, rate):
    start, step = (values.to(dtype) for values in drawn(0, 5000))
    exact, half = (start.double() + share * rate * step.double() for share in (1, 0.5))
    assert judged(half, exact, dtype) is None
    assert "its change to w" in judged(half, exact, dtype, inputs={"w": start})
    assert judged(exact, exact, dtype, inputs={"w": start}) is None


def test_the_errors_on_record_are_the_plain_norms():
    exact, noise = drawn(0, 5000)
    actual, expected = (exact + 0.01 * noise).bfloat16(), exact.bfloat16()
    measure = Accuracy(Pair("y", actual, expected, torch.bfloat16), {})
    measure.use_exact(exact)
    errors = measure.errors(measure.sample(actual))
    ours, theirs = (float((side - exact).norm() / exact.norm()) for side in (actual, expected))
    assert errors.candidate == pytest.approx(ours, rel=1e-3)
    assert errors.reference == pytest.approx(theirs, rel=1e-3)
    assert errors.rounding == pytest.approx(errors.reference, rel=0.05)


def test_a_jitter_has_its_size_and_draws_anew():
    x, ones = drawn(0, 100)[0], torch.ones(10_000)
    jitter = Jitter(1e-3, {"x": x, "mask": (x > 0).float(), "labels": x.abs().round()})
    assert list(filter(jitter.moves, ["x", "mask", "labels"])) == ["x"]
    first, second = jitter.moved("x", ones) - 1, jitter.moved("x", ones) - 1
    assert first.std() == pytest.approx(1e-3, rel=0.03)
    assert (first - second).std() > 1e-3
    assert torch.equal(ones, torch.ones(10_000))
