"""The statistics behind a verdict, on seeded samples."""

import itertools
import math
import random

import pytest

from pytest_kernopt.core import stats
from pytest_kernopt.core.stats import Speedup
from pytest_kernopt.harness.timing.measure import Sample
from pytest_kernopt.harness.timing.turns import interleave
from pytest_kernopt.runs.history.records import Comparison
from pytest_kernopt.runs.history.verdicts import judge

NOISES = {
    "steady": lambda rng, call: rng.lognormvariate(0, 0.003),
    "noisy": lambda rng, call: rng.lognormvariate(0, 0.02),
    "spikes": lambda rng, call: rng.lognormvariate(0, 0.005) * (5 if rng.random() < 0.05 else 1),
    "drift": lambda rng, call: rng.lognormvariate(0, 0.003) * (1 + 0.002 * call),
    "every second call": lambda rng, call: rng.lognormvariate(0, 0.003) * (1 + 0.03 * (call % 2)),
}


class Machine:
    """A timer and its clock, on which each side takes its time, disturbed by `noise`."""

    def __init__(self, times_us, noise, seed):
        self.times_us, self.noise, self.rng = times_us, noise, random.Random(seed)
        self.sides, self.now_s = [], 0.0

    def sample(self, work, count, host_us):
        samples = []
        for _ in range(count):
            work.prepare()
            work.call()
            time_us = self.times_us[self.sides[-1]] * self.noise(self.rng, len(self.sides))
            self.now_s += time_us / 1e6 + 1e-4
            samples.append(Sample(time_us))
        return samples

    def duel(self):
        def prepare(side):
            return lambda: self.sides.append(side)

        return interleave(self, prepare, 1.0, 2.0, lambda: self.now_s, self.rng)

    def reason(self):
        times = self.duel()
        comparison = Comparison(0, stats.of_pairs(*times), {}, 0.01, stats.of_means(*times))
        return judge(comparison).reason


@pytest.mark.parametrize("noise", NOISES)
def test_noise_is_no_verdict_and_hides_no_gain_of_two_percent(noise):
    same = [Machine((100, 100), NOISES[noise], seed).reason() for seed in range(40)]
    gain = [Machine((102, 100), NOISES[noise], seed).reason() for seed in range(40)]
    assert set(same) == {"no_gain"}
    assert gain.count("faster") >= 39


def test_a_slow_call_on_a_noisy_machine_gets_more_pairs_than_its_time_allows():
    calm, wild = (
        Machine((1e6, 1e6), lambda rng, now_s, by=by: rng.lognormvariate(0, by), 0)
        for by in (0.001, 1)
    )
    assert (len(calm.duel()[0]), len(wild.duel()[0])) == (8, 40)


def test_the_order_within_each_pair_is_random():
    machine = Machine((1, 1), NOISES["noisy"], 0)
    machine.duel()
    first, second = machine.sides[::2], machine.sides[1::2]
    assert all(one != other for one, other in zip(first, second, strict=True))
    assert 0.4 < sum(first) / len(first) < 0.6
    assert 0.4 < sum(one == other for one, other in itertools.pairwise(first)) / len(first) < 0.6


def test_a_slow_kernel_gets_the_fewest_pairs():
    assert len(Machine((1e6, 1e6), NOISES["noisy"], 0).duel()[0]) == stats.MIN_PAIRS


@pytest.mark.parametrize("estimate", [stats.of_pairs, stats.of_means, stats.of_separate])
@pytest.mark.parametrize("pairs", [8, 50])
def test_intervals_hold_the_truth(estimate, pairs):
    rng, misses = random.Random(pairs), 0
    for _ in range(500):
        before, after = ([t * rng.lognormvariate(0, 0.1) for _ in range(pairs)] for t in (3, 2))
        found = estimate(before, after)
        misses += not found.low <= 1.5 <= found.high
    assert misses <= 12


@pytest.mark.parametrize(("degrees", "quantile"), [(5, 4.032), (10, 3.169), (100, 2.626)])
def test_students_t_against_the_table(degrees, quantile):
    assert stats.student_t(degrees) == pytest.approx(quantile, rel=1e-3)


def test_combining():
    double, half = Speedup.around(2, 0.03), Speedup.around(0.5, 0.04)
    assert (double.then(half).value, double.then(half).error) == pytest.approx((1, 0.05))
    mean = stats.weighted([double, Speedup.around(8, 0.04)], [1, 1])
    assert (mean.value, mean.error) == pytest.approx((4, 0.025))
    assert double.inverse().high == pytest.approx(0.5 * math.exp(0.03))


@pytest.mark.parametrize(
    ("median", "mean", "reason"),
    [
        ((1.02, 1.011, 1.03), None, "faster"),
        ((1.012, 1.009, 1.015), None, "no_gain"),
        ((1.0, 0.9, 1.005), None, "no_gain"),
        ((0.98, 0.97, 0.989), (2, 1.9, 2.1), "slower"),
        ((1.0, 0.999, 1.001), (1.2, 1.1, 1.3), "lower_mean"),
        ((1.05, 0.95, 1.15), None, "too_noisy"),
    ],
)
def test_verdicts(median, mean, reason):
    assert (
        judge(Comparison(0, Speedup(*median), {}, 0.01, mean and Speedup(*mean))).reason == reason
    )
