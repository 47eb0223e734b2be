import numpy as np
import torch
import triton
import triton.language as tl
from parts import BLOCK, double, doubling, faulty, normal, offsets_of, remarked


@triton.jit
def double_in_place(x, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) * 2, at < n)


def tuned(**options):
    configs = [triton.Config({}, num_warps=warps) for warps in (2, 4)]
    kernel = triton.autotune(configs, key=["n"], **options)(double_in_place)

    def candidate(x):
        kernel[(triton.cdiv(len(x), BLOCK),)](x, len(x), BLOCK)

    return candidate


def in_place(kernopt, candidate):
    def reference(x):
        x.mul_(2)

    return kernopt.case(candidate, reference, inputs=lambda: normal(1000))


def with_a_cache(kernopt, candidate):
    def reference(x, cache):
        cache.add_(x)
        return 2 * x

    return kernopt.case(candidate, reference, inputs=lambda: (normal(100), normal(100)))


@faulty("inputs", "changes its input x")
def test_the_result_is_written_over_the_input(kernopt):
    doubling(kernopt, lambda x: double(x, x)).check()


@faulty("inputs", "changes its input x*only [[]7]")
def test_one_element_of_the_input_is_scratch(kernopt):
    def candidate(x):
        y = double(x)
        double(x[:1], x[7:8])
        return y

    doubling(kernopt, candidate).check()


@faulty("inputs", "changes its input data[[]'order']")
def test_indices_are_sorted_in_place(kernopt):
    def candidate(data):
        data["order"].copy_(data["order"].sort().values)
        return data["x"][data["order"]].sum()

    def inputs():
        return {"x": normal(50).abs(), "order": torch.randint(50, (20,), device="cuda")}

    kernopt.case(candidate, lambda data: data["x"][data["order"]].sum(), inputs=inputs).check()


@faulty("inputs", "changes its input x*has shape")
def test_an_input_is_transposed_in_place(kernopt):
    kernopt.case(lambda x: x.t_().sum(1), lambda x: x.sum(0), inputs=lambda: normal(3, 5)).check()


@faulty("inputs", "changes its input x")
def test_an_input_is_changed_from_the_third_call_on(kernopt):
    calls = iter(range(10**6))
    doubling(kernopt, lambda x: double(x, x if next(calls) > 1 else None)).check()


@faulty("inputs", "changes its input weights")
def test_an_array_is_changed(kernopt):
    def candidate(x, weights):
        weights *= 2
        return x * weights[0]

    def inputs():
        return normal(10), np.ones(2)

    kernopt.case(candidate, lambda x, weights: 2 * x * weights[0], inputs=inputs).check()


@faulty("state", "first call is wrong*restore_value")
def test_tuning_doubles_again_and_again(kernopt):
    in_place(kernopt, tuned()).check()


@faulty(None, "in cache")
def test_a_cache_is_updated_wrongly(kernopt):
    with_a_cache(kernopt, lambda x, cache: (cache.sub_(x), double(x))[1]).check()


@faulty(None, "left cache as it was")
def test_a_declared_cache_is_not_updated(kernopt):
    with_a_cache(kernopt, lambda x, cache: double(x)).check(in_place=1)


@faulty(None, "in norm")
def test_a_second_buffer_that_is_not_returned(kernopt):
    def function(x, norm, power=2):
        norm.copy_(x.norm(power))
        return 2 * x

    def inputs():
        return normal(100), torch.empty((), device="cuda")

    kernopt.case(lambda x, norm: function(x, norm, 1), function, inputs=inputs).check()


def test_in_place_against_a_reference_that_would_never_settle_on_nan(kernopt):
    def reference(x):
        while not x.abs().max() < 0.1:
            x.mul_(0.5)
        return x

    kernopt.case(reference, reference, inputs=lambda: normal(100)).check()


def test_a_launch_whose_handle_is_returned(kernopt):
    in_place(kernopt, lambda x: double_in_place[(4,)](x, len(x), BLOCK)).benchmark()


def test_tuning_with_restore_value(kernopt):
    in_place(kernopt, tuned(restore_value=["x"])).check()


def test_in_place_like_the_reference_and_timed(kernopt):
    def candidate(x):
        assert float(x.abs().max()) < 8, "the input was not restored"
        x.add_(x)

    in_place(kernopt, candidate).benchmark()


def test_an_input_that_is_declared_in_place(kernopt):
    doubling(kernopt, lambda x: double(x, x)).check(in_place=["x"])


def test_out_of_place_where_the_reference_is_in_place(kernopt):
    kernopt.case(double, lambda x: x.mul_(2), inputs=lambda: normal(100)).check()


def test_a_cache_that_both_update(kernopt):
    with_a_cache(kernopt, lambda x, cache: (cache.add_(x), double(x))[1]).check()


@remarked("NOT CHECKED: the reference changes x, and the candidate does not")
def test_a_careless_reference(kernopt):
    kernopt.case(double, lambda x: x.mul_(2) + 0, inputs=lambda: normal(100)).check()


def test_an_array_that_is_only_scratch(kernopt):
    def candidate(data):
        data[1][:] = 2
        return data[0] * float(data[1][0])

    def inputs():
        return ((normal(10), np.zeros(2, "float32")),)

    kernopt.case(candidate, lambda data: 2 * data[0], inputs=inputs).benchmark()


def test_arrays_of_types_that_torch_lacks(kernopt):
    def function(data):
        return data[0] * int(data[1][0]) * float(data[2][0]), data[1], data[2]

    def inputs():
        whole, real = np.random.randint(1, 99, 8), np.random.rand(8)
        return ((normal(10), whole.astype(">i4"), real.astype(np.longdouble)),)

    kernopt.case(function, function, inputs=inputs).check()


def test_an_input_that_is_put_back(kernopt):
    def candidate(x):
        y = double(x, x).clone()
        x.mul_(0.5)
        return y

    doubling(kernopt, candidate).check()


def test_the_input_itself_as_the_result(kernopt):
    kernopt.case(
        lambda x: x.view(10, 10).T, lambda x: x.view(10, 10).T.clone(), inputs=lambda: normal(100)
    ).check()


def test_gradients(kernopt):
    def by_backward(x):
        x.square().sum().backward()
        return x.grad

    def inputs():
        return normal(100).requires_grad_()

    kernopt.case(by_backward, lambda x: 2 * x.detach(), inputs=inputs).benchmark()


def test_a_module_and_a_sparse_tensor_among_the_inputs(kernopt):
    def inputs():
        return torch.nn.Linear(8, 8).cuda(), normal(8, 8).relu().to_sparse()

    def candidate(layer, x):
        return x.to_dense() @ layer.weight.T + layer.bias

    kernopt.case(candidate, lambda layer, x: layer(x.to_dense()), inputs=inputs).check()
