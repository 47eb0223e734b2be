"""Calls on a side stream and in a CUDA graph."""

import pytest
import torch
from parts import double, doubling, faulty, gpu, launch, normal, remarked, scale

pytestmark = gpu


@faulty("graph", "on the caller's stream")
@pytest.mark.parametrize("run", [double, lambda x: 2 * x], ids=["triton", "torch"])
def test_work_on_the_default_stream(kernopt, run):
    def candidate(x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return run(x)

    doubling(kernopt, candidate).check(on="graph")


@faulty("graph", "cannot be captured*keep values on the GPU")
def test_a_value_that_is_read_on_the_host(kernopt):
    def candidate(x):
        return launch(scale, x, torch.empty_like(x), 1 / x.abs().max().item())

    kernopt.case(candidate, lambda x: x / x.abs().max(), inputs=lambda: normal(999)).check(
        on="graph"
    )


@faulty("graph", "replayed on new values")
def test_a_workspace_that_only_python_knows_to_clear(kernopt):
    sums, turn = torch.zeros(2, 1000, device="cuda"), [0]

    def candidate(x):
        turn[0] ^= 1
        sums[1 - turn[0]].zero_()
        return sums[turn[0]].add_(x, alpha=2).clone()

    doubling(kernopt, candidate).check(on="graph")


def test_triton_and_torch(kernopt):
    case = doubling(kernopt, double)
    case.check(on="graph")
    case.benchmark()
    inputs = lambda: (normal(64, 256), normal(256, 64))  # noqa: E731
    kernopt.case(torch.mm, torch.matmul, inputs=inputs).check(on="graph")


def test_a_side_stream_that_is_forked_and_joined(kernopt):
    side = torch.cuda.Stream()

    def candidate(x):
        y = torch.empty_like(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            double(x, y)
        torch.cuda.current_stream().wait_stream(side)
        return y

    doubling(kernopt, candidate).check(on="graph")


def test_an_update_in_place_with_dropout(kernopt):
    def update(x, y):
        x.add_(torch.nn.functional.dropout(y, 0.5))

    kernopt.case(update, update, inputs=lambda: (normal(999), normal(999))).check(on="graph")


@remarked("NOT CHECKED: graph, as no other inputs differ only in the values on the GPU")
def test_a_number_that_changes_with_the_seed(kernopt):
    kernopt.case(torch.mul, torch.mul, inputs=lambda: (normal(99), normal(1).item())).check(
        on="graph"
    )


@remarked("NOT CHECKED: graph, as no other inputs differ only in the values on the GPU")
def test_fixed_inputs_that_it_refuses_when_scaled(kernopt):
    def candidate(x):
        assert torch.cuda.is_current_stream_capturing() or x.max() == 1
        return x + x

    x = normal(100).sign()
    case = kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: x)
    case.check(on="graph", off=("state", "timed"))
