"""Tolerances and switches, as users give them."""

import math
import random

import numpy
import pytest
import torch

from pytest_kernopt import SetupError
from pytest_kernopt.core.settings import CheckSwitches, Tolerance
from pytest_kernopt.runs.history.records import checks_off_in_scope


@pytest.mark.parametrize(
    "bad", [-1, -1e-9, math.nan, "1e-3", [1], {"output": -1}, 1j, torch.ones(2)]
)
def test_a_bad_tolerance_is_named(bad):
    with pytest.raises(SetupError, match=r"^rtol .*from 0 up"):
        Tolerance.checked(0, bad)


@pytest.mark.parametrize("good", [0, 2, 0.5, math.inf, numpy.float32(0.5), torch.tensor(0.5)])
def test_any_kind_of_number_is_a_tolerance(good):
    assert Tolerance.checked(good, None) == Tolerance(float(good), None)


def test_switches_act_as_if_all_were_spelt_out():
    rng, names = random.Random(0), {"a", "b", "c"}
    for _ in range(300):
        switches, expected = CheckSwitches(), dict.fromkeys(names)
        for _ in range(rng.randint(0, 3)):
            on, off = (rng.sample([*sorted(names), "all"], rng.randint(0, 2)) for _ in range(2))
            switches = switches.switched(",".join(on), off)
            for listed, state in ((on, True), (off, False)):
                expected.update(dict.fromkeys(names if "all" in listed else listed, state))
        assert {name: switches.state(name) for name in names} == expected


@pytest.mark.parametrize("bad", [None, 5, True, ["state", 5]])
def test_switches_take_only_names(bad):
    with pytest.raises(SetupError, match="`off`"):
        CheckSwitches().switched(off=bad)


def test_a_run_with_all_checks_off_keeps_the_scope_of_format_1():
    stored = checks_off_in_scope(CheckSwitches().switched(on="strided", off="all"))
    assert (len(stored), stored[0], stored[-1]) == (18, "bounds", "tolerance")
    assert checks_off_in_scope(CheckSwitches().switched("state", "timed,state")) == (
        "state",
        "timed",
    )
