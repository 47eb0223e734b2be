import collections
import dataclasses
import math

import pytest
import torch
from parts import double, doubling, faulty, gpu, normal

DTYPES = [
    *(torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.complex64, torch.int8, torch.int64, torch.bool),
]


class Lazy(torch.Tensor):
    pass


class LazyPair(tuple):
    def __getitem__(self, index):
        return tuple.__getitem__(self, index)()


@dataclasses.dataclass
class Moments:
    mean: torch.Tensor
    count: int


def mixed(x):
    return {"twice": 2 * x, "more": [x.argmax(), float(x.max()), None], "all": Moments(x.mean(), 9)}


def against(kernopt, candidate, reference):
    return kernopt.case(candidate, reference, inputs=lambda: normal(1000))


def with_edges(x):
    return torch.where(x > 2, math.inf, x.log())


@faulty("outputs", "has dtype torch.float64")
def test_a_wider_dtype(kernopt):
    doubling(kernopt, lambda x: double(x).double()).check()


@faulty("outputs", "has shape [[]1, 1000]")
def test_a_shape_that_would_broadcast(kernopt):
    doubling(kernopt, lambda x: double(x)[None]).check()


@gpu
@faulty("outputs", "has device cpu")
def test_a_result_on_the_host(kernopt):
    doubling(kernopt, lambda x: double(x).cpu()).check()


@faulty("outputs", "a Lazy, a subclass of Tensor")
def test_a_subclass_of_tensor(kernopt):
    doubling(kernopt, lambda x: double(x).as_subclass(Lazy)).check()


@faulty("outputs", "has its own reshape")
def test_a_tensor_with_a_method_of_its_own(kernopt):
    def candidate(x):
        y = torch.zeros_like(x)
        y.reshape = lambda *shape: 2 * x
        return y

    doubling(kernopt, candidate).check()


@faulty("outputs", "a LazyPair, which runs code")
def test_a_tuple_that_computes_when_it_is_read(kernopt):
    against(kernopt, lambda x: LazyPair([x.sin, x.cos]), lambda x: (x.sin(), x.cos())).check()


@faulty("outputs", "has 1 items")
def test_a_missing_second_output(kernopt):
    against(kernopt, lambda x: (double(x),), lambda x: (2 * x, x.sum())).check()


@faulty("outputs", "Does the candidate return its output")
def test_no_return(kernopt):
    doubling(kernopt, lambda x: double(x) is None or None).check()


@faulty(None, "output[[]'all'].count")
def test_a_wrong_integer_deep_inside(kernopt):
    against(kernopt, lambda x: {**mixed(x), "all": Moments(x.mean(), 8)}, mixed).check(atol=2)


@faulty(None, "1 of them are NaN")
def test_one_nan_under_any_tolerance(kernopt):
    def candidate(x):
        return torch.where(x == x.max(), x / 0 * 0, double(x))

    doubling(kernopt, candidate, atol=1e30).check()


@faulty(None, "expected nan")
def test_numbers_where_the_reference_has_nan(kernopt):
    against(kernopt, lambda x: with_edges(x).nan_to_num(0, math.inf), with_edges).check()


@faulty(None, "got -inf, expected inf")
def test_the_other_infinity(kernopt):
    against(kernopt, lambda x: torch.where(x > 2, -math.inf, x.log()), with_edges).check()


@faulty(None, "only [[]999]")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_wrong_element(kernopt, dtype):
    def reference(x):
        return (x.abs() + 1).to(dtype)

    def candidate(x):
        return torch.cat([x[:-1].abs() + 1, x.new_zeros(1)]).to(dtype)

    against(kernopt, candidate, reference).check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(kernopt, dtype):
    def inputs():
        return (4 * normal(1000)).round().relu().to(dtype)

    def candidate(x):
        return torch.empty_like(x).copy_(x)

    kernopt.case(candidate, torch.clone, inputs=inputs).benchmark()


def test_nan_and_infinity_where_the_reference_has_them(kernopt):
    against(kernopt, lambda x: with_edges(double(x) / 2), with_edges).check()


def test_dicts_lists_numbers_and_records(kernopt):
    against(kernopt, lambda x: dict(reversed(mixed(x).items())), mixed).check()


def test_a_named_tuple_for_a_tuple(kernopt):
    pair = collections.namedtuple("Pair", "values indices")
    against(kernopt, lambda x: pair(*x.sort()), lambda x: tuple(x.sort())).check()


def test_other_strides_than_the_reference(kernopt):
    def candidate(x):
        return double(x).view(20, 50).T.contiguous().T

    against(kernopt, candidate, lambda x: 2 * x.view(20, 50)).check()


def test_an_expanded_result_and_a_conjugated_one(kernopt):
    def candidate(x):
        return x.sum().expand(4), torch.complex(x, x).conj()

    against(kernopt, candidate, lambda x: (x.sum().repeat(4), torch.complex(x, -x))).check()


def test_a_float_that_came_from_float32(kernopt):
    def reference(x):
        return float(x.abs().sum())

    against(kernopt, lambda x: float(x.abs().flip(0).cumsum(0)[-1]), reference).check()


def test_a_tensor_with_a_label(kernopt):
    def candidate(x):
        y = double(x)
        y.made_by = "zoo"
        return y

    doubling(kernopt, candidate).check()


def test_inference_mode(kernopt):
    doubling(kernopt, torch.inference_mode()(double)).check()


def test_printing(kernopt):
    doubling(kernopt, lambda x: print("вход", x[:2]) or double(x)).check()
