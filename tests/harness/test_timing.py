"""The sampling loop, its rules and the trace, with a simulated device and clock."""

import itertools
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from pytest_kernopt.backends.nvidia import helper_kernels
from pytest_kernopt.backends.torch.trace import FENCE, FLUSH, HOLD, Activity, span_us, split_calls
from pytest_kernopt.core.settings import Sampling
from pytest_kernopt.core.stats import median_interval
from pytest_kernopt.harness.timing.measure import MAX_SAMPLES, Sample, Workload, measure


class SimulatedDevice:
    """Each call takes the next of `durations_us`, and the clock moves by as much."""

    name, cache, notes = "cupti", "cold", ()

    def __init__(self, durations_us):
        self.durations_us = iter(durations_us)
        self.now_s = 0.0

    def call(self):
        duration_us = next(self.durations_us)
        self.now_s += duration_us / 1e6
        return duration_us

    def synchronize(self):
        pass

    def sample(self, work, count, host_us):
        return [Sample(work.call(), 1) for _ in range(count)]

    def measure(self, **sampling):
        return measure(self, Workload(self.call), Sampling(**sampling), lambda: self.now_s)


def noisy(median_us, noise, seed=0):
    rng = random.Random(seed)
    return (median_us * rng.lognormvariate(0, noise) for _ in itertools.count())


def test_steady_samples_stop_early():
    timing = SimulatedDevice(noisy(100, 0.005)).measure()
    assert (timing.stopped_by, timing.notes) == ("precision", ())
    assert len(timing.samples_us) <= 100
    assert timing.median_us == pytest.approx(100, rel=0.005)


def test_a_slow_start_is_warmed_away():
    ramp = (1000 + 500 * (1 - step / 150) for step in range(150))
    timing = SimulatedDevice(itertools.chain(ramp, noisy(1000, 0.001))).measure()
    assert max(timing.samples_us) < 1010


def test_a_trend_that_never_settles_is_flagged():
    timing = SimulatedDevice(itertools.count(1000, 1)).measure()
    assert any("drifted by +" in note for note in timing.notes)


@pytest.mark.parametrize(("median_us", "limit"), [(10, "sample limit"), (5000, "time limit")])
def test_noise_ends_at_a_hard_limit_and_is_flagged(median_us, limit):
    device = SimulatedDevice(noisy(median_us, 0.8))
    timing = device.measure()
    assert timing.stopped_by == limit
    assert len(timing.samples_us) <= MAX_SAMPLES
    assert device.now_s < 2
    assert any(note.startswith("noisy") for note in timing.notes)


def test_a_slow_kernel_gets_the_least_number_of_samples():
    assert len(SimulatedDevice(noisy(3e6, 0.001)).measure(min_samples=5).samples_us) == 5


@pytest.mark.parametrize(("warmup", "repeat"), [(0, 1), (7, 333)])
def test_fixed_counts_are_exact(warmup, repeat):
    timing = SimulatedDevice(noisy(10, 0.001)).measure(warmup=warmup, repeat=repeat)
    assert (timing.warmup_samples, len(timing.samples_us)) == (warmup, repeat)


@pytest.mark.parametrize("count", [6, 11, 20, 40, 200])
def test_the_medians_interval_covers_the_true_median(count):
    rng = random.Random(count)
    intervals = [
        median_interval([rng.lognormvariate(0, 1) for _ in range(count)]) for _ in range(1000)
    ]
    assert sum(low <= 1 <= high for low, high in intervals) >= 940
    if count == 200:
        assert max(high / low for low, high in intervals) < 2


def simulated_trace(rng, calls):
    trace, spans_us, now = [], [], 0
    for _ in range(calls):
        work = [
            Activity("work", start := now + 30 + rng.randrange(500), start + rng.randrange(1, 400))
            for _ in range(rng.randint(1, 4))
        ]
        spans_us.append((max(w.end_ns for w in work) - min(w.start_ns for w in work)) / 1000)
        trace += [Activity(FLUSH, now, now + 9), Activity(HOLD, now + 10, now + 29), *work]
        trace += [
            Activity(FENCE, now + 1000, now + 1001),
            Activity("other", now + 1010, now + 1020),
        ]
        now += 2000
    return trace, spans_us


def test_a_trace_in_any_order_gives_each_calls_span():
    rng = random.Random(0)
    for _ in range(100):
        trace, spans_us = simulated_trace(rng, rng.randint(1, 6))
        rng.shuffle(trace)
        assert list(map(span_us, split_calls(trace))) == spans_us


def test_lost_marks_lose_calls_but_never_merge_them():
    rng = random.Random(1)
    for _ in range(300):
        trace, spans_us = simulated_trace(rng, 5)
        lost = rng.sample(
            [each for each in trace if each.name in (FLUSH, FENCE)], rng.randint(1, 4)
        )
        found = list(map(span_us, split_calls(each for each in trace if each not in lost)))
        assert len(found) < 5
        assert set(found) <= set(spans_us)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.slow
def test_the_timers_kernels_assemble(tmp_path, arch):
    ptx, cubin = Path(helper_kernels.__file__).with_suffix(".ptx"), tmp_path / "helpers.cubin"
    subprocess.run(["nvcc", "-cubin", f"-arch={arch}", ptx, "-o", cubin], check=True)
    assert all(name.encode() in cubin.read_bytes() for name in (FLUSH, HOLD, FENCE))
