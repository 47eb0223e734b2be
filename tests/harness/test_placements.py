"""Placements, series of calls and the line at which a call waits, as far as a CPU shows them."""

import collections
import io
import random
import statistics
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pytest_kernopt.backends.torch.trace import Activity
from pytest_kernopt.core.settings import Sampling
from pytest_kernopt.core.stats import median_interval, of_placed_pairs, placement_of, relative_error
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.benchmark import TimedCalls
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.spec import Inputs
from pytest_kernopt.harness.timing.measure import Plan, Sample, Workload, measure
from pytest_kernopt.harness.timing.placements import Placements, plan_for
from pytest_kernopt.harness.timing.timers import WallTimer, sample_of
from pytest_kernopt.harness.timing.turns import interleave
from pytest_kernopt.harness.timing.waiting import line_reached

MB = 1 << 20


@pytest.mark.parametrize(
    ("cache", "nbytes", "free", "plan"),
    [
        ("cold", 32 * MB, 1 << 40, Plan(8)),
        ("cold", 32 * MB, 512 * MB, Plan(1)),
        ("cold", 1024 * MB, 1 << 40, Plan(1)),
        ("cold", 0, 1 << 40, Plan(1)),
        ("warm", MB, 1 << 40, Plan(8, reads_ahead=True)),
        ("steady", 25 * MB, 1 << 40, Plan(1, 4, 8)),
        ("steady", 0, 1 << 40, Plan(1, 32, 32)),
        ("steady", 4096 * MB, 1 << 40, Plan(1, 1, 1)),
    ],
)
def test_the_plan(cache, nbytes, free, plan):
    assert plan_for(cache, nbytes, 50 * MB, lambda needed: needed <= free) == plan


def test_the_interval_covers_what_placements_add():
    rng, covered, covered_by_one = random.Random(0), 0, 0
    for _ in range(400):
        levels = [rng.gauss(8, 0.06) for _ in range(8)]
        samples = [rng.gauss(levels[placement_of(n, 8)], 0.02) for n in range(80)]
        covered += abs(8 / statistics.median(samples) - 1) <= relative_error(samples, 8)
        low, high = median_interval(samples)
        covered_by_one += low <= 8 <= high
    assert covered >= 0.95 * 400 > 0.7 * 400 > covered_by_one


def test_a_speedups_interval_covers_each_placements_ratio():
    theirs = [10 + placement_of(n, 8) / 10 for n in range(400)]
    assert of_placed_pairs(theirs, [10] * 400, 1).error < 0.005
    speedup = of_placed_pairs(theirs, [10] * 400, 8)
    assert (speedup.low, speedup.high) == pytest.approx((1, 1.07))


def test_a_slow_first_call_on_each_placement_does_not_widen_the_interval():
    assert median_interval([900, 8, 8, 8, 8] * 8 + [900], 8) == (8, 8)


class Retrying:
    """A timer that takes each batch twice, and whose samples are what the call returns."""

    name, cache, notes = "cupti", "cold", ()

    def synchronize(self):
        pass

    def sample(self, work, count, host_us):
        return [Sample(work.prepare() or work.call()) for _ in range(2 * count)][count:]


def test_a_samples_number_tells_its_placement():
    now = [0]

    def move_to(number):
        now[0] = placement_of(number, 8)

    def call():
        return 100 + now[0]

    work = Workload(call, plan=Plan(8), move_to=move_to)
    timing = measure(Retrying(), work, Sampling(warmup=3, repeat=97))
    in_turns = interleave(Retrying(), lambda side: call, 1, 0.01, plan=Plan(8), move_to=move_to)
    assert timing.placements == 8
    for samples in (timing.samples_us, *in_turns):
        assert list(samples) == [100 + placement_of(n, 8) for n in range(len(samples))]
        assert max(samples) == 107


def arguments(value):
    return Arguments(Inputs((torch.full((1000,), value),)), ("x",))


def test_inputs_and_outputs_move():
    sources, seen = [arguments(1.0), arguments(2.0)], {}
    placements = Placements(sources[0])
    placements.use(Plan(8))
    for number in range(40):
        placements.move_to(number)
        placements.load(source := sources[number % 3 % 2], is_intact=True)
        placements.bind(torch.neg, lambda: None)()
        x, (y,) = placements.arguments[0].tensors["x"], placements.results
        assert torch.equal(y, -source.tensors["x"])
        seen[placement_of(number, 8)] = x.data_ptr(), y.data_ptr()
        del y
    assert len({address for pair in seen.values() for address in pair}) == 16


def test_each_call_of_a_series_has_fresh_inputs_and_the_same_random_numbers():
    placements = Placements(source := arguments(1.0))
    placements.use(Plan(lead_in=2, timed=3))
    for _ in range(2):
        placements.load(source)
        call = placements.bind(lambda x: x.add_(torch.rand(())), lambda: torch.manual_seed(0))
        for _ in range(5):
            call()
        assert len({result.data_ptr() for result in placements.results}) == 5
        assert all(torch.equal(result, placements.results[0]) for result in placements.results)
        assert 1 < placements.results[0][0] < 2


CHANGES = {
    "nothing": lambda data, state: None,
    "a value": lambda data, state: data[0].add_(1),
    "a shape": lambda data, state: data[0].unsqueeze_(0),
    "an item less": lambda data, state: data.pop(),
    "another item": lambda data, state: data.__setitem__(0, data[0] + 1),
    "the order": lambda data, state: data.reverse(),
    "a counter": lambda data, state: setattr(state, "step", state.step + 1),
    "a new attribute": lambda data, state: setattr(state, "cached", None),
}
HIDDEN_STATES = {
    "array": (lambda: np.zeros(1), lambda state: np.add(state, 1, out=state).item()),
    "deque": (collections.deque, lambda state: state.append(0) or len(state)),
    "random": (lambda: random.Random(0), random.Random.random),
    "file": (io.BytesIO, lambda state: state.write(b"x") + state.tell()),
    "generator": (torch.Generator, lambda state: torch.rand((), generator=state).item()),
}


@pytest.mark.parametrize("kind", HIDDEN_STATES)
def test_a_state_that_lies_beside_a_tensor_is_restored_between_calls(kind):
    make, advance = HIDDEN_STATES[kind]
    source = Arguments(Inputs(((torch.ones(2), make()),)), ("data",))
    placements, seen = Placements(source), set()
    for _ in range(4):
        placements.load(source)
        placements.bind(lambda data: seen.add(advance(data[1])), lambda: None)()
        placements.review(source)
    assert len(seen) == 1
    assert placements.arguments[0].changed_from(source) == (["data[1]"] if kind == "array" else [])


@pytest.mark.parametrize("change", CHANGES)
def test_no_timed_call_sees_what_an_earlier_one_did_to_its_arguments(change):
    data, seen = [torch.ones(2), torch.zeros(2)], []
    source = Arguments(
        Inputs((data, SimpleNamespace(step=0, on=(None, torch.half, torch.device("cpu"))))),
        ("data", "state"),
    )

    def call(data, state):
        seen.append((repr((data, state)), data))
        CHANGES[change](data, state)

    placements = Placements(source)
    for _ in range(4):
        placements.load(source)
        placements.bind(call, lambda: None)()
        placements.review(source)
    # Only the quick load hands out the same list again.
    assert (seen[-1][1] is seen[-2][1]) == (change == "nothing")
    calls = TimedCalls(call, InputSet(source, 0), change in ("a value", "a shape"))
    calls.measure(WallTimer(), Sampling(warmup=1, repeat=3))
    assert {text for text, _ in seen} == {repr(source.inputs.args)}


def test_a_series_leaves_out_its_lead_in_and_the_gaps_between_calls():
    lead_in = [Activity("a", 0, 1000), Activity("b", 2000, 3000)]
    starts = (4000, 14_000, 24_000)
    timed = [
        Activity(name, at + own, at + own + 4000)
        for at in starts
        for name, own in (("a", 0), ("b", 5000))
    ]
    assert sample_of(lead_in + timed, Plan(1, 1, 3), True) == Sample(9.0, 2, True, 1.0)
    assert sample_of(lead_in[:1], Plan(1, 1, 3), True).duration_us == 0.25


def test_the_line_at_which_a_call_stands():
    def waits():
        torch.ones(1)
        time.sleep(0.3)

    line = waits.__code__.co_firstlineno + 2
    assert line_reached(waits, 0.05) == f"test_placements.py:{line}: time.sleep(0.3)"
    assert line_reached(lambda: None, 5) is None


def test_a_librarys_line_is_told_but_not_pythons(tmp_path):
    source = "import threading\ndef waits():\n    threading.Event().wait(0.3)\n"
    exec(compile(source, str(tmp_path / "site-packages/library.py"), "exec"), names := {})
    assert line_reached(names["waits"], 0.05) == "library.py:3"
