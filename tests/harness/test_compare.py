"""Comparing outputs, and cloning inputs."""

import collections
import dataclasses
import random
import threading
import types

import numpy as np
import pytest
import torch

from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.cloning import clone
from pytest_kernopt.harness.tensors.compare import agree, describe, describe_region
from pytest_kernopt.harness.tensors.pairing import pair_up

NAN, INF = float("nan"), float("inf")
tensor = torch.tensor


def report(actual, expected, **given):
    pairing = pair_up({"output": actual}, {"output": expected}, convert=False)
    lines = pairing.odd_forms + pairing.misfits + pairing.unequal
    for pair in pairing.pairs:
        tolerance = Tolerance(**given).over(tolerances.default(pair.precision))
        if not agree(pair.actual, pair.expected, tolerance):
            lines.append(describe(pair, tolerance))
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("shape", "index", "words"),
    [
        ((2, 3, 8, 8), np.s_[..., -3:], "the last 3 columns of every row"),
        ((8, 8), np.s_[-1], "the last row"),
        ((8, 8), np.s_[:2, 3:6], "columns 3 to 5 of the first 2 rows"),
        ((4, 8, 8), np.s_[1], "everything at index 1 of dimension 0"),
        ((4, 8, 8), np.s_[2:, :, 0], "the first column of every row at the last 2 indices of dim"),
        ((100,), np.s_[96:], "the last 4 elements"),
        ((100,), np.s_[1::2], "elements 1 to 99 in steps of 2"),
        ((100,), [[3, 50]], "elements 3, 50"),
        ((100,), [[3, 5, 6, 20, 50]], "5 elements between 3 and 50"),
        ((4, 4), np.s_[2, 3], "only [2, 3]"),
        ((4, 4), np.s_[:], "every element"),
        ((4, 4), [[0, 1, 2, 3], [0, 1, 2, 3]], "scattered over the whole tensor"),
        ((4, 4), [[0, 1], [3, 2]], "scattered within the last 2 columns of the first 2 rows"),
        ((4, 4), [[2, 3, 3, 3, 3], [3, 0, 1, 2, 3]], "the last 5 elements, in row-major order"),
    ],
)
def test_regions_in_words(shape, index, words):
    wrong = torch.zeros(shape, dtype=torch.bool)
    wrong[tuple(index) if isinstance(index, list) else index] = True
    assert describe_region(wrong).startswith(words)


def test_planted_errors_are_counted_and_the_worst_is_found():
    rng = random.Random(0)
    for _ in range(200):
        shape = [rng.randint(2, 5) for _ in range(rng.randint(1, 4))]
        expected = torch.ones(shape[::-1]).permute(*reversed(range(len(shape))))
        actual = expected.contiguous().clone()
        places = rng.sample(range(actual.numel()), rng.randint(1, actual.numel()))
        for size, place in enumerate(places, 1):
            actual.view(-1)[place] += size
        worst = [int(each) for each in np.unravel_index(places[-1], shape)]
        text = report(actual, expected)
        assert text.startswith(f"{len(places)} of {actual.numel()} elements differ")
        assert f"worst error: {len(places)} at {worst}" in text


def test_an_error_in_a_later_chunk_is_found():
    expected = torch.zeros(9_000_000, dtype=torch.int8)
    actual = expected.clone()
    actual[5], actual[-1] = 1, 9
    assert "worst error: 9 at [8999999]" in report(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (tensor([NAN, 1]), tensor([1.0, 1]), "1 of them are NaN"),
        (tensor([1.0]), tensor([NAN]), "expected nan"),
        (tensor([1e30]), tensor([INF]), "expected inf"),
        (tensor([2**60 + 1]), tensor([2**60]), "got 1152921504606846977"),
        (tensor([True]), tensor([False]), "1 of 1"),
        (tensor([1j]), tensor([1 + 0j]), "1 of 1"),
        (torch.ones(1), torch.ones(()), "has shape [1]; the reference's has []"),
        (torch.ones(1).half(), torch.ones(1), "has dtype torch.float16"),
        (None, torch.ones(1), "Does the candidate return its output?"),
        ((1.0,), (1.0, 2.0), "has 1 items"),
        ({"a": 1}, {"b": 1}, "has the keys ['a']"),
        ({"a": [1.0, 2.0]}, {"a": [1.0, 3.0]}, "output['a'][1]"),
        (np.zeros(2), np.ones(2), "2 of 2"),
        ("a", "b", "output is 'a', not 'b'"),
        (types.SimpleNamespace(x=1), types.SimpleNamespace(x=2), "output.x"),
    ],
)
def test_differences(actual, expected, words):
    assert words in report(actual, expected)
    assert report(clone(expected), expected) == ""


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
)
def test_default_tolerances_allow_one_rounding_and_no_gross_error(dtype):
    exact = tensor([1.0, 16.0], dtype=torch.float64)
    assert not report((exact * (1 + torch.finfo(dtype).eps)).to(dtype), exact.to(dtype))
    assert report((exact * 1.5).to(dtype), exact.to(dtype))


def test_clones_keep_layout_and_aliasing_and_share_nothing_with_the_original():
    base = torch.arange(12.0).reshape(3, 4)
    pair = collections.namedtuple("Pair", "view holder")(base[1:].T, types.SimpleNamespace(x=base))
    derived = torch.ones(2, requires_grad=True) * 2
    whole, (view, holder), tracked, module = clone((base, pair, derived, torch))
    assert (view.stride(), view.storage_offset()) == ((1, 4), 4)
    whole.zero_()
    assert not view.any()
    assert not holder.x.any()
    assert base.sum() == 66
    assert tracked.requires_grad
    assert module is torch


def test_a_handle_does_not_keep_its_neighbours_from_being_cloned():
    @dataclasses.dataclass(slots=True)
    class Data:
        pair: tuple
        lock: object

    pair = collections.namedtuple("Pair", "tracked module")
    data = Data(pair(torch.ones(2, requires_grad=True) * 2, torch), threading.Lock())
    copied = clone(data)
    assert copied.lock is data.lock
    assert copied.pair.tracked.data_ptr() != data.pair.tracked.data_ptr()
    assert not report((copied.pair, copied.lock), (data.pair, data.lock))
